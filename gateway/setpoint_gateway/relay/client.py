"""Writes to a client, which may be slow or gone."""

import asyncio

from aiohttp import web

STALL_SECONDS = 30  # how long a client may take nothing of an answer that is waiting for it
_SHORT_WRITE_BYTES = 16 << 10  # well under the 64 KiB at which asyncio pauses a writer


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
