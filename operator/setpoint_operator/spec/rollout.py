"""How engines are replaced."""

import re
from typing import Annotated, Self

from pydantic import ConfigDict, Field, PlainValidator, WithJsonSchema, model_validator

from setpoint_operator.spec.rules import cel
from setpoint_operator.spec.section import Section
from setpoint_operator.spec.units import Duration

_PODS = "(100|[1-9]?[0-9])%"
_PODS_RULE = "must be a number of pods from 0 to 1024, or a percentage such as 25%"
_STANDSTILL_RULE = (
    "maxSurge and maxUnavailable can't both be 0; with no room for another pod, set maxUnavailable: 1"
)


def _pod_count(value: object) -> int | str:
    if type(value) is int and 0 <= value <= 1024:
        return value
    if isinstance(value, str) and re.fullmatch(_PODS, value):
        return value
    raise ValueError(_PODS_RULE)


PodCount = Annotated[
    int | str,
    PlainValidator(_pod_count),
    WithJsonSchema(
        {"x-kubernetes-int-or-string": True, "maxLength": 4}
        | cel((f"type(self) == int ? self >= 0 && self <= 1024 : self.matches('^{_PODS}$')", _PODS_RULE))
    ),
]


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

    def may_stop(self, replicas: int) -> int:
        """Kubernetes rounds a percentage down."""
        most = self.max_unavailable
        return most if isinstance(most, int) else replicas * int(most.removesuffix("%")) // 100

    def needs_spare_room(self, replicas: int) -> bool:
        """Whether a new pod must start before any old one stops."""
        return not self.may_stop(replicas) and self.max_surge not in (0, "0%")

    @model_validator(mode="after")
    def _can_move(self) -> Self:
        if {self.max_surge, self.max_unavailable} <= {0, "0%"}:
            raise ValueError(_STANDSTILL_RULE)
        return self
