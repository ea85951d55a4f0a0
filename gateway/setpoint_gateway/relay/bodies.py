"""Reads request bodies within a bound on the memory that they hold, for each tenant and in all."""

import asyncio
import time
from collections import deque
from collections.abc import AsyncIterator
from contextlib import ExitStack, asynccontextmanager
from weakref import WeakKeyDictionary

from aiohttp import Payload, web
from aiohttp.abc import AbstractStreamWriter

from setpoint_gateway.errors import RefusalError
from setpoint_gateway.tenancy.tenants import Tenant

BODY_SECONDS = 30  # to find room, and then again to arrive
SMALL_BYTES = 64 << 10  # such a body is never held back: its socket's buffer has it already
IN_ALL_BYTES, FOR_A_TENANT_BYTES = 80 << 20, 32 << 20  # until an engine has them
FOR_RETRIES_BYTES = 24 << 20  # after that
_WRITE_BYTES = 256 << 10


class ByteLimit:
    """A semaphore of bytes, first come first served. What is larger than the whole goes alone."""

    def __init__(self, most: int) -> None:
        self._most, self._used = most, 0
        self._waiting: deque[tuple[int, asyncio.Future[None]]] = deque()

    def try_take(self, size: int) -> bool:
        if fits := not self._waiting and self._fits(size):
            self._used += size
        return fits

    async def take(self, size: int) -> None:
        if self.try_take(size):
            return
        turn: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._waiting.append((size, turn))
        try:
            await turn
        except asyncio.CancelledError:
            self.give_back(0 if turn.cancelled() else size)
            raise

    def give_back(self, size: int) -> None:
        self._used -= size
        while self._waiting and (self._waiting[0][1].cancelled() or self._fits(self._waiting[0][0])):
            wanted, turn = self._waiting.popleft()
            if not turn.cancelled():
                self._used += wanted
                turn.set_result(None)

    def _fits(self, size: int) -> bool:
        return not self._used or self._used + size <= self._most


class Body:
    """Once an engine has it, it is kept for a retry only if there is room."""

    def __init__(self, for_retries: ByteLimit | None = None) -> None:
        self.content = b""
        self.is_gone = False
        self._for_retries = for_retries
        self._held: list[ByteLimit] = []
        self._size = 0

    async def hold(self, size: int, limits: list[ByteLimit]) -> None:
        self._size = size
        for limit in limits:
            await limit.take(size)
            self._held.append(limit)

    def shrink_to(self, size: int) -> None:
        spare, self._size = self._size - size, size
        for limit in self._held:
            limit.give_back(spare)

    def note_sent(self) -> None:
        if not self._held or not self._for_retries or self._for_retries in self._held:
            return
        if not self._for_retries.try_take(self._size):
            self.close()
            return
        self._give_back()
        self._held = [self._for_retries]

    def close(self) -> None:
        self._give_back()
        self.content, self.is_gone = b"", True

    def _give_back(self) -> None:
        while self._held:
            self._held.pop().give_back(self._size)


class Outgoing(Payload):
    """aiohttp would keep plain bytes for as long as the answer streams."""

    def __init__(self, content: bytes, body: Body) -> None:
        super().__init__(content)
        self._size, self._body = len(content), body

    def decode(self, encoding: str = "utf-8", errors: str = "strict") -> str:
        return str(self._value, encoding, errors)

    async def write(self, writer: AbstractStreamWriter) -> None:
        content, self._value = memoryview(self._value), b""
        for start in range(0, len(content), _WRITE_BYTES):
            await writer.write(content[start : start + _WRITE_BYTES])
        self._body.note_sent()


class Bodies:
    def __init__(self) -> None:
        self._in_all, self._for_retries = ByteLimit(IN_ALL_BYTES), ByteLimit(FOR_RETRIES_BYTES)
        self._by_tenant: WeakKeyDictionary[Tenant, ByteLimit] = WeakKeyDictionary()
        self._parsing = asyncio.Lock()

    async def read(self, request: web.Request, tenant: Tenant, limit: int, until: ExitStack) -> Body:
        """One that has to wait stays in its client's socket."""
        too_large = RefusalError(413, f"the body must be at most {limit >> 20} MiB")
        if (request.content_length or 0) > limit:
            raise too_large
        stated = None if "Content-Encoding" in request.headers else request.content_length
        body, parts, size = Body(self._for_retries), list[bytes](), 0
        until.callback(body.close)
        try:
            async with asyncio.timeout(BODY_SECONDS) as deadline:
                async for part in request.content.iter_any():
                    if size <= SMALL_BYTES < size + len(part):
                        deadline.reschedule(None)
                        await self._wait_for_room(body, tenant, stated or limit)
                        deadline.reschedule(asyncio.get_running_loop().time() + BODY_SECONDS)
                    parts.append(part)
                    if (size := size + len(part)) > limit:
                        raise too_large
        except TimeoutError:
            raise RefusalError(408, f"the body must arrive whole within {BODY_SECONDS} s") from None
        except web.RequestPayloadError:
            raise RefusalError(400, "the body doesn't match its Content-Encoding or its length") from None
        body.content = b"".join(parts)
        body.shrink_to(size)
        return body

    @asynccontextmanager
    async def turn_to_parse(self, body: Body) -> AsyncIterator[None]:
        """Parsing holds up every stream, so large bodies go one at a time, and leave half of the time."""
        if len(body.content) <= _WRITE_BYTES:
            yield
            return
        await self._parsing.acquire()
        began = time.monotonic()
        try:
            yield
        finally:
            asyncio.get_running_loop().call_later(time.monotonic() - began, self._parsing.release)

    async def _wait_for_room(self, body: Body, tenant: Tenant, size: int) -> None:
        own = [self._by_tenant.setdefault(tenant, ByteLimit(FOR_A_TENANT_BYTES))] if tenant.name else []
        try:
            async with asyncio.timeout(BODY_SECONDS):
                await body.hold(size, [*own, self._in_all])
        except TimeoutError:
            raise RefusalError(
                503, "too many large bodies are waiting for an engine", code="overloaded"
            ) from None
