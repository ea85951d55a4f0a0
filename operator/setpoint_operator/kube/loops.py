"""One control loop for each resource of a kind, and the check that we still hear of changes to them."""

import asyncio
import json
import logging
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple, Protocol

from pydantic import ValidationError

from setpoint_operator.backend import StalledError
from setpoint_operator.kube.api import Api, ApiError, is_out_of_reach, path_of
from setpoint_operator.kube.family import GoneError
from setpoint_operator.kube.metrics import Deployment, Metrics
from setpoint_operator.kube.objects import Object, Owner
from setpoint_operator.manifest import ManifestError, parse_gateway_spec, parse_spec
from setpoint_operator.spec import API_VERSION, GATEWAY_KIND, KIND, Spec
from setpoint_operator.spec.section import Section
from setpoint_operator.status import GatewayStatus, Status

logger = logging.getLogger(__name__)

_AUDIT_SECONDS = 15
_LONGEST_UNHEARD_SECONDS = 60


class Kind(NamedTuple):
    name: str
    parse_spec: Callable[[object], Section]
    status: type[Status | GatewayStatus]


DEPLOYMENTS = Kind(KIND, parse_spec, Status)
GATEWAYS = Kind(GATEWAY_KIND, parse_gateway_spec, GatewayStatus)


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
        self.heard = 0  # the last generation that the watch has reported
        self._metrics = metrics
        self._named = {"resource": f"{owner.namespace}/{owner.name}"}
        self._spec: Section | str = ""  # or what is wrong with it
        self._edited = asyncio.Event()
        self.task = asyncio.create_task(self._run())

    @property
    def price(self) -> float | None:
        return self._spec.price_per_hour if isinstance(self._spec, Spec) else None

    def follow(self, resource: Mapping[str, Any]) -> None:
        if resource["metadata"]["generation"] > self.generation:
            self.generation = resource["metadata"]["generation"]
            try:
                self._spec = self._kind.parse_spec(dict(resource.get("spec", {})))
            except ManifestError as error:
                self._spec = str(error)
            self._edited.set()

    async def _run(self) -> None:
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
                has_guard = self._kind is DEPLOYMENTS and self.reconciler.status.ready_replicas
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
        self,
        api: Api,
        namespaces: Sequence[str | None],
        reconciler_for: Callable[[Owner, Any], Reconciler],
        metrics: Metrics,
        clock: Callable[[], float] = time.monotonic,
        *,
        kind: Kind = DEPLOYMENTS,
    ) -> None:
        self._kind = kind
        self._api = api
        self._namespaces = namespaces
        self._reconciler_for = reconciler_for
        self._metrics = metrics
        self._clock = clock
        self._loops: dict[str, Loop] = {}  # by uid
        self._unheard: dict[
            str, tuple[int, float]
        ] = {}  # a generation that the watch owes us, and since when

    @property
    def problem(self) -> str | None:
        """kopf's own liveness endpoint stays green when its watch has stopped."""
        long_ago = self._clock() - _LONGEST_UNHEARD_SECONDS
        is_deaf = any(since < long_ago for _, since in self._unheard.values())
        return f"watching each {self._kind.name} has stopped" if is_deaf else None

    def count(self) -> int:
        return len(self._loops)

    def deployments(self) -> list[Deployment]:
        return [
            Deployment(loop.owner, status, loop.price)
            for loop in self._loops.values()
            if isinstance(status := loop.reconciler.status, Status)
        ]

    async def on_event(self, event: Mapping[str, Any], **_: Any) -> None:
        metadata = event["object"]["metadata"]
        if event["type"] == "DELETED" or "deletionTimestamp" in metadata:
            self._end(metadata["uid"])
        else:
            self._follow(event["object"]).heard = metadata["generation"]

    async def wait_for_definition(self) -> None:
        """kopf looks for the CRD only once, and Helm may not have established it yet."""
        while True:
            try:
                for namespace in self._namespaces:
                    await self._list(namespace)
            except Exception as error:
                hint = (
                    "; is the CRD installed?" if isinstance(error, ApiError) and error.status == 404 else ""
                )
                logger.warning(
                    "Listing each %s failed, and will be retried: %r%s", self._kind.name, error, hint
                )
                await asyncio.sleep(2)
            else:
                return

    async def keep_auditing(self) -> None:
        while True:
            await asyncio.sleep(_AUDIT_SECONDS)
            try:
                await self.audit()
            except Exception as error:  # the API server is away, which a restart wouldn't mend
                logger.warning("Listing each %s failed, and will be retried: %r", self._kind.name, error)
                self._unheard.clear()

    async def audit(self) -> None:
        """Makes up for what the watch has missed. It never reports what was deleted while it was down."""
        listed: dict[str, Object] = {}
        for namespace in self._namespaces:
            known = {uid for uid, loop in self._loops.items() if namespace in (None, loop.owner.namespace)}
            if (found := await self._list(namespace)) is not None:
                listed |= found
                for uid in known - found.keys():
                    self._end(uid)
        unheard = {}
        for uid, metadata in listed.items():
            loop = self._loops.get(uid)
            if not loop or loop.generation < metadata["generation"]:
                path = path_of(API_VERSION, self._kind.name, metadata["namespace"], metadata["name"])
                resource = await self._api.get(path)
                loop = self._follow(resource) if resource else None
            if loop and loop.heard < metadata["generation"]:
                owed = self._unheard.get(uid)
                unheard[uid] = (
                    owed if owed and loop.heard < owed[0] else (metadata["generation"], self._clock())
                )
        self._unheard = unheard

    async def close(self) -> None:
        tasks = [loop.task for loop in self._loops.values()]
        for uid in list(self._loops):
            self._end(uid)
        await asyncio.gather(*tasks, return_exceptions=True)

    async def _list(self, namespace: str | None) -> dict[str, Object] | None:
        """Each resource's metadata, by uid. None for a namespace that is out of reach."""
        pages = self._api.pages(path_of(API_VERSION, self._kind.name, namespace), metadata_only=True)
        try:
            return {
                each["metadata"]["uid"]: each["metadata"]
                async for page in pages
                for each in page["items"] or []
                if "deletionTimestamp" not in each["metadata"]
            }
        except ApiError as error:
            if is_out_of_reach(error, namespace):
                return None
            raise

    def _follow(self, resource: Mapping[str, Any]) -> Loop:
        metadata = resource["metadata"]
        if metadata["uid"] not in self._loops:
            owner = Owner(metadata["name"], metadata["namespace"], metadata["uid"], kind=self._kind.name)
            reconciler = self._reconciler_for(owner, _saved_status(self._kind, resource))
            self._loops[owner.uid] = Loop(self._kind, owner, reconciler, self._metrics)
        loop = self._loops[metadata["uid"]]
        loop.follow(resource)
        return loop

    def _end(self, uid: str) -> None:
        if loop := self._loops.pop(uid, None):
            loop.task.cancel()


def _saved_status(kind: Kind, resource: Mapping[str, Any]) -> Status | GatewayStatus:
    try:
        return kind.status.model_validate(resource.get("status", {}))
    except ValidationError as error:
        logger.warning(
            "%s: its status can't be read, so tuning starts over: %s. It was: %s",
            resource["metadata"]["name"],
            error,
            json.dumps(resource["status"]),
        )
        return kind.status()
