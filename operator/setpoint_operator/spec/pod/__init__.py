"""The sections of the spec that shape pods."""

import re
from typing import Annotated, Self

from pydantic import AfterValidator, ConfigDict, Field, model_validator

from setpoint_operator.spec.pod.containers import OUR_CONTAINERS, Container, Image, PodSecurity
from setpoint_operator.spec.pod.placement import Affinity, Toleration, TopologySpread
from setpoint_operator.spec.pod.variables import Variable, Variables
from setpoint_operator.spec.pod.volumes import Volume, VolumeMount
from setpoint_operator.spec.rules import (
    LABEL_KEY,
    LabelValue,
    ObjectName,
    cel,
    named_items,
)
from setpoint_operator.spec.section import Section

# Of spec.pod, those that go to a Pod as they are.
PLACEMENT_FIELDS = (
    *("imagePullSecrets", "nodeSelector", "tolerations", "affinity", "topologySpreadConstraints"),
    *("priorityClassName", "schedulerName", "runtimeClassName", "serviceAccountName"),
)

_OUR_LABEL = r"setpoint\.dev/.*|app\.kubernetes\.io/component|pod-template-hash"
_OUR_LABEL_RULE = (
    "must not set setpoint.dev/*, app.kubernetes.io/component or pod-template-hash, which select pods"
)
_KEY_RULE = "must have keys such as team or example.com/team"
_MOUNT_RULE = "each of volumeMounts must name one of volumes"
_HAS_VOLUMES = (
    "!has({0}.volumeMounts) || {0}.volumeMounts.all(mount,"
    " has(self.volumes) && self.volumes.exists(volume, volume.name == mount.name))"
)
_CONTAINER_RULE = f"containers must have different names, and none of {', '.join(OUR_CONTAINERS)}"
_OTHERS = ("initContainers", "sidecars")


def _check_keys(labels: dict[str, str]) -> dict[str, str]:
    for key in labels:
        if not re.fullmatch(LABEL_KEY, key):
            raise ValueError(f"{_KEY_RULE}, not {key[:64]!r}")
    return labels


def _check_not_ours(labels: dict[str, str]) -> dict[str, str]:
    if any(re.fullmatch(_OUR_LABEL, key) for key in labels):
        raise ValueError(_OUR_LABEL_RULE)
    return labels


_KEYS_CEL = (f"self.all(key, key.matches(r'^({LABEL_KEY})$'))", _KEY_RULE)
NodeLabels = Annotated[
    dict[str, LabelValue], Field(max_length=32, json_schema_extra=cel(_KEYS_CEL)), AfterValidator(_check_keys)
]
PodLabels = Annotated[
    dict[str, LabelValue],
    Field(
        max_length=32,
        json_schema_extra=cel(
            _KEYS_CEL, (f"!self.exists(key, key.matches(r'^({_OUR_LABEL})$'))", _OUR_LABEL_RULE)
        ),
    ),
    AfterValidator(_check_keys),
    AfterValidator(_check_not_ours),
]


class PullSecret(Section):
    name: ObjectName
    """A Secret in this namespace, of type kubernetes.io/dockerconfigjson."""


class AnyPod(Section):
    """What engine pods and gateway pods both take."""

    image_pull_secrets: list[PullSecret] | None = Field(None, max_length=16)
    """For pulling the image."""
    env: list[Variable] | None = Field(None, max_length=64)
    """More environment variables, such as OTEL_EXPORTER_OTLP_ENDPOINT."""
    env_from: list[Variables] | None = Field(None, max_length=16)
    """Secrets and ConfigMaps whose entries are variables. env overrules them, as do the operator's own."""
    labels: PodLabels | None = None
    """More labels for the pods."""
    annotations: dict[str, str] | None = Field(None, max_length=32)
    """More annotations for the pods. Changing one is a way to restart them from Git."""
    node_selector: NodeLabels | None = None
    """Labels that a node must have."""
    tolerations: list[Toleration] | None = Field(None, max_length=64)
    """Taints that the pods may be placed on."""
    affinity: Affinity | None = None
    """Nodes and pods to be near, or away from."""
    topology_spread_constraints: list[TopologySpread] | None = Field(None, max_length=8)
    """How the pods spread over zones or nodes. By default, gateways prefer different nodes."""
    priority_class_name: ObjectName | None = None
    """The pods' PriorityClass."""
    scheduler_name: ObjectName | None = None
    """The scheduler that places them. By default, the cluster's own."""
    termination_grace_period_seconds: int | None = Field(None, ge=0, le=86400, strict=True)
    """How long a pod that is told to stop may finish its requests. By default 300."""
    security_context: PodSecurity | None = None
    """A Pod's and its container's, in one. By default, the pods pass the restricted level."""


class PodSpec(AnyPod):
    model_config = ConfigDict(
        json_schema_extra=cel(
            (_HAS_VOLUMES.format("self"), _MOUNT_RULE),
            *(
                (f"!has(self.{it}) || self.{it}.all(it, {_HAS_VOLUMES.format('it')})", _MOUNT_RULE)
                for it in _OTHERS
            ),
            *(
                (
                    f"!has(self.{it}) || self.{it}.all(it, !(it.name in {list(OUR_CONTAINERS)}))",
                    _CONTAINER_RULE,
                )
                for it in _OTHERS
            ),
            (
                "!has(self.initContainers) || !has(self.sidecars)"
                " || self.sidecars.all(it, self.initContainers.all(other, it.name != other.name))",
                _CONTAINER_RULE,
            ),
        )
    )

    image: Image | None = None
    """The engine's image. By default the runtime's: its CUDA one with GPUs, else its CPU one."""
    runtime_class_name: ObjectName | None = None
    """The pods' RuntimeClass, such as nvidia."""
    service_account_name: ObjectName | None = None
    """For a cloud identity that can read the model. The pods get no Kubernetes token."""
    volumes: Annotated[list[Volume], *named_items(most=16)] | None = None
    """More volumes, as in a Pod: for adapters, say, or a chat template."""
    volume_mounts: list[VolumeMount] | None = Field(None, max_length=16)
    """Where the engine sees them."""
    init_containers: Annotated[list[Container], *named_items(most=8)] | None = None
    """Containers that run to their end, in order, before the engine starts."""
    sidecars: Annotated[list[Container], *named_items(most=8)] | None = None
    """Containers that start before the engine, run beside it, and stop after it."""

    @model_validator(mode="after")
    def _check_names(self) -> Self:
        others = [*(self.init_containers or ()), *(self.sidecars or ())]
        mounts = [
            *(self.volume_mounts or ()),
            *(mount for each in others for mount in each.volume_mounts or ()),
        ]
        if {each.name for each in mounts} - {each.name for each in self.volumes or ()}:
            raise ValueError(_MOUNT_RULE)
        if len({each.name for each in others} - set(OUR_CONTAINERS)) < len(others):
            raise ValueError(_CONTAINER_RULE)
        return self
