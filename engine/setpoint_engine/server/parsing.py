"""Reads a request's JSON within limits, and says in one sentence what is wrong with it."""

import asyncio
from codecs import BOM_UTF8
from collections.abc import Awaitable, Callable
from typing import Any, TypeVar

from fastapi import Request
from pydantic import ValidationError
from pydantic_core import from_json
from starlette.requests import ClientDisconnect

from setpoint_engine.core.errors import RequestError
from setpoint_engine.server.errors import ApiError
from setpoint_engine.server.protocol import (
    MAX_BODY_BYTES,
    MAX_BODY_CONTAINERS,
    MAX_BODY_STRINGS,
    Body,
    UnsupportedFieldError,
)

BODY_SECONDS = 30
_BOUNDS = {"ge": "at least", "gt": "above", "le": "at most", "lt": "below"}
B = TypeVar("B", bound=Body)


async def read_json(request: Request) -> Any:
    return _decode(await read_body(request))


def declared_length(request: Request) -> int:
    return int(request.headers.get("content-length", MAX_BODY_BYTES))


async def read_body(
    request: Request,
    small_bytes: int = MAX_BODY_BYTES,
    make_room: Callable[[], Awaitable[None]] | None = None,
) -> bytearray:
    """Past `small_bytes` it waits for `make_room`, and the rest waits in the sender."""
    if (encoding := request.headers.get("content-encoding", "").strip().lower()) not in ("", "identity"):
        raise ApiError(415, f"the body must not be compressed, but its Content-Encoding is {encoding[:64]}")
    if declared_length(request) > MAX_BODY_BYTES:
        raise _too_large()
    body, loop = bytearray(), asyncio.get_running_loop()
    try:
        async with asyncio.timeout(BODY_SECONDS) as deadline:
            async for part in request.stream():
                body += part
                if len(body) > MAX_BODY_BYTES:
                    raise _too_large()
                if make_room and len(body) - len(part) <= small_bytes < len(body):
                    deadline.reschedule(None)
                    await make_room()
                    deadline.reschedule(loop.time() + BODY_SECONDS)
    except (TimeoutError, ClientDisconnect):
        raise ApiError(408, f"the body must arrive whole within {BODY_SECONDS} s") from None
    return body


def _too_large() -> ApiError:
    return ApiError(413, f"the body must be at most {MAX_BODY_BYTES >> 20} MiB")


def _decode(data: bytearray) -> Any:
    _check_parts(data)
    try:
        return from_json(data[len(BOM_UTF8) :] if data.startswith(BOM_UTF8) else data)
    except ValueError as error:
        raise RequestError(f"the body is not valid JSON: {error}") from None


def _check_parts(data: bytearray) -> None:
    """Before any are built, since two bytes of JSON can make 64 of Python."""
    if len(data) <= 2 * MAX_BODY_CONTAINERS:
        return
    unescaped = data.replace(b"\\\\", b"").replace(b'\\"', b"") if b"\\" in data else data
    if unescaped.count(b'"') > 2 * MAX_BODY_STRINGS:
        raise RequestError(f"the body must have at most {MAX_BODY_STRINGS} strings, counting keys")
    structure = b"".join(bytes(unescaped).split(b'"')[::2])
    if structure.count(b"{") + structure.count(b"[") > MAX_BODY_CONTAINERS:
        raise RequestError(f"the body must have at most {MAX_BODY_CONTAINERS} objects and arrays")


def parse(kind: type[B], data: bytearray) -> B:
    fields = _decode(data)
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
