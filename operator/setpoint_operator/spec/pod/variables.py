"""Environment variables, as in a Pod."""

from typing import Annotated, Literal, Self

from pydantic import ConfigDict, Field, model_validator

from setpoint_operator.spec.rules import ObjectName, cel, check_one_of, matching, one_of, shaped
from setpoint_operator.spec.section import Flag, Section
from setpoint_operator.spec.tenancy import SecretKeyRef

_VARIABLE = "[-._a-zA-Z][-._a-zA-Z0-9]*"
_OUR_VARIABLE_RULE = "must not start with SETPOINT_, which the operator sets"
_ONE_VALUE_RULE = "must have either value or valueFrom, not both"
_SOURCES = ("secretKeyRef", "configMapKeyRef", "fieldRef")
_WHOLE_SOURCES = ("secretRef", "configMapRef")


class ConfigMapKeyRef(Section):
    name: ObjectName
    """A ConfigMap in this namespace."""
    key: str = Field(min_length=1, max_length=253)
    """The entry in it."""


class FieldRef(Section):
    field_path: Annotated[str, shaped("[!-~]+", longest=512), matching("[!-~]+", "must name a field")]
    """A field of the pod, such as metadata.name or status.podIP."""
    api_version: Literal["v1"] | None = None
    """Of the Pod."""


class ValueSource(Section):
    model_config = ConfigDict(json_schema_extra=cel(one_of(*_SOURCES)))

    secret_key_ref: SecretKeyRef | None = None
    """An entry in a Secret."""
    config_map_key_ref: ConfigMapKeyRef | None = None
    """An entry in a ConfigMap."""
    field_ref: FieldRef | None = None
    """A field of the pod."""

    @model_validator(mode="after")
    def _has_one(self) -> Self:
        check_one_of(self, *_SOURCES)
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


class WholeRef(Section):
    name: ObjectName
    """An object in this namespace."""
    optional: Flag | None = None
    """Whether the pod starts without it."""


class Variables(Section):
    model_config = ConfigDict(json_schema_extra=cel(one_of(*_WHOLE_SOURCES)))

    secret_ref: WholeRef | None = None
    """Every entry of a Secret."""
    config_map_ref: WholeRef | None = None
    """Every entry of a ConfigMap."""
    prefix: (
        Annotated[str, shaped(_VARIABLE, longest=253), matching(_VARIABLE, "must start a name")] | None
    ) = None
    """Put before each entry's name."""

    @model_validator(mode="after")
    def _has_one(self) -> Self:
        check_one_of(self, *_WHOLE_SOURCES)
        return self
