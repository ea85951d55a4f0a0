"""The ways in which clients ask for an answer of a certain form."""

from typing import Any, Literal, NamedTuple, Self

from pydantic import Field, model_validator

from setpoint_engine.core.errors import RequestError
from setpoint_engine.model.grammar.trial import Kind
from setpoint_engine.server.bodies.base import Body, Items

ANY_OBJECT = {"type": "object"}


class Structure(NamedTuple):
    param: str  # the field that asked for it
    kind: Kind
    definition: Any
    strict: bool = False


class JsonSchema(Body):
    name: str = ""
    description: str = ""
    strict: bool = False
    definition: dict[str, Any] = Field(ANY_OBJECT, alias="schema")


class ResponseFormat(Body):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None

    def structures(self) -> list[Structure]:
        param = "response_format"
        if self.type != "json_schema":
            return [Structure(param, "json", ANY_OBJECT)] if self.type == "json_object" else []
        if self.json_schema is None:
            raise RequestError(f"{param}.json_schema is required with that type", param)
        return [Structure(param, "json", self.json_schema.definition, self.json_schema.strict)]


class StructuredOutputs(Body):
    """vLLM's."""

    json_schema: Any = Field(None, alias="json")  # an object, or its text
    json_object: bool = False
    regex: str | None = None
    choice: Items[str] | None = None
    grammar: str | None = None  # in GBNF or Lark
    disable_additional_properties: bool = False
    disable_any_whitespace: bool = False  # it is always so

    @model_validator(mode="after")
    def _asks_for_something(self) -> Self:
        if not self.structures():
            raise ValueError("must have one of json, json_object, regex, choice and grammar")
        return self

    def structures(self) -> list[Structure]:
        given: list[tuple[Kind, object]] = [
            ("json", self.json_schema),
            ("json", ANY_OBJECT if self.json_object else None),
            ("regex", self.regex),
            ("choice", self.choice),
            ("grammar", self.grammar),
        ]
        strict = self.disable_additional_properties
        return [Structure("structured_outputs", *each, strict) for each in given if each[1] is not None]
