"""An LLMTuner's back end on a cluster. Its only child is the Secret that their pods mount."""

import math
import secrets
from base64 import b64decode, b64encode

from setpoint_operator.control.attached.claims import Target
from setpoint_operator.control.backend import StalledError
from setpoint_operator.importing.attaching import SECRET_SUFFIX, TOKEN_KEY, VOLUME
from setpoint_operator.kube import target
from setpoint_operator.kube.backend import OnACluster
from setpoint_operator.kube.objects.common import Object, Owner
from setpoint_operator.kube.sync.family import Cluster
from setpoint_operator.runtimes.plugin import ARCHIVE, plugin_archive
from setpoint_operator.spec import TunerSpec
from setpoint_operator.spec.tuner import ONLY_UNDER_UP

_LOOK_SECONDS = 5  # their pods are listed, since a watch would have to hold every pod in the cluster
_NOT_LOADED = (
    "it hasn't loaded the plugin; restart it, in case it started before this LLMTuner existed, "
    "and check that no script replaces its PYTHONPATH or VLLM_PLUGINS"
)
_OLD_TOKEN = "it has yet to get this LLMTuner's token, which the kubelet brings within two minutes"


def plugin_secret(owner: Owner, token: str) -> Object:
    entries = {TOKEN_KEY: token.encode(), ARCHIVE: plugin_archive(attaches=True)}
    data = {key: b64encode(content).decode() for key, content in entries.items()}
    return owner.child("Secret", VOLUME, name=owner.name + SECRET_SUFFIX, data=data)


class KubeTunerBackend(OnACluster):
    def __init__(self, cluster: Cluster, owner: Owner) -> None:
        super().__init__(cluster, owner)
        self._token = ""
        self._found: tuple[object, float, target.Found | None] = (None, -math.inf, None)

    async def find(self, spec: TunerSpec) -> Target:
        if spec.router_metrics or not spec.target_ref:
            raise StalledError("InvalidSpec", ONLY_UNDER_UP)
        owner, now = self._family.owner, self._cluster.clock()
        await self._ensure_secret()
        reference, looked_at, found = self._found
        if not found or reference != spec.target_ref or now > looked_at + _LOOK_SECONDS:
            found = await target.find(self._cluster.api, owner.namespace, owner.name, spec.target_ref)
            self._found = spec.target_ref, now, found
        return Target(
            holder=f"LLMTuner {owner.namespace}/{owner.name}",
            token=self._token,
            engines=found.engines,
            no_plugin=_NOT_LOADED,
            wrong_token=_OLD_TOKEN,
            routers=found.routers,
            engines_per_replica=found.engines_per_replica,
            replicas=found.replicas,
        )

    async def _ensure_secret(self) -> None:
        family = self._family
        family.check_read()
        held = family.held("Secret", family.owner.name + SECRET_SUFFIX) or {}
        stored = b64decode(held.get("data", {}).get(TOKEN_KEY, "")).decode("ascii", errors="ignore")
        self._token = self._token or stored or secrets.token_urlsafe(32)
        await family.ensure(self._token, lambda: [plugin_secret(family.owner, self._token)])
