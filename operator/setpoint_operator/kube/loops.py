"""One control loop for each resource of a kind."""

import asyncio
import json
import logging
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any, NamedTuple, Protocol

from setpoint_operator.control import reconcile
from setpoint_operator.control.attached.reconcile import TunerReconciler
from setpoint_operator.control.backend import StalledError
from setpoint_operator.control.probing.wishes import request_in
from setpoint_operator.kube.client.tasks import cancel
from setpoint_operator.kube.client.watches import version_of
from setpoint_operator.kube.metrics import Deployment, Metrics
from setpoint_operator.kube.objects.common import Object, Owner
from setpoint_operator.kube.sync.family import GoneError
from setpoint_operator.manifest import ManifestError, parse_gateway_spec, parse_spec, parse_tuner_spec
from setpoint_operator.migration import migrated
from setpoint_operator.spec import Spec, TunerSpec
from setpoint_operator.spec.names import GATEWAY_KIND, KIND, TUNER_KIND
from setpoint_operator.spec.section import Section
from setpoint_operator.status import GatewayStatus, ResourceStatus, Status, TunerStatus
from setpoint_operator.status.salvage import salvaged

logger = logging.getLogger(__name__)


class Kind(NamedTuple):
    name: str
    parse_spec: Callable[[object], Section]
    status: type[ResourceStatus]


DEPLOYMENTS = Kind(KIND, parse_spec, Status)
GATEWAYS = Kind(GATEWAY_KIND, parse_gateway_spec, GatewayStatus)
TUNERS = Kind(TUNER_KIND, parse_tuner_spec, TunerStatus)


class Reconciler(Protocol):
    @property
    def status(self) -> Status | GatewayStatus: ...

    @property
    def interval(self) -> float: ...

    async def reconcile(self, spec: Any, generation: int) -> None: ...

    async def stall(self, error: StalledError, generation: int) -> None: ...


class Loop:
    def __init__(self, kind: Kind, owner: Owner, reconciler: Reconciler, metrics: Metrics) -> None:
        self._kind = kind
        self.owner = owner
        self.reconciler = reconciler
        self.generation = 0
        self.is_deleted = False
        self._version = 0
        self._metrics = metrics
        self._named = {"resource": f"{owner.namespace}/{owner.name}"}
        self._spec: Section | str = ""  # or what is wrong with it
        self._edited = asyncio.Event()
        self.task = asyncio.create_task(self._run())

    @property
    def price(self) -> float | None:
        return self._spec.price_per_hour if isinstance(self._spec, Spec | TunerSpec) else None

    def follow(self, resource: Object) -> None:
        """It may be told of an older version."""
        if isinstance(self.reconciler, reconcile.Reconciler) and version_of(resource) > self._version:
            self._version = version_of(resource)
            self.reconciler.probe_request = request_in(resource["metadata"].get("annotations", {}))
        if resource["metadata"]["generation"] > self.generation:
            self.generation = resource["metadata"]["generation"]
            try:
                self._spec = self._kind.parse_spec(dict(resource.get("spec", {})))
            except ManifestError as error:
                self._spec = str(error)
            self._edited.set()

    async def _run(self) -> None:
        try:
            await self._keep_passing()
        finally:
            if isinstance(self.reconciler, reconcile.Reconciler):
                await self.reconciler.close()
            # An operator that only stops keeps its claims, so that the next takes over with no knob moved.
            if isinstance(self.reconciler, TunerReconciler) and self.is_deleted:
                await self.reconciler.let_go()

    async def _keep_passing(self) -> None:
        due = None
        with suppress(GoneError):
            while True:
                began = time.monotonic()
                self._edited.clear()
                await self._pass()
                end, interval = time.monotonic(), self.reconciler.interval
                self._metrics.observe_pass(end - began, late_by=None if due is None else end - due)
                if due is not None and end - due > interval:
                    logger.warning(
                        "This pass was %.1f s late, and took %.1f s.",
                        end - due,
                        end - began,
                        extra=self._named,
                    )
                has_guard = self._kind is not GATEWAYS and self.reconciler.status.ready_replicas
                due = end + interval if has_guard else None
                with suppress(TimeoutError):
                    async with asyncio.timeout(max(interval - (end - began), interval / 10)):
                        await self._edited.wait()

    async def _pass(self) -> None:
        try:
            if isinstance(self._spec, Section):
                await self.reconciler.reconcile(self._spec, self.generation)
            else:
                await self.reconciler.stall(StalledError("InvalidSpec", self._spec), self.generation)
        except GoneError:
            raise
        except Exception as error:  # no one deployment's trouble may end the operator
            self._metrics.observe_failure()
            logger.warning("This pass failed, and will be retried: %r", error, extra=self._named)


class Loops:
    def __init__(
        self, kind: Kind, reconciler_for: Callable[[Owner, Any, list[str]], Reconciler], metrics: Metrics
    ) -> None:
        self.kind = kind
        self._reconciler_for = reconciler_for
        self._metrics = metrics
        self._loops: dict[str, Loop] = {}  # by uid

    def count(self) -> int:
        return len(self._loops)

    def deployments(self) -> list[Deployment]:
        return [
            Deployment(loop.owner, status, loop.price)
            for loop in self._loops.values()
            if isinstance(status := loop.reconciler.status, Status)
        ]

    def note(self, kind: str, obj: Object) -> None:
        metadata = obj["metadata"]
        if "deletionTimestamp" in metadata:
            self.forget(kind, obj)
            return
        if (uid := metadata["uid"]) not in self._loops:
            owner = Owner(metadata["name"], metadata["namespace"], uid, kind=kind)
            reconciler = self._reconciler_for(owner, *_saved_status(self.kind, obj))
            self._loops[uid] = Loop(self.kind, owner, reconciler, self._metrics)
        self._loops[uid].follow(obj)

    def forget(self, kind: str, obj: Object) -> None:
        if loop := self._loops.pop(obj["metadata"]["uid"], None):
            loop.is_deleted = True
            loop.task.cancel()

    def known(self, kind: str) -> list[Object]:
        return [
            {"metadata": {"uid": uid, "namespace": loop.owner.namespace}} for uid, loop in self._loops.items()
        ]

    async def close(self) -> None:
        await cancel([loop.task for loop in self._loops.values()])


def _saved_status(kind: Kind, resource: Mapping[str, Any]) -> tuple[ResourceStatus, list[str]]:
    status, lost = salvaged(kind.status, resource.get("status", {}))
    if lost:
        name, stored = resource["metadata"]["name"], json.dumps(resource["status"])
        logger.warning("%s: part of its status can't be read. It was: %s", name, stored)
    return migrated(status) if isinstance(status, Status) else status, lost
