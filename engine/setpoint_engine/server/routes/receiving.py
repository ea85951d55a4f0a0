"""Receives a request's body, within limits of size and time."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import Any

from fastapi import Request
from starlette.requests import ClientDisconnect

from setpoint_engine.server.bodies.limits import MAX_BODY_BYTES
from setpoint_engine.server.bodies.parsing import decode
from setpoint_engine.server.errors import ApiError

BODY_SECONDS = 30


async def read_json(request: Request) -> Any:
    return decode(await read_body(request))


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
