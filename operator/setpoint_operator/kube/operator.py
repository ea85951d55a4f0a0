"""The operator's process. It waits for the Lease, then runs one control loop for each resource."""

import asyncio
import gc
import logging
import socket
from collections.abc import AsyncIterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager, closing
from dataclasses import dataclass, replace
from typing import Any

import aiohttp
from aiohttp import web
from prometheus_client import CONTENT_TYPE_LATEST

from setpoint_operator.control.attached.reconcile import TunerReconciler
from setpoint_operator.control.reconcile import Reconciler
from setpoint_operator.control.shared_gateway import GatewayReconciler
from setpoint_operator.kube.attached import KubeTunerBackend
from setpoint_operator.kube.backend import KubeBackend, KubeGatewayBackend
from setpoint_operator.kube.client.api import Api, connect
from setpoint_operator.kube.client.lease import Lease, Lock
from setpoint_operator.kube.client.tasks import set_on_signals, until_one_ends
from setpoint_operator.kube.client.watches import Follower, Watch, WatchedKind, keep_watching
from setpoint_operator.kube.loops import DEPLOYMENTS, GATEWAYS, TUNERS, Loops
from setpoint_operator.kube.metrics import Metrics
from setpoint_operator.kube.objects.children import Installation
from setpoint_operator.kube.objects.common import DEPLOYMENT_LABEL, KINDS, OPTIONAL_KINDS, Owner
from setpoint_operator.kube.sync.family import Cluster
from setpoint_operator.kube.sync.mirror import Mirror
from setpoint_operator.spec.names import API_VERSION
from setpoint_operator.status import GatewayStatus, Status, TunerStatus
from setpoint_tuner.live.advisor import Advisor
from setpoint_tuner.live.pool import SearchPool

logger = logging.getLogger(__name__)

_MEASUREMENT_SECONDS = 15  # each one is a write to etcd
_CHILD_KINDS = [
    WatchedKind(api_version, kind, DEPLOYMENT_LABEL, kind in OPTIONAL_KINDS)
    for kind, api_version in (KINDS | {"Pod": "v1"}).items()
]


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
        self.stop = asyncio.Event()
        self._watches: list[Watch] = []  # while it leads

    async def run(self) -> None:
        settings = self._settings
        if not (settings.lease and (namespace := settings.installation.operator_namespace)):
            await self._lead()
            return
        lease = Lease(Lock(settings.lease, namespace, settings.identity, self._api.connection))
        logger.info("Waiting for the Lease %s", settings.lease)
        await lease.acquire()
        logger.info("Leading, as %s", settings.identity)
        try:
            await until_one_ends(lease.keep(), self._lead())
        finally:
            await lease.release()

    async def _lead(self) -> None:
        mirror = Mirror()
        children = [watch for kind in _CHILD_KINDS for watch in self._watches_of(kind, mirror)]
        needed = [watch for watch in children if not watch.kind.is_optional]

        def has_read(namespace: str) -> bool:
            return all(watch.has_read for watch in needed if watch.namespace == namespace)

        is_openshift = await self._api.serves("security.openshift.io")
        installation = replace(self._settings.installation, assigns_users=is_openshift)
        cluster = Cluster(self._api, mirror, installation, has_read)
        pool = SearchPool(self._settings.search_workers)
        slow_lane = ThreadPoolExecutor(1)  # more threads would only take Python's lock from the event loop

        def settings() -> dict[str, Any]:
            return {
                "advisor": Advisor(pool),
                "measurement_seconds": _MEASUREMENT_SECONDS,
                "deployments": lambda: loops.count() + tuners.count(),
                "slow_lane": slow_lane,
            }

        def reconciler_for(owner: Owner, status: Status, lost: list[str]) -> Reconciler:
            return Reconciler(KubeBackend(cluster, owner), self._session, status, lost=lost, **settings())

        def tuner_reconciler_for(owner: Owner, status: TunerStatus, _: list[str]) -> TunerReconciler:
            return TunerReconciler(KubeTunerBackend(cluster, owner), self._session, status, **settings())

        def gateway_reconciler_for(owner: Owner, status: GatewayStatus, _: list[str]) -> GatewayReconciler:
            return GatewayReconciler(KubeGatewayBackend(cluster, owner), self._session, status)

        loops: Loops = Loops(DEPLOYMENTS, reconciler_for, self._metrics)
        gateways = Loops(GATEWAYS, gateway_reconciler_for, self._metrics)
        tuners: Loops = Loops(TUNERS, tuner_reconciler_for, self._metrics)
        resources = [
            watch
            for each in (loops, gateways, tuners)
            for watch in self._watches_of(
                WatchedKind(API_VERSION, each.kind.name, is_optional=each is tuners), each
            )
        ]
        self._watches = [*children, *resources]
        self._metrics.lead(lambda: [*loops.deployments(), *tuners.deployments()])
        with closing(pool):
            try:
                await until_one_ends(self._follow(children, resources), *map(Watch.keep_resyncing, children))
            finally:
                await asyncio.gather(loops.close(), gateways.close(), tuners.close())  # before the Lease goes

    def _watches_of(self, kind: WatchedKind, follower: Follower) -> list[Watch]:
        namespaces: Sequence[str | None] = self._settings.namespaces or [None]
        return [Watch(self._api, kind, namespace, follower) for namespace in namespaces]

    async def _follow(self, children: Sequence[Watch], resources: Sequence[Watch]) -> None:
        """Children are read first, or each would seem to be missing."""
        await asyncio.gather(*(watch.answered.wait() for watch in children))
        await asyncio.gather(*map(Watch.resync, resources))
        namespaces = self._settings.namespaces
        logger.info(
            "Watching LLMDeployments and LLMGateways in %s", ", ".join(namespaces) or "all namespaces"
        )
        watching = keep_watching(self._watches, namespaces, self.stop)
        await until_one_ends(watching, *map(Watch.keep_resyncing, resources))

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
        problem = next(filter(None, (watch.problem for watch in self._watches)), None)
        role = "leading" if self._watches else "waiting"
        return web.json_response({"status": problem or "ok", "role": role}, status=503 if problem else 200)

    async def _render_metrics(self, _: web.Request) -> web.Response:
        body = await asyncio.to_thread(self._metrics.renderer())
        return web.Response(body=body, headers={"Content-Type": CONTENT_TYPE_LATEST})


async def run_operator(settings: Settings, listener: socket.socket | None) -> None:
    gc.freeze()  # a full collection would otherwise walk every import while guards wait
    gc.set_threshold(20_000)  # most of what a pass reads is then gone before it can count towards one
    async with connect() as api, aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as session:
        operator = Operator(api, session, settings)
        set_on_signals(operator.stop)
        async with operator.serving(listener):
            await until_one_ends(operator.run(), operator.stop.wait())
