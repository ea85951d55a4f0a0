"""Parses a request's JSON within limits, and says in one sentence what is wrong with it."""

from codecs import BOM_UTF8
from typing import Any, TypeVar

from pydantic import ValidationError
from pydantic_core import from_json

from setpoint_engine.core.errors import RequestError
from setpoint_engine.server.bodies.base import Body, UnsupportedFieldError
from setpoint_engine.server.bodies.limits import MAX_BODY_CONTAINERS, MAX_BODY_STRINGS

_BOUNDS = {"ge": "at least", "gt": "above", "le": "at most", "lt": "below"}
B = TypeVar("B", bound=Body)


def decode(data: bytearray) -> Any:
    check_parts(data, "the body")
    try:
        return from_json(data[len(BOM_UTF8) :] if data.startswith(BOM_UTF8) else data)
    except ValueError as error:
        raise RequestError(f"the body is not valid JSON: {error}") from None


def check_parts(data: bytes | bytearray, what: str) -> None:
    """Before any are built, since two bytes of JSON can make 64 of Python."""
    if len(data) <= 2 * MAX_BODY_CONTAINERS:
        return
    unescaped = data.replace(b"\\\\", b"").replace(b'\\"', b"") if b"\\" in data else data
    if unescaped.count(b'"') > 2 * MAX_BODY_STRINGS:
        raise RequestError(f"{what} must have at most {MAX_BODY_STRINGS} strings, counting keys")
    structure = b"".join(bytes(unescaped).split(b'"')[::2])
    if structure.count(b"{") + structure.count(b"[") > MAX_BODY_CONTAINERS:
        raise RequestError(f"{what} must have at most {MAX_BODY_CONTAINERS} objects and arrays")


def parse(kind: type[B], data: bytearray) -> B:
    fields = decode(data)
    try:
        return kind.model_validate(fields)
    except ValidationError as error:
        problem = error.errors(include_input=False, include_url=False)[0]
    path = [str(part)[:64] for part in problem["loc"]]
    message = problem["msg"].removeprefix("Value error, ").replace("Input should", "must")
    context = problem.get("ctx", {})
    if isinstance(cause := context.get("error"), UnsupportedFieldError):
        path.append(cause.name)
    elif problem["type"] == "missing":
        message = "is required"
    elif context.keys() & _BOUNDS and (allowed := _range_of(kind, path)):
        message = f"must be {allowed}"
    separator = " " if message.startswith(("must", "is ")) else ": "
    raise RequestError(f"{'.'.join(path) or 'the body'}{separator}{message}", path[0] if path else None)


def _range_of(kind: type[Body], path: list[str]) -> str:
    """Both ends of a field's range, where pydantic names only the end that was passed."""
    limits = kind.model_fields[path[0]].metadata if len(path) == 1 else []
    return " and ".join(
        f"{words} {getattr(limit, key)}"
        for limit in limits
        for key, words in _BOUNDS.items()
        if hasattr(limit, key)
    )
