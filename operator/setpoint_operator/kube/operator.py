"""The kopf operator. It runs one control loop for each LLMDeployment.

Only `on.event` is used. kopf's timers and daemons add a finalizer, which would make deleting a
resource hang while the operator is down.
"""

import asyncio
import logging
from contextlib import suppress
from typing import Any

import aiohttp
import kopf
from pydantic import ValidationError

from setpoint_operator.backend import StalledError
from setpoint_operator.kube.api import Api, connect
from setpoint_operator.kube.backend import Images, KubeBackend
from setpoint_operator.kube.objects import Object, Owner
from setpoint_operator.manifest import ManifestError, parse_spec
from setpoint_operator.reconcile import PASS_SECONDS, Reconciler
from setpoint_operator.spec import GROUP, PLURAL, VERSION
from setpoint_operator.status import Status

logger = logging.getLogger(__name__)


class Loops:
    def __init__(self, api: Api, session: aiohttp.ClientSession, images: Images) -> None:
        self._api = api
        self._session = session
        self._images = images
        self._tasks: dict[Owner, asyncio.Task[None]] = {}

    async def on_event(self, body: kopf.Body, **_: Any) -> None:
        owner = Owner(body["metadata"]["name"], body["metadata"]["namespace"], body["metadata"]["uid"])
        if owner not in self._tasks:
            self._tasks[owner] = asyncio.create_task(self._run(owner))
            self._tasks[owner].add_done_callback(lambda _: self._tasks.pop(owner))

    async def close(self) -> None:
        for task in list(self._tasks.values()):
            task.cancel()
            with suppress(asyncio.CancelledError):
                await task

    async def _run(self, owner: Owner) -> None:
        """Each pass reads the resource afresh, so a missed event can't leave a loop stale or orphaned."""
        backend, reconciler = KubeBackend(self._api, owner, self._images), None
        while True:
            try:
                resource = await self._api.get(backend.path)
                metadata = resource["metadata"] if resource else {}
                if not resource or metadata["uid"] != owner.uid or "deletionTimestamp" in metadata:
                    return
                reconciler = reconciler or Reconciler(backend, self._session, _saved_status(resource))
                try:
                    await reconciler.reconcile(parse_spec(resource["spec"]), metadata["generation"])
                except ManifestError as error:
                    await reconciler.stall(StalledError("InvalidSpec", str(error)), metadata["generation"])
            except Exception as error:  # no one deployment's trouble may end the operator
                logger.warning(
                    "%s/%s: this pass failed, and will be retried: %r", owner.namespace, owner.name, error
                )
            await asyncio.sleep(PASS_SECONDS)


def _saved_status(resource: Object) -> Status:
    try:
        return Status.model_validate(resource.get("status", {}))
    except ValidationError as error:
        logger.warning(
            "%s: its status can't be read, so tuning starts over: %s", resource["metadata"]["name"], error
        )
        return Status()


async def run_operator(images: Images, *, namespaces: list[str], liveness_url: str | None) -> None:
    settings = kopf.OperatorSettings()
    settings.posting.enabled = False
    # Without these, a watch on a connection that has silently died waits for ever.
    settings.watching.server_timeout, settings.watching.client_timeout = 240, 300
    settings.scanning.disabled = bool(namespaces)
    async with connect() as api, aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as session:
        loops, registry = Loops(api, session, images), kopf.OperatorRegistry()
        kopf.on.login(registry=registry)(kopf.login_via_client)
        kopf.on.event(GROUP, VERSION, PLURAL, registry=registry)(loops.on_event)
        logger.info("Watching LLMDeployments in %s", ", ".join(namespaces) or "all namespaces")
        try:
            await kopf.operator(
                registry=registry,
                settings=settings,
                standalone=True,  # or a stranger's peering object named `default` would pause us
                clusterwide=not namespaces,
                namespaces=namespaces,
                liveness_endpoint=liveness_url,
            )
        finally:
            await loops.close()
