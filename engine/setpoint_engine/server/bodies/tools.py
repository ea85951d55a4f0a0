"""Function tools, the choice among them, and the calls that a history holds."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    ModelWrapValidatorHandler,
    PlainValidator,
    PrivateAttr,
    field_validator,
    model_validator,
)
from pydantic_core import to_json

from setpoint_engine.server.bodies.base import Body, Items, UnsupportedFieldError
from setpoint_engine.server.bodies.limits import MAX_TOOLS, MAX_TOOLS_BYTES, MAX_TOOLS_DEPTH, MAX_TOOLS_VALUES
from setpoint_engine.server.chat.formats import NAME_PATTERN


class Function(Body):
    _refused = frozenset()

    name: str
    description: str = ""
    parameters: dict[str, Any] = {}
    strict: bool | None = None  # without it, a keyword that can't be enforced is passed over

    @field_validator("name")
    @classmethod
    def _needs_no_escaping(cls, name: str) -> str:
        if not re.fullmatch(NAME_PATTERN, name):
            raise ValueError("must be 1 to 128 letters, digits or any of _-.:/")
        return name

    @field_validator("parameters")
    @classmethod
    def _describe_an_object(cls, parameters: dict[str, Any]) -> dict[str, Any]:
        if str(parameters.get("type") or "object").lower() not in ("object", "dict"):
            raise ValueError('must be a JSON schema whose type is "object"')
        return parameters


def _only_a_function(kind: object) -> object:
    if isinstance(kind, str) and kind != "function":
        raise UnsupportedFieldError(kind[:64], "is not supported; tools are functions that the client runs")
    return kind


FunctionType = Annotated[Literal["function"], BeforeValidator(_only_a_function)]


class Tool(Body):
    _refused = frozenset()

    type: FunctionType = "function"
    function: Function
    _given: dict[str, Any] = PrivateAttr()

    @model_validator(mode="wrap")
    @classmethod
    def _keep_as_given(cls, fields: Any, validate: ModelWrapValidatorHandler[Self]) -> Self:
        tool = validate(fields)
        if isinstance(fields, dict):
            tool._given = {key: each for key, each in fields["function"].items() if each is not None}
        return tool

    def for_template(self) -> dict[str, Any]:
        """With its keys in the client's order, since templates print them."""
        return {"type": "function", "function": self._given}


def within_limits(tools: object) -> object:
    if not isinstance(tools, list):
        return tools
    if len(tools) > MAX_TOOLS:
        raise ValueError(f"must have at most {MAX_TOOLS} tools")
    if len(to_json(tools)) > MAX_TOOLS_BYTES:
        raise ValueError(f"must be at most {MAX_TOOLS_BYTES >> 10} KiB in all")
    level, values = tools, 0
    for _ in range(MAX_TOOLS_DEPTH):
        if (values := values + len(level)) > MAX_TOOLS_VALUES:
            raise ValueError(f"must have at most {MAX_TOOLS_VALUES} JSON values in all")
        parents = (each.values() if isinstance(each, dict) else each for each in level)
        level = [
            child for each in parents if not isinstance(each, str | int | float | None) for child in each
        ]
    if level:
        raise ValueError(f"must be nested at most {MAX_TOOLS_DEPTH} deep")
    return tools


def with_distinct_names(tools: list[Tool]) -> list[Tool]:
    for name, count in Counter(tool.function.name for tool in tools).items():
        if count > 1:
            raise ValueError(f"must have distinct names, but {count} are named {name}")
    return tools


Tools = Annotated[Items[Tool], BeforeValidator(within_limits), AfterValidator(with_distinct_names)]


@dataclass(frozen=True)
class ToolChoice:
    mode: str  # none, auto or required
    names: frozenset[str] | None = None  # None allows all
    is_one_call: bool = False

    def allows(self, name: str) -> bool:
        return self.mode != "none" and (self.names is None or name in self.names)

    def check(self, functions: Sequence[Function]) -> None:
        if unknown := (self.names or frozenset()) - {each.name for each in functions}:
            raise UnsupportedFieldError("tool_choice", f"is {min(unknown)[:128]!r}, which isn't among tools")
        if self.mode == "required" and not functions:
            raise UnsupportedFieldError("tool_choice", "is required, so tools must have at least one")


def _choice_of(given: object) -> ToolChoice:
    """Chat nests what Responses writes flat."""
    match given:
        case "none" | "auto" | "required":
            return ToolChoice(str(given))
        case {"type": "allowed_tools", **rest}:
            match rest.get("allowed_tools", rest):
                case {"mode": "auto" | "required" as mode, "tools": [_, *_] as tools}:
                    return ToolChoice(mode, frozenset(map(_name_of, tools)))
            raise ValueError('must have a mode, "auto" or "required", and at least one tool')
    return ToolChoice("required", frozenset([_name_of(given)]), is_one_call=True)


def _name_of(choice: object) -> str:
    match choice:
        case {"type": "function", "function": {"name": str(name)}} | {"type": "function", "name": str(name)}:
            return name
        case {"type": kind}:
            _only_a_function(kind)
    raise ValueError('must be "none", "auto" or "required", or name a function')


AskedChoice = Annotated[ToolChoice, PlainValidator(_choice_of)]


class CalledFunction(Body):
    _refused = frozenset()

    name: str = Field(max_length=256)
    arguments: str = ""

    @field_validator("arguments", mode="before")
    @classmethod
    def _may_be_parsed_already(cls, arguments: object) -> object:
        return to_json(arguments).decode() if isinstance(arguments, dict) else arguments


class ToolCall(Body):
    _refused = frozenset()

    id: str = ""
    type: FunctionType = "function"
    function: CalledFunction
