"""Turns what pydantic found wrong with a spec into one sentence that names the field and what it allows."""

from collections.abc import Sequence
from difflib import get_close_matches
from typing import Any

from pydantic_core import ErrorDetails

from setpoint_operator.spec.section import Section


def explain(problem: ErrorDetails, spec: type[Section]) -> str:
    path = problem["loc"]
    where = _dotted(path)
    if problem["type"] in ("extra_forbidden", "invalid_key"):
        return unknown_field([_dotted(path[:-1])], path[-1], list(_fields_at(spec, path[:-1])))
    if problem["type"] == "missing":
        return f"{where} is required"
    if problem["type"] == "model_type":
        return f"{where} must be a mapping of {', '.join(_fields_at(spec, path))}"
    message = problem["msg"].removeprefix("Value error, ").replace("Input should", "must")
    if not path:
        return f"spec: {message}"
    if problem["type"].startswith(("greater_than", "less_than")):
        message = f"must be {_range_of(_fields_at(spec, path[:-1])[str(path[-1])])}"
    if problem["type"] == "string_type" and isinstance(problem["input"], int | float):
        message = "must be text, in quotes"
    given = f", not {problem['input']!r:.60}" if isinstance(problem["input"], str | int | float) else ""
    return f"{where}{' ' if message.startswith('must') else ': '}{message}{given}"


def _dotted(path: Sequence[str | int]) -> str:
    return "spec" + "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in path)


def unknown_field(parents: list[str], name: object, known: list[str]) -> str:
    guess = get_close_matches(str(name), known, n=1)
    hint = f" (did you mean {guess[0]}?)" if guess else ""
    return (
        f"{'.'.join([*parents, str(name)[:64]])} is not a field{hint}; the fields here are {', '.join(known)}"
    )


def _fields_at(spec: type[Section], path: Sequence[str | int]) -> dict[str, Any]:
    """The JSON schemas of a section's fields, by name."""
    root = section = spec.model_json_schema()
    for part in path:
        section = section["items"] if isinstance(part, int) else section["properties"][part]
        section = section.get("anyOf", [section])[0]
        if "$ref" in section:
            section = root["$defs"][section["$ref"].rpartition("/")[2]]
    return dict(section["properties"])


def _range_of(schema: dict[str, Any]) -> str:
    schema = schema.get("anyOf", [schema])[0]
    if "exclusiveMinimum" in schema:
        return f"above {schema['exclusiveMinimum']} and at most {schema['maximum']}"
    return f"from {schema['minimum']} to {schema['maximum']}"
