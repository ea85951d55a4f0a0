"""Reads from a client and writes to it, within limits of size and time."""

import asyncio

from aiohttp import web

from setpoint_gateway.errors import RefusalError

BODY_SECONDS = 30
STALL_SECONDS = 30  # how long a client may take nothing of an answer that is waiting for it
_SHORT_WRITE_BYTES = 16 << 10  # well under the 64 KiB at which asyncio pauses a writer


async def read_body(request: web.Request, limit: int) -> bytes:
    """Not `request.read`, which would keep the body for as long as the answer streams."""
    too_large = RefusalError(413, f"the body must be at most {limit >> 20} MiB")
    if (request.content_length or 0) > limit:
        raise too_large
    body = bytearray()
    try:
        async with asyncio.timeout(BODY_SECONDS):
            async for part in request.content.iter_any():
                body += part
                if len(body) > limit:
                    raise too_large
    except TimeoutError:
        raise RefusalError(408, f"the body must arrive whole within {BODY_SECONDS} s") from None
    except web.RequestPayloadError:
        raise RefusalError(400, "the body doesn't match its Content-Encoding or its length") from None
    return bytes(body)


class Stream(web.StreamResponse):
    _send_headers_immediately = False  # they go in one write with the first token


async def send(request: web.Request, response: web.StreamResponse, data: bytes, *, is_last: bool) -> bool:
    """Waits while the client is behind, which in turn holds back the engine. False if the client is gone."""
    transport, write = request.transport, response.write_eof if is_last else response.write
    try:
        if not response.prepared:
            await response.prepare(request)
        # A timer for each token is costly, and a short write to a client that keeps up never waits.
        if len(data) > _SHORT_WRITE_BYTES or (transport and transport.get_write_buffer_size()):
            async with asyncio.timeout(STALL_SECONDS):
                await write(data)
        else:
            await write(data)
    except (ConnectionError, TimeoutError):
        if transport:
            transport.abort()
        return False
    return True
