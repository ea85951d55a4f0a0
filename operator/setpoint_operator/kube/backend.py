"""Runs a deployment as Kubernetes objects that its resource owns, so that deleting it needs no finalizer."""

import asyncio
import logging
import secrets
import time
from base64 import b64decode
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field, replace

from setpoint_engine.core.knobs import Knobs
from setpoint_operator.backend import StalledError
from setpoint_operator.kube import drift, pods
from setpoint_operator.kube.api import Api, ApiError, path_of, path_to
from setpoint_operator.kube.children import Installation, Situation, children
from setpoint_operator.kube.gateway_objects import service_url
from setpoint_operator.kube.mirror import Mirror
from setpoint_operator.kube.objects import (
    ADMIN,
    DEPLOYMENT_LABEL,
    ENGINE,
    GATEWAY,
    KINDS,
    TOKEN_ISSUE_ANNOTATION,
    TOKEN_KEY,
    Object,
    Owner,
    digest_of,
    template_digest,
)
from setpoint_operator.spec import API_VERSION, KIND, Spec
from setpoint_operator.spec.tenancy import TenantKeys, tenant_keys
from setpoint_operator.status import Status
from setpoint_operator.summary import account_of
from setpoint_operator.workloads import Member, Workloads
from setpoint_tuner.state import FinishedTrial, Result, format_timestamp

logger = logging.getLogger(__name__)

_KEY_SECONDS = 10  # tenants' Secrets are read by name: watching them would mean holding everyone's
_LOOKS_FOR_NEW_SECRETS = 6
_REFUSAL_SECONDS = 15
_MOST_CREATING = 8


class GoneError(Exception):
    """The resource has been deleted."""


@dataclass(frozen=True)
class Cluster:
    """What all deployments share."""

    api: Api
    mirror: Mirror
    installation: Installation
    # Hundreds of new resources at once must not crowd out the status writes of those that run.
    creating: asyncio.Semaphore = field(default_factory=lambda: asyncio.Semaphore(_MOST_CREATING))
    clock: Callable[[], float] = time.time


class KubeBackend:
    def __init__(self, cluster: Cluster, owner: Owner, status: Status) -> None:
        self._path = path_of(API_VERSION, KIND, owner.namespace, owner.name)
        self._cluster = cluster
        self._api = cluster.api
        self._owner = owner
        self._status = status
        self._token = ""
        self._keys = TenantKeys({}, {})
        self._keys_read: tuple[object, float] = ([], 0.0)  # for which tenants, and when
        self._in_place: object = None  # all that the last complete `ensure` depended on
        self._refusal: tuple[object, StalledError, float] | None = None

    async def ensure(self, spec: Spec, knobs: Knobs | None) -> None:
        if not self._cluster.mirror.has_read(self._owner.namespace):  # every child would seem to be missing
            raise PermissionError("the operator can't list its children in this namespace")
        await self._read_keys(spec)
        self._token = self._token or await self._find_token()
        works = any(not engine.problem for engine in self._members(ENGINE))
        running = self._deployment(ENGINE) if works else None  # a default image that fails isn't kept
        situation = Situation(knobs, self._token, self._keys, running)
        family = self._cluster.mirror.family(self._owner)
        inputs = spec, situation, [child for (kind, _), child in family.items() if kind != "Pod"]
        if inputs == self._in_place:
            return
        if self._refusal and self._refusal[0] == inputs and self._cluster.clock() < self._refusal[2]:
            raise self._refusal[1].with_traceback(None)
        try:
            await self._put_in_place(children(self._owner, spec, situation, self._cluster.installation))
        except StalledError as error:
            self._refusal = inputs, error, self._cluster.clock() + _REFUSAL_SECONDS
            raise
        self._in_place = inputs

    async def workloads(self) -> Workloads:
        deployments = filter(None, map(self._deployment, (ENGINE, GATEWAY)))
        gateway = self._deployment(GATEWAY)
        return Workloads(
            url=service_url(self._owner),
            admin_token=self._token,
            engines=self._members(ENGINE),
            gateways=self._members(GATEWAY),
            selector=",".join(f"{key}={value}" for key, value in self._owner.labels(ENGINE).items()),
            problem=next(filter(None, map(pods.refusal_of, deployments)), None),
            locked_out=self._keys.locked_out,
            gateways_wanted=gateway["spec"]["replicas"] if gateway else 1,
            eviction=pods.latest_eviction(
                [*self._all_pods(ENGINE), *self._all_pods(GATEWAY)], self._cluster.clock()
            ),
        )

    async def save(self, status: Status) -> None:
        await self._api.replace_status(self._path, self._owner.uid, status.as_json())
        last, self._status = self._status, status
        stalled, before = status.condition("Stalled"), last.condition("Stalled")
        if stalled and stalled.status == "True" and not (before and before.reason == stalled.reason):
            await self._record(stalled.reason, stalled.message, is_warning=True)
        if (
            status.autoscaling
            and last.autoscaling
            and status.autoscaling.replicas != last.autoscaling.replicas
        ):
            await self._record("Scaled", f"To {status.autoscaling.replicas}. {status.autoscaling.reason}")

    async def announce(self, trial: FinishedTrial) -> None:
        await self._record(
            f"Trial{trial.result}",
            account_of(trial),
            is_warning=trial.result in (Result.CRASHED, Result.ROLLED_BACK),
        )

    async def warn(self, reason: str, message: str) -> None:
        await self._record(reason, message, is_warning=True)

    async def _record(self, reason: str, message: str, *, is_warning: bool = False) -> None:
        owner, now = self._owner, format_timestamp(self._cluster.clock())
        logger.info("%s: %s", reason, message, extra={"resource": f"{owner.namespace}/{owner.name}"})
        event = {
            "metadata": {"generateName": f"{owner.name}-"},
            "involvedObject": owner.reference() | {"namespace": owner.namespace},
            "type": "Warning" if is_warning else "Normal",
            "reason": reason,
            "message": message,
            "source": {"component": "setpoint"},
            "firstTimestamp": now,
            "lastTimestamp": now,
        }
        try:
            await self._api.create(path_of("v1", "Event", owner.namespace), event)
        except Exception as error:  # status has it all the same
            logger.warning("%s/%s: an Event was lost: %r", owner.namespace, owner.name, error)

    async def _put_in_place(self, wanted: list[Object]) -> None:
        stale = [
            child
            for child in map(drift.stamped, wanted)
            if not (held := self._held(child["kind"], child["metadata"]["name"]))
            or drift.has_drifted(child, held)
        ]
        if stale and self._deployment(ENGINE):
            await self._apply(stale)
        elif stale:
            async with self._cluster.creating:
                await self._apply(stale)

    async def _apply(self, stale: list[Object]) -> None:
        # Children may be missing because they are being collected, before we have heard why.
        metadata = (await self._api.get(self._path) or {}).get("metadata", {})
        if metadata.get("uid") != self._owner.uid or "deletionTimestamp" in metadata:
            raise GoneError
        # No pod starts until every name is known to be free, or it would hold a GPU and serve no one.
        stale = sorted(stale, key=lambda child: child["kind"] == "Deployment")
        if not self._deployment(GATEWAY):
            await self._ours_or_none("Deployment", self._owner.child_name(GATEWAY))
        refusals = []
        for child in stale:
            try:
                self._cluster.mirror.note(child["kind"], await self._write(child))
            except ApiError as error:
                if error.status not in (400, 403, 422) and "failed calling webhook" not in str(error):
                    raise
                refusals.append(str(error))  # the rest go on: one of them may revoke a key
        if refusals:
            raise StalledError("ChildRefused", refusals[0])

    async def _write(self, child: Object) -> Object:
        """A forced apply alone would take over a stranger's object that has the same name."""
        kind, name = child["kind"], child["metadata"]["name"]
        if not self._held(kind, name):
            with suppress(ApiError):  # only then is it worth a look at what is there
                return await self._api.apply_new(child)
        existing = await self._ours_or_none(kind, name)
        if existing and drift.was_edited(existing):
            await self._api.merge(path_to(child), drift.claiming_edits(existing))
        return await self._api.apply(child)

    async def _ours_or_none(self, kind: str, name: str) -> Object | None:
        existing = await self._api.get(path_of(KINDS[kind], kind, self._owner.namespace, name))
        if existing and not self._owns(existing):
            raise StalledError(
                "NameTaken", f"{kind} {name} exists, and isn't this deployment's. Rename one of them."
            )
        return existing

    def _owns(self, obj: Object) -> bool:
        """The label counts too, so that children are adopted after a restore from backup."""
        metadata = obj["metadata"]
        return metadata.get("labels", {}).get(DEPLOYMENT_LABEL) == self._owner.name or any(
            owner["uid"] == self._owner.uid for owner in metadata.get("ownerReferences", [])
        )

    async def _find_token(self) -> str:
        name = self._owner.child_name(ADMIN)
        secret = self._held("Secret", name)
        if not secret and self._deployment(ENGINE):  # it may only have lost its label
            secret = await self._api.get(path_of("v1", "Secret", self._owner.namespace, name))
        if (
            secret
            and self._owns(secret)
            and not drift.was_edited(secret)
            and TOKEN_KEY in secret.get("data", {})
        ):
            issue = secret["metadata"].get("annotations", {}).get(TOKEN_ISSUE_ANNOTATION)
            token = b64decode(secret["data"][TOKEN_KEY]).decode()
        else:
            token = secrets.token_urlsafe(32)
            issue = digest_of(token) if self._deployment(ENGINE) else None
        self._owner = replace(self._owner, token_issue=issue)
        return token

    async def _read_keys(self, spec: Spec) -> None:
        (tenants, read_at), now = self._keys_read, self._cluster.clock()
        if tenants == spec.tenants and now - read_at < _KEY_SECONDS:
            return
        names = sorted({tenant.key_secret_ref.name for tenant in spec.tenants})
        paths = [path_of("v1", "Secret", self._owner.namespace, name) for name in names]
        # A Secret is often applied just after its resource. A gateway that started without it would be
        # ready, and refuse that tenant until the kubelet had brought its config up to date.
        looks_left = 0 if read_at or self._deployment(GATEWAY) else _LOOKS_FOR_NEW_SECRETS
        # Any failure but a 404 ends the pass, so that an outage locks no one out.
        while not all(found := await asyncio.gather(*map(self._api.get, paths))) and looks_left:
            looks_left -= 1
            await asyncio.sleep(0.5)
        entries = {
            name: {key: b64decode(value) for key, value in secret.get("data", {}).items()}
            for name, secret in zip(names, found, strict=True)
            if secret
        }
        self._keys, self._keys_read = tenant_keys(spec.tenants, entries), (spec.tenants, now)

    def _held(self, kind: str, name: str) -> Object | None:
        return self._cluster.mirror.family(self._owner).get((kind, name))

    def _deployment(self, component: str) -> Object | None:
        return self._held("Deployment", self._owner.child_name(component))

    def _pods(self, component: str) -> list[Object]:
        return [pod for pod in self._all_pods(component) if not pods.is_leaving(pod)]

    def _all_pods(self, component: str) -> list[Object]:
        family, name = self._cluster.mirror.family(self._owner), self._owner.child_name(component)
        return [
            pod for (kind, _), pod in sorted(family.items()) if kind == "Pod" and pods.belongs_to(pod, name)
        ]

    def _members(self, component: str) -> list[Member]:
        deployment = self._deployment(component)
        digest = template_digest(deployment["spec"]["template"]) if deployment else None
        return [pods.as_member(pod, digest, self._cluster.clock()) for pod in self._pods(component)]
