"""The sections of the spec that shape pods, and how pods are replaced."""

import re
from typing import Annotated, Self

from pydantic import AfterValidator, ConfigDict, Field, PlainValidator, WithJsonSchema, model_validator

from setpoint_operator.spec.placement import Affinity, Toleration, TopologySpread
from setpoint_operator.spec.rules import LABEL_KEY, LabelValue, ObjectName, cel, matching, named_items, shaped
from setpoint_operator.spec.section import Section
from setpoint_operator.spec.tenancy import SecretKeyRef
from setpoint_operator.spec.units import Duration, Quantity, amount
from setpoint_operator.spec.volumes import Volume, VolumeMount

GPU = "nvidia.com/gpu"
ANY_GPU = (GPU, "nvidia.com/mig-")  # as starts of names: a whole one, a shared one or a slice
# Of spec.pod, those that go to a Pod as they are.
PLACEMENT_FIELDS = (
    *("imagePullSecrets", "nodeSelector", "tolerations", "affinity", "topologySpreadConstraints"),
    *("priorityClassName", "runtimeClassName", "serviceAccountName"),
)

_RESOURCE = "cpu|memory|ephemeral-storage|hugepages-.+|.+/.+"
_RESOURCE_RULE = "must name cpu, memory, ephemeral-storage or a vendor/resource"
_MEMORY_RULE = "must give memory a unit such as Mi or Gi"
_OUR_LABEL = r"setpoint\.dev/.*|app\.kubernetes\.io/component|pod-template-hash"
_OUR_LABEL_RULE = (
    "must not set setpoint.dev/*, app.kubernetes.io/component or pod-template-hash, which select pods"
)
_KEY_RULE = "must have keys such as team or example.com/team"
_VARIABLE = "[-._a-zA-Z][-._a-zA-Z0-9]*"
_OUR_VARIABLE_RULE = "must not start with SETPOINT_, which the operator sets"
_ONE_VALUE_RULE = "must have either value or valueFrom, not both"
_ONE_SOURCE_RULE = "must have one of secretKeyRef and configMapKeyRef"
_MOUNT_RULE = "each of volumeMounts must name one of volumes"
_PODS = "(100|[1-9]?[0-9])%"
_PODS_RULE = "must be a number of pods from 0 to 1024, or a percentage such as 25%"
_STANDSTILL_RULE = (
    "maxSurge and maxUnavailable can't both be 0; with no room for another pod, set maxUnavailable: 1"
)


def _check_resources(quantities: dict[str, str | int]) -> dict[str, str | int]:
    for name in quantities:
        if not re.fullmatch(_RESOURCE, name):
            raise ValueError(f"{_RESOURCE_RULE}, not {name[:64]!r}")
    if amount(quantities.get("memory", "1Mi")) < amount("1Mi"):
        raise ValueError(f"{_MEMORY_RULE}; {quantities['memory']} is under 1Mi")
    return quantities


def _check_keys(labels: dict[str, str]) -> dict[str, str]:
    for key in labels:
        if not re.fullmatch(LABEL_KEY, key):
            raise ValueError(f"{_KEY_RULE}, not {key[:64]!r}")
    return labels


def _check_not_ours(labels: dict[str, str]) -> dict[str, str]:
    if any(re.fullmatch(_OUR_LABEL, key) for key in labels):
        raise ValueError(_OUR_LABEL_RULE)
    return labels


def _pod_count(value: object) -> int | str:
    if type(value) is int and 0 <= value <= 1024:
        return value
    if isinstance(value, str) and re.fullmatch(_PODS, value):
        return value
    raise ValueError(_PODS_RULE)


_KEYS_CEL = (f"self.all(key, key.matches(r'^({LABEL_KEY})$'))", _KEY_RULE)
Quantities = Annotated[
    dict[str, Quantity],
    Field(
        max_length=16,
        json_schema_extra=cel(
            (f"self.all(name, name.matches(r'^({_RESOURCE})$'))", _RESOURCE_RULE),
            (
                "!('memory' in self) || !quantity(string(self['memory'])).isLessThan(quantity('1Mi'))",
                _MEMORY_RULE,
            ),
        ),
    ),
    AfterValidator(_check_resources),
]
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
PodCount = Annotated[
    int | str,
    PlainValidator(_pod_count),
    WithJsonSchema(
        {"x-kubernetes-int-or-string": True, "maxLength": 4}
        | cel((f"type(self) == int ? self >= 0 && self <= 1024 : self.matches('^{_PODS}$')", _PODS_RULE))
    ),
]


class Resources(Section):
    requests: Quantities = Field({})
    """As in a Pod."""
    limits: Quantities = Field({})
    """As in a Pod. nvidia.com/gpu or a MIG slice asks for GPUs. Locally, memory and cpu limit our engine."""

    @property
    def gpus(self) -> int:
        return sum(int(amount(count)) for name, count in self.limits.items() if name.startswith(ANY_GPU))


class ConfigMapKeyRef(Section):
    name: ObjectName
    """A ConfigMap in this namespace."""
    key: str = Field(min_length=1, max_length=253)
    """The entry in it."""


class ValueSource(Section):
    model_config = ConfigDict(
        json_schema_extra=cel(("has(self.secretKeyRef) != has(self.configMapKeyRef)", _ONE_SOURCE_RULE))
    )

    secret_key_ref: SecretKeyRef | None = None
    """An entry in a Secret."""
    config_map_key_ref: ConfigMapKeyRef | None = None
    """An entry in a ConfigMap."""

    @model_validator(mode="after")
    def _has_one(self) -> Self:
        if bool(self.secret_key_ref) == bool(self.config_map_key_ref):
            raise ValueError(_ONE_SOURCE_RULE)
        return self


class Variable(Section):
    model_config = ConfigDict(
        json_schema_extra=cel(
            ("!has(self.value) || !has(self.valueFrom)", _ONE_VALUE_RULE),
            ("!self.name.startsWith('SETPOINT_')", f"name {_OUR_VARIABLE_RULE}"),
        )
    )

    name: Annotated[
        str,
        shaped(_VARIABLE, longest=253),
        matching(_VARIABLE, "must be letters, digits, _, - and ., and not start with a digit"),
        matching("(?!SETPOINT_).*", _OUR_VARIABLE_RULE),
    ]
    """The variable's name."""
    value: (
        Annotated[str, shaped(r"[^\x00]*", longest=32768), matching(r"[^\x00]*", "must be text")] | None
    ) = None
    """Its value, as text: put a number in quotes."""
    value_from: ValueSource | None = None
    """Where its value is kept. A running engine keeps the value that it started with."""

    @model_validator(mode="after")
    def _has_at_most_one(self) -> Self:
        if self.value is not None and self.value_from:
            raise ValueError(_ONE_VALUE_RULE)
        return self


class PullSecret(Section):
    name: ObjectName
    """A Secret in this namespace, of type kubernetes.io/dockerconfigjson."""


class AnyPod(Section):
    """What engine pods and gateway pods both take."""

    image_pull_secrets: list[PullSecret] | None = Field(None, max_length=16)
    """For pulling the image."""
    env: list[Variable] | None = Field(None, max_length=64)
    """More environment variables, such as OTEL_EXPORTER_OTLP_ENDPOINT."""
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


class PodSpec(AnyPod):
    model_config = ConfigDict(
        json_schema_extra=cel(
            (
                "!has(self.volumeMounts) || self.volumeMounts.all(mount,"
                " has(self.volumes) && self.volumes.exists(volume, volume.name == mount.name))",
                _MOUNT_RULE,
            )
        )
    )

    image: Annotated[str, shaped("[!-~]+", longest=512), matching("[!-~]+", "must name an image")] | None = (
        None
    )
    """The engine's image. By default the runtime's: its CUDA one with GPUs, else its CPU one."""
    runtime_class_name: ObjectName | None = None
    """The pods' RuntimeClass, such as nvidia."""
    service_account_name: ObjectName | None = None
    """For a cloud identity that can read the model. The pods get no Kubernetes token."""
    volumes: Annotated[list[Volume], *named_items(most=16)] | None = None
    """More volumes, as in a Pod: for adapters, say, or a chat template."""
    volume_mounts: list[VolumeMount] | None = Field(None, max_length=16)
    """Where the engine sees them."""

    @model_validator(mode="after")
    def _mounts_have_volumes(self) -> Self:
        if {each.name for each in self.volume_mounts or ()} - {each.name for each in self.volumes or ()}:
            raise ValueError(_MOUNT_RULE)
        return self


class CanarySpec(Section):
    percent: int = Field(10, ge=1, le=50, strict=True)
    """The share of conversations that a new revision gets, until it is promoted or rolled back."""
    min_duration: Duration = "1m"
    """How long it must have served before it can be promoted. Harm rolls it back at any time."""
    start_timeout: Duration = "30m"
    """How long it may take to be ready."""


class RolloutSpec(Section):
    model_config = ConfigDict(
        json_schema_extra=cel(
            (
                "!has(self.maxSurge) || !has(self.maxUnavailable)"  # the default, {}, is checked as it stands
                " || !(string(self.maxSurge) in ['0', '0%'] && string(self.maxUnavailable) in ['0', '0%'])",
                _STANDSTILL_RULE,
            )
        )
    )

    max_surge: PodCount = 1
    """Pods that may be added while engines are replaced. Each needs room, GPUs included."""
    max_unavailable: PodCount = 0
    """Pods that may be missing while engines are replaced."""
    check: bool = Field(True, strict=True)
    """Whether a new model or image is checked, in a pod with no GPU, before any engine is replaced."""
    canary: CanarySpec | None = None
    """Tries each new revision on a share of conversations first. It needs room for one more engine."""

    def needs_spare_room(self, replicas: int) -> bool:
        """Whether a new pod must start before any old one stops. Kubernetes rounds a percentage down."""
        most = self.max_unavailable
        may_stop = most if isinstance(most, int) else replicas * int(most.removesuffix("%")) // 100
        return not may_stop and self.max_surge not in (0, "0%")

    @model_validator(mode="after")
    def _can_move(self) -> Self:
        if {self.max_surge, self.max_unavailable} <= {0, "0%"}:
            raise ValueError(_STANDSTILL_RULE)
        return self
