"""One resource's children on a cluster: putting them in place, removing the rest, and reading them back."""

import asyncio
import logging
import secrets
import time
from base64 import b64decode
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace

from setpoint_operator.control.backend import StalledError
from setpoint_operator.control.events import Event
from setpoint_operator.control.workloads import Member, Route
from setpoint_operator.digests import digest_of
from setpoint_operator.kube.client.api import Api, ApiError, path_of, path_to
from setpoint_operator.kube.objects.children import Installation
from setpoint_operator.kube.objects.common import (
    ADMIN,
    DEPLOYMENT_LABEL,
    ENGINE,
    GATEWAY,
    KINDS,
    OPTIONAL_KINDS,
    PROBE,
    TOKEN_ISSUE_ANNOTATION,
    TOKEN_KEY,
    WORKLOAD_KINDS,
    Object,
    Owner,
    template_digest,
    template_of,
)
from setpoint_operator.kube.sync import drift, pods
from setpoint_operator.kube.sync.hand_edits import account_of_edit
from setpoint_operator.kube.sync.http_route import standing_of
from setpoint_operator.kube.sync.mirror import Mirror
from setpoint_operator.spec.names import API_VERSION, GATEWAY_KIND, GROUP_KIND
from setpoint_operator.spec.tenancy import StoreSpec, TenantKeys, TenantSpec, store_config, tenant_keys
from setpoint_operator.status import ResourceStatus
from setpoint_tuner.stored import format_timestamp

logger = logging.getLogger(__name__)

_KEY_SECONDS = 10  # tenants' Secrets are read by name: watching them would mean holding everyone's
_LOOKS_FOR_NEW_SECRETS = 6
_REFUSAL_SECONDS = 15
_MOST_CREATING = 8
_PROVIDERS = {GROUP_KIND: "its CRD and controller, from https://github.com/kubernetes-sigs/lws"}


class GoneError(Exception):
    """The resource has been deleted."""


@dataclass(frozen=True)
class Cluster:
    """What all deployments share."""

    api: Api
    mirror: Mirror
    installation: Installation
    has_read: Callable[[str], bool]  # whether the mirror has been filled from a namespace
    # Hundreds of new resources at once must not crowd out the status writes of those that run.
    creating: asyncio.Semaphore = field(default_factory=lambda: asyncio.Semaphore(_MOST_CREATING))
    clock: Callable[[], float] = time.time


class Family:
    def __init__(self, cluster: Cluster, owner: Owner) -> None:
        self.owner = owner
        self.token = ""
        self.engine_kind = "Deployment"  # that is wanted, while there is also the other
        self.keys = TenantKeys({}, {})
        self._path = path_of(API_VERSION, owner.kind, owner.namespace, owner.name)
        self._cluster = cluster
        self._api = cluster.api
        self._keys_read: tuple[object, float] = ([], 0.0)  # for which tenants, and when
        self._in_place: object = None  # all that the last complete `ensure` depended on
        self._refusal: tuple[object, StalledError, float] | None = None

    def check_read(self) -> None:
        if not self._cluster.has_read(self.owner.namespace):  # every child would seem to be missing
            raise PermissionError("the operator can't list its children in this namespace")

    async def read_secrets(self, tenants: Sequence[TenantSpec], store: StoreSpec | None) -> None:
        self.check_read()
        await self._read_keys(tenants, store)
        self.token = self.token or await self._find_token()

    async def ensure(self, depends_on: object, build: Callable[[], list[Object]]) -> None:
        family = self._cluster.mirror.family(self.owner)
        inputs = depends_on, [child for (kind, _), child in family.items() if kind != "Pod"]
        if inputs == self._in_place:
            return
        if self._refusal and self._refusal[0] == inputs and self._cluster.clock() < self._refusal[2]:
            raise self._refusal[1].with_traceback(None)
        try:
            wanted = build()
            await self._prune(wanted)  # first, so that no refusal of another child keeps a canary serving
            await self.put_in_place(wanted)
        except StalledError as error:
            self._refusal = inputs, error, self._cluster.clock() + _REFUSAL_SECONDS
            raise
        self._in_place = inputs

    async def ensure_for_a_probe(self, wanted: list[Object]) -> None:
        await self._prune(wanted, of_a_probe=True)
        await self.put_in_place(wanted)

    async def save(self, status: ResourceStatus) -> None:
        await self._api.replace_status(self._path, self.owner.uid, status.as_json())

    async def record(self, event: Event) -> None:
        owner, now = self.owner, format_timestamp(self._cluster.clock())
        logger.info(
            "%s: %s", event.reason, event.message, extra={"resource": f"{owner.namespace}/{owner.name}"}
        )
        body = {
            "metadata": {"generateName": f"{owner.name}-"},
            "involvedObject": owner.reference() | {"namespace": owner.namespace},
            "type": "Warning" if event.is_warning else "Normal",
            "reason": event.reason,
            "message": event.message,
            "source": {"component": "setpoint"},
            "firstTimestamp": now,
            "lastTimestamp": now,
        }
        try:
            await self._api.create(path_of("v1", "Event", owner.namespace), body)
        except Exception as error:  # status has it all the same
            logger.warning("%s/%s: an Event was lost: %r", owner.namespace, owner.name, error)

    async def _prune(self, wanted: list[Object], *, of_a_probe: bool = False) -> None:
        """Only what we made: a user's own object may have our label."""
        names = {(child["kind"], child["metadata"]["name"]) for child in wanted}
        for (kind, name), child in list(self._cluster.mirror.family(self.owner).items()):
            is_in_scope = kind in KINDS and (name == self.owner.child_name(PROBE)) == of_a_probe
            if is_in_scope and (kind, name) not in names and drift.was_applied_by_us(child):
                path = path_of(KINDS[kind], kind, self.owner.namespace, name)
                await self._api.delete(path, child["metadata"]["uid"])
                self._cluster.mirror.forget(kind, child)

    async def put_in_place(self, wanted: list[Object]) -> None:
        stale = [
            child
            for child in map(drift.stamped, wanted)
            if not (held := self.held(child["kind"], child["metadata"]["name"]))
            or drift.has_drifted(child, held)
        ]
        if stale and self._has_pods:
            await self._apply(stale)
        elif stale:
            async with self._cluster.creating:
                await self._apply(stale)

    async def _apply(self, stale: list[Object]) -> None:
        # Children may be missing because they are being collected, before we have heard why.
        metadata = (await self._api.get(self._path) or {}).get("metadata", {})
        if metadata.get("uid") != self.owner.uid or "deletionTimestamp" in metadata:
            raise GoneError
        # No pod starts until every name is known to be free, or it would hold a GPU and serve no one.
        stale = sorted(stale, key=lambda child: child["kind"] in WORKLOAD_KINDS)
        wants_gateway = any(child["metadata"]["name"] == self.owner.child_name(GATEWAY) for child in stale)
        if wants_gateway and not self.deployment(GATEWAY):
            await self._ours_or_none("Deployment", self.owner.child_name(GATEWAY))
        refusals = []
        for child in stale:
            try:
                self._cluster.mirror.note(child["kind"], await self._write(child))
            except ApiError as error:
                if error.status == 404 and child["kind"] in OPTIONAL_KINDS:
                    missing, remedy = f"{child['apiVersion']} {child['kind']}", _PROVIDERS.get(child["kind"])
                    refusals.append(f"this cluster has no {missing}; install {remedy or 'its CRD'}")
                    continue
                if error.status not in (400, 403, 422) and "failed calling webhook" not in str(error):
                    raise
                refusals.append(str(error))  # the rest go on: one of them may revoke a key
        if refusals:
            raise StalledError("ChildRefused", refusals[0])

    async def _write(self, child: Object) -> Object:
        """A forced apply alone would take over another's object that has the same name."""
        kind, name = child["kind"], child["metadata"]["name"]
        if not self.held(kind, name):
            with suppress(ApiError):  # only then is it worth a look at what is there
                return await self._api.apply_new(child)
        existing = await self._ours_or_none(kind, name)
        if not (existing and drift.was_edited(existing)):
            return await self._api.apply(child)
        await self._api.merge(path_to(child), drift.claiming_edits(existing))
        written = await self._api.apply(child)
        await self.record(Event("EditReverted", account_of_edit(self.owner, existing), is_warning=True))
        return written

    async def _ours_or_none(self, kind: str, name: str) -> Object | None:
        existing = await self._api.get(path_of(KINDS[kind], kind, self.owner.namespace, name))
        if existing and not self._owns(existing):
            raise StalledError(
                "NameTaken", f"{kind} {name} exists, and isn't this {self.owner.kind}'s. Rename one of them."
            )
        return existing

    def _owns(self, obj: Object) -> bool:
        """The label counts too, so that children are adopted after a restore from backup."""
        metadata = obj["metadata"]
        return metadata.get("labels", {}).get(DEPLOYMENT_LABEL) == self.owner.label or any(
            owner["uid"] == self.owner.uid for owner in metadata.get("ownerReferences", [])
        )

    async def _find_token(self) -> str:
        name = self.owner.child_name(ADMIN)
        secret = self.held("Secret", name)
        if not secret and self._has_pods:  # it may only have lost its label
            secret = await self._api.get(path_of("v1", "Secret", self.owner.namespace, name))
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
            issue = digest_of(token) if self._has_pods else None
        self.owner = replace(self.owner, token_issue=issue)
        return token

    async def _read_keys(self, tenants: Sequence[TenantSpec], store: StoreSpec | None) -> None:
        (read_for, read_at), now = self._keys_read, self._cluster.clock()
        if read_for == (tenants, store) and now - read_at < _KEY_SECONDS:
            return
        references = [*(each.key_secret_ref for each in tenants), *([store.url_secret_ref] if store else ())]
        names = sorted({each.name for each in references})
        paths = [path_of("v1", "Secret", self.owner.namespace, name) for name in names]
        # A Secret is often applied just after its resource. A gateway that started without it would be
        # ready, and refuse that tenant until the kubelet had brought its config up to date.
        looks_left = 0 if read_at or self.deployment(GATEWAY) else _LOOKS_FOR_NEW_SECRETS
        # Any failure but a 404 ends the pass, so that an outage locks no one out.
        while not all(found := await asyncio.gather(*map(self._api.get, paths))) and looks_left:
            looks_left -= 1
            await asyncio.sleep(0.5)
        entries = {
            name: {key: b64decode(value) for key, value in secret.get("data", {}).items()}
            for name, secret in zip(names, found, strict=True)
            if secret
        }
        scope = f"{self.owner.namespace}/{self.owner.name}"
        self.keys = replace(
            tenant_keys(tenants, entries), store=store_config(store, entries, scope) if store else None
        )
        self._keys_read = (tenants, store), now

    @property
    def _has_pods(self) -> bool:
        return bool(self.deployment(ENGINE) or (self.owner.kind == GATEWAY_KIND and self.deployment(GATEWAY)))

    def held(self, kind: str, name: str) -> Object | None:
        return self._cluster.mirror.family(self.owner).get((kind, name))

    def deployment(self, component: str) -> Object | None:
        """Or the LeaderWorkerSet in its place."""
        held = (
            self.held(kind, self.owner.child_name(component)) for kind in (self.engine_kind, *WORKLOAD_KINDS)
        )
        return next(filter(None, held), None)

    def refusal(self, *components: str) -> str | None:
        """Why pods of theirs can't even be created."""
        return next(filter(None, map(pods.refusal_of, filter(None, map(self.deployment, components)))), None)

    @property
    def route(self) -> Route | None:
        route = self.held("HTTPRoute", self.owner.name)
        return standing_of(route) if route else None

    def pods(self, component: str) -> list[Object]:
        return self.owned_by(self.owner.child_name(component))

    def owned_by(self, name: str) -> list[Object]:
        """The pods of a workload, or the workers of a leader."""
        family = self._cluster.mirror.family(self.owner)
        return [
            pod for (kind, _), pod in sorted(family.items()) if kind == "Pod" and pods.belongs_to(pod, name)
        ]

    def members(self, component: str) -> list[Member]:
        deployment, now = self.deployment(component), self._cluster.clock()
        digest = template_digest(template_of(deployment)) if deployment else None
        members = [
            pods.as_member(pod, digest, now) for pod in self.pods(component) if not pods.is_leaving(pod)
        ]
        if not (deployment and "leaderWorkerTemplate" in deployment["spec"]):
            return members
        return [
            pods.with_workers(each, (pods.as_member(pod, digest, now) for pod in self.owned_by(each.name)))
            for each in members
        ]
