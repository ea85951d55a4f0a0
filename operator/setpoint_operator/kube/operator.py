"""The kopf operator. It waits for the Lease, then runs one control loop for each resource.

Only `on.event` is used. kopf's timers and daemons add a finalizer, which would make deleting a
resource hang while the operator is down.
"""

import asyncio
import gc
import logging
import signal
import socket
from collections.abc import AsyncIterator, Collection, Coroutine, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager, closing, suppress
from dataclasses import dataclass
from itertools import repeat
from typing import Any

import aiohttp
import kopf
from aiohttp import web
from prometheus_client import CONTENT_TYPE_LATEST

from setpoint_operator.kube.api import Api, connect
from setpoint_operator.kube.backend import KubeBackend
from setpoint_operator.kube.children import Installation
from setpoint_operator.kube.family import Cluster
from setpoint_operator.kube.gateway_backend import KubeGatewayBackend
from setpoint_operator.kube.lease import Lease
from setpoint_operator.kube.loops import GATEWAYS, Loops
from setpoint_operator.kube.metrics import Metrics
from setpoint_operator.kube.mirror import Mirror
from setpoint_operator.kube.objects import Owner
from setpoint_operator.reconcile import Reconciler
from setpoint_operator.shared_gateway import GatewayReconciler
from setpoint_operator.spec import GATEWAY_PLURAL, GROUP, PLURAL, VERSION
from setpoint_operator.status import GatewayStatus, Status
from setpoint_tuner.live.advisor import Advisor
from setpoint_tuner.live.pool import SearchPool

logger = logging.getLogger(__name__)

_MEASUREMENT_SECONDS = 15  # each one is a write to etcd
_DEFINITION_SECONDS = 10


@dataclass(frozen=True)
class Settings:
    installation: Installation
    namespaces: Sequence[str]  # none for all
    lease: str | None  # its name, in the operator's namespace
    identity: str
    search_workers: int


class Operator:
    def __init__(self, api: Api, session: aiohttp.ClientSession, settings: Settings) -> None:
        self._api = api
        self._session = session
        self._settings = settings
        self._metrics = Metrics()
        self._watching: tuple[Mirror, Loops, Loops] | None = None

    async def run(self) -> None:
        settings = self._settings
        if not (settings.lease and (namespace := settings.installation.operator_namespace)):
            await self._lead()
            return
        lease = Lease(self._api, namespace, settings.lease, settings.identity)
        await lease.acquire()
        try:
            await _until_one_ends(lease.keep(), self._lead())
        finally:
            await lease.release()

    async def _lead(self) -> None:
        namespaces: Sequence[str | None] = self._settings.namespaces or [None]
        cluster = Cluster(self._api, Mirror(self._api, namespaces), self._settings.installation)

        pool = SearchPool(self._settings.search_workers)
        slow_lane = ThreadPoolExecutor(1)  # more threads would only take Python's lock from the event loop

        def reconciler_for(owner: Owner, status: Status) -> Reconciler:
            backend = KubeBackend(cluster, owner, status)
            return Reconciler(
                backend,
                self._session,
                status,
                advisor=Advisor(pool),
                measurement_seconds=_MEASUREMENT_SECONDS,
                deployments=loops.count,
                slow_lane=slow_lane,
            )

        def gateway_reconciler_for(owner: Owner, status: GatewayStatus) -> GatewayReconciler:
            return GatewayReconciler(KubeGatewayBackend(cluster, owner, status), status)

        loops: Loops = Loops(self._api, namespaces, reconciler_for, self._metrics)
        gateways = Loops(self._api, namespaces, gateway_reconciler_for, self._metrics, kind=GATEWAYS)
        self._watching = cluster.mirror, loops, gateways
        self._metrics.lead(loops.deployments)

        async def control() -> None:
            await cluster.mirror.filled()
            await loops.wait_for_definition()
            with suppress(TimeoutError):  # where CRDs are applied by hand, this one may be missing
                await asyncio.wait_for(gateways.wait_for_definition(), _DEFINITION_SECONDS)
            await _until_one_ends(
                self._watch_resources(loops, gateways), loops.keep_auditing(), gateways.keep_auditing()
            )

        with closing(pool):
            await _until_one_ends(control(), cluster.mirror.follow())

    async def _watch_resources(self, loops: Loops, gateways: Loops) -> None:
        namespaces = list(self._settings.namespaces)
        settings, registry = kopf.OperatorSettings(), kopf.OperatorRegistry()
        settings.posting.enabled = False
        settings.scanning.disabled = True  # it would need to read every CRD and namespace
        # Without these, a watch on a connection that has silently died waits for ever.
        settings.watching.server_timeout, settings.watching.client_timeout = 240, 300
        settings.networking.error_backoffs = repeat(2)  # however long the API server is away
        kopf.on.login(registry=registry)(kopf.login_via_client)
        kopf.on.event(GROUP, VERSION, PLURAL, registry=registry)(loops.on_event)
        kopf.on.event(GROUP, VERSION, GATEWAY_PLURAL, registry=registry)(gateways.on_event)
        logger.info(
            "Watching LLMDeployments and LLMGateways in %s", ", ".join(namespaces) or "all namespaces"
        )
        tasks = await kopf.spawn_tasks(
            registry=registry,
            settings=settings,
            standalone=True,  # or another's peering object named `default` would pause us
            clusterwide=not namespaces,
            namespaces=namespaces,
        )
        try:
            await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)  # kopf ends one on a signal
        finally:
            await asyncio.gather(loops.close(), gateways.close())  # before the Lease is let go
            await _cancel(tasks)

    @asynccontextmanager
    async def serving(self, listener: socket.socket | None) -> AsyncIterator[None]:
        app = web.Application()
        app.router.add_get("/health", self._health)
        app.router.add_get("/metrics", self._render_metrics)
        runner = web.AppRunner(app, access_log=None, shutdown_timeout=1)
        await runner.setup()
        try:
            if listener:
                await web.SockSite(runner, listener).start()
            yield
        finally:
            await runner.cleanup()

    async def _health(self, _: web.Request) -> web.Response:
        """A pod that waits for the Lease is healthy. One that leads, and has stopped watching, is not."""
        problem = next(filter(None, (each.problem for each in self._watching or ())), None)
        role = "leading" if self._watching else "waiting"
        return web.json_response({"status": problem or "ok", "role": role}, status=503 if problem else 200)

    async def _render_metrics(self, _: web.Request) -> web.Response:
        body = await asyncio.to_thread(self._metrics.renderer())
        return web.Response(body=body, headers={"Content-Type": CONTENT_TYPE_LATEST})


async def run_operator(settings: Settings, listener: socket.socket | None) -> None:
    gc.freeze()  # a full collection would otherwise walk every import while guards wait
    gc.set_threshold(20_000)  # most of what a pass reads is then gone before it can count towards one
    stop = asyncio.Event()
    for signal_number in (signal.SIGTERM, signal.SIGINT):  # until kopf starts, and takes these over
        asyncio.get_running_loop().add_signal_handler(signal_number, stop.set)
    async with connect() as api, aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as session:
        operator = Operator(api, session, settings)
        async with operator.serving(listener):
            await _until_one_ends(operator.run(), stop.wait())


async def _until_one_ends(*jobs: Coroutine[Any, Any, object]) -> None:
    tasks = [asyncio.create_task(job) for job in jobs]
    try:
        await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    finally:
        await _cancel(tasks)


async def _cancel(tasks: Collection[asyncio.Task[Any]]) -> None:
    """Waits for them all, and raises the error of one that failed."""
    for task in tasks:
        task.cancel()
    await asyncio.wait(tasks)
    for task in tasks:
        with suppress(asyncio.CancelledError):
            task.result()
