"""`spec.tuning.alternatives`: settings that need a restart, for a probe to measure."""

from typing import Annotated, Any

from pydantic import Field, WithJsonSchema

from setpoint_engine.core.config import Runtime
from setpoint_operator.spec.rules import cel, matching, named_items, shaped
from setpoint_operator.spec.section import Section
from setpoint_operator.spec.source import Model

_NAME = "[A-Za-z0-9][-A-Za-z0-9_.]*"
_NOT_TAKEN = "must not be spec or promoted"
# Left open, or the API server would fill in defaults, and those would overrule the spec's own values.
Overlay = Annotated[
    dict[str, Any], WithJsonSchema({"type": "object", "x-kubernetes-preserve-unknown-fields": True})
]


class AlternativeSpec(Section):
    name: Annotated[
        str,
        shaped(_NAME, longest=63),
        matching(_NAME, "must be letters, digits, -, _ and ."),
        matching("(?!(spec|promoted)$).*", _NOT_TAKEN),
    ] = Field(json_schema_extra=cel(("!(self in ['spec', 'promoted'])", _NOT_TAKEN)))
    """What its result is called."""
    model: Model | None = None
    """Another model, such as a quantized checkpoint of the same."""
    runtime: Runtime | None = None
    """The other engine."""
    source: Overlay | None = None
    """Fields of spec.source, laid over it."""
    engine: Overlay | None = None
    """Fields of spec.engine, laid over it."""
    resources: Overlay | None = None
    """Fields of spec.resources, laid over it."""
    pod: Overlay | None = None
    """Fields of spec.pod, laid over it."""
    price_per_hour: float | None = Field(None, ge=0, le=1_000_000, strict=True)
    """What its replica costs. On the same kind of node, by default the spec's price for each GPU."""

    @property
    def overlay(self) -> dict[str, Any]:
        return self.model_dump(mode="json", exclude={"name"}, exclude_unset=True)


Alternatives = Annotated[list[AlternativeSpec], *named_items(most=8)]


def laid_over(below: dict[str, Any], above: dict[str, Any]) -> dict[str, Any]:
    """As a JSON merge patch: null removes a field."""
    merged = dict(below)
    for name, value in above.items():
        if value is None:
            merged.pop(name, None)
        elif isinstance(value, dict):
            merged[name] = laid_over(merged[name] if isinstance(merged.get(name), dict) else {}, value)
        else:
            merged[name] = value
    return merged
