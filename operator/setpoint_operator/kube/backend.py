"""Runs a deployment as Kubernetes objects that its resource owns, so that deleting it needs no finalizer."""

import logging
import secrets
import time
from base64 import b64decode
from dataclasses import dataclass

from setpoint_engine.core.knobs import Knobs
from setpoint_operator.backend import StalledError
from setpoint_operator.kube.api import Api, ApiError, path_of, path_to
from setpoint_operator.kube.engine_objects import ENGINE, engine_objects
from setpoint_operator.kube.gateway_objects import GATEWAY, gateway_objects, service_url
from setpoint_operator.kube.objects import (
    COMPONENT_LABEL,
    DEPLOYMENT_LABEL,
    TOKEN_KEY,
    Object,
    Owner,
    admin_secret,
)
from setpoint_operator.kube.pods import as_member, is_leaving, template_digest
from setpoint_operator.spec import API_VERSION, KIND, Spec
from setpoint_operator.status import Status
from setpoint_operator.workloads import Member, Workloads
from setpoint_tuner.controller import describe
from setpoint_tuner.state import FinishedTrial, Result, format_timestamp

logger = logging.getLogger(__name__)

# How long an edited or deleted child can go unrepaired. Applying an unchanged one stores nothing.
_REPAIR_SECONDS = 30


@dataclass(frozen=True)
class Images:
    engine: str
    gateway: str


class KubeBackend:
    def __init__(self, api: Api, owner: Owner, images: Images) -> None:
        self.path = path_of(API_VERSION, KIND, owner.namespace, owner.name)
        self._api = api
        self._owner = owner
        self._images = images
        self._token = ""
        self._applied: dict[str, Object] = {}
        self._digests: dict[str, str | None] = {}
        self._repaired_at = time.monotonic()

    async def ensure(self, spec: Spec, knobs: Knobs) -> None:
        if time.monotonic() - self._repaired_at > _REPAIR_SECONDS:
            self._applied, self._repaired_at = {}, time.monotonic()
        self._token = self._token or await self._stored_token() or secrets.token_urlsafe(32)
        children = [
            admin_secret(self._owner, self._token),
            *engine_objects(self._owner, spec, knobs, self._images.engine),
            *gateway_objects(self._owner, self._images.gateway),
        ]
        stale = [child for child in children if self._applied.get(path_to(child)) != child]
        try:
            for child in stale:
                await self._check_ours(child)
            for child in stale:
                await self._apply(child)
        except ApiError as error:
            if error.status in (400, 403, 422):
                raise StalledError("ChildRefused", str(error)) from None
            raise

    async def workloads(self) -> Workloads:
        owner = self._owner
        # Version 0 is served from the API server's cache.
        listing = await self._api.get(
            path_of("v1", "Pod", owner.namespace),
            labelSelector=f"{DEPLOYMENT_LABEL}={owner.name}",
            resourceVersion="0",
        )
        pods = [pod for pod in (listing or {}).get("items", []) if not is_leaving(pod)]

        def members(component: str) -> list[Member]:
            ours = (pod for pod in pods if pod["metadata"]["labels"].get(COMPONENT_LABEL) == component)
            return [as_member(pod, self._digests.get(component)) for pod in ours]

        selector = ",".join(f"{key}={value}" for key, value in owner.labels(ENGINE).items())
        return Workloads(service_url(owner), self._token, members(ENGINE), members(GATEWAY), selector)

    async def save(self, status: Status) -> None:
        await self._api.replace_status(self.path, self._owner.uid, status.as_json())

    async def announce(self, trial: FinishedTrial) -> None:
        owner, now = self._owner, format_timestamp(time.time())
        event = {
            "metadata": {"generateName": f"{owner.name}-trial-"},
            "involvedObject": owner.reference() | {"namespace": owner.namespace},
            "type": "Warning" if trial.result in (Result.CRASHED, Result.ROLLED_BACK) else "Normal",
            "reason": f"Trial{trial.result}",
            "message": f"{describe(trial)} Its knobs: {trial.knobs}",
            "source": {"component": "setpoint"},
            "firstTimestamp": now,
            "lastTimestamp": now,
        }
        try:
            await self._api.create(path_of("v1", "Event", owner.namespace), event)
        except ApiError as error:  # status has the trial all the same
            logger.warning("%s/%s: an Event was refused: %s", owner.namespace, owner.name, error)

    async def _apply(self, child: Object) -> None:
        await self._api.apply(child)
        self._applied[path_to(child)] = child
        if child["kind"] == "Deployment":
            self._digests[child["metadata"]["labels"][COMPONENT_LABEL]] = template_digest(
                child["spec"]["template"]
            )

    async def _stored_token(self) -> str | None:
        secret = await self._api.get(path_to(admin_secret(self._owner, ""))) or {}
        return b64decode(secret.get("data", {}).get(TOKEN_KEY, "")).decode() if self._owns(secret) else None

    async def _check_ours(self, child: Object) -> None:
        """A forced apply would otherwise take over a stranger's object that has the same name."""
        existing = await self._api.get(path_to(child))
        if existing and not self._owns(existing):
            name = f"{child['kind']} {child['metadata']['name']}"
            raise StalledError(
                "NameTaken", f"{name} exists, and isn't this deployment's. Rename one of them."
            )

    def _owns(self, obj: Object) -> bool:
        # By label, not by uid, so that children are adopted after a restore from backup.
        return bool(obj.get("metadata", {}).get("labels", {}).get(DEPLOYMENT_LABEL) == self._owner.name)
