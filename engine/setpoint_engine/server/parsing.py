"""Reads a request's JSON within limits, and says in one sentence what is wrong with it."""

import asyncio
from typing import Any, TypeVar

from fastapi import Request
from pydantic import ValidationError
from pydantic_core import from_json
from starlette.requests import ClientDisconnect

from setpoint_engine.core.errors import RequestError
from setpoint_engine.server.errors import ApiError
from setpoint_engine.server.protocol import MAX_BODY_BYTES, Body, UnsupportedFieldError

BODY_SECONDS = 30
_BOUNDS = {"ge": "at least", "gt": "above", "le": "at most", "lt": "below"}
B = TypeVar("B", bound=Body)


async def read_json(request: Request) -> Any:
    too_large = ApiError(413, f"the body must be at most {MAX_BODY_BYTES >> 20} MiB")
    if int(request.headers.get("content-length", 0)) > MAX_BODY_BYTES:
        raise too_large
    body = bytearray()
    try:
        async with asyncio.timeout(BODY_SECONDS):
            async for part in request.stream():
                body += part
                if len(body) > MAX_BODY_BYTES:
                    raise too_large
    except (TimeoutError, ClientDisconnect):
        raise ApiError(408, f"the body must arrive whole within {BODY_SECONDS} s") from None
    try:
        return from_json(body.removeprefix(b"\xef\xbb\xbf"))
    except ValueError as error:
        raise RequestError(f"the body is not valid JSON: {error}") from None


def parse(kind: type[B], fields: Any) -> B:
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
