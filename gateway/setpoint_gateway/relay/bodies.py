"""Reads request bodies within a bound on the memory that they hold, for each tenant and in all."""

import asyncio
import time
from collections import Counter, deque
from collections.abc import AsyncIterator, Sequence
from contextlib import ExitStack, asynccontextmanager
from weakref import WeakKeyDictionary

from aiohttp import Payload, web
from aiohttp.abc import AbstractStreamWriter

from setpoint_gateway.config import PriorityClass
from setpoint_gateway.errors import RefusalError
from setpoint_gateway.tenancy.tenants import Tenant
from setpoint_gateway.ticket import RANKS

BODY_SECONDS = 30  # to find room, and then again to arrive
SMALL_BYTES = 64 << 10  # such a body is never held back: its socket's buffer has it already
IN_ALL_BYTES, FOR_A_TENANT_BYTES = 80 << 20, 32 << 20  # until an engine has them
FOR_RETRIES_BYTES = 24 << 20  # after that
_FOR_A_CLASS_AND_BELOW = {PriorityClass.BATCH: 32 << 20, PriorityClass.STANDARD: 64 << 20}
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
        self._held: Counter[ByteLimit] = Counter()

    async def hold(self, size: int, limits: Sequence[ByteLimit]) -> None:
        for limit in limits:
            await limit.take(size)
            self._held[limit] += size

    def try_hold(self, size: int, limits: Sequence[ByteLimit]) -> bool:
        for limit in limits:
            if not limit.try_take(size):
                return False
            self._held[limit] += size
        return True

    def note_sent(self) -> None:
        if not self._held or not self._for_retries or self._for_retries in self._held:
            return
        self._give_back()
        if not self.try_hold(len(self.content), [self._for_retries]):
            self.close()

    def close(self) -> None:
        self._give_back()
        self.content, self.is_gone = b"", True

    def _give_back(self) -> None:
        while self._held:
            limit, size = self._held.popitem()
            limit.give_back(size)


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
        self._by_class = {kind: ByteLimit(most) for kind, most in _FOR_A_CLASS_AND_BELOW.items()}
        self._overdraft = ByteLimit(1)
        self._parsing = asyncio.Lock()

    async def read(self, request: web.Request, tenant: Tenant, limit: int, until: ExitStack) -> Body:
        """One that has to wait stays in its client's socket."""
        too_large = RefusalError(413, f"the body must be at most {limit >> 20} MiB")
        if (request.content_length or 0) > limit:
            raise too_large
        stated = None if "Content-Encoding" in request.headers else request.content_length
        body, parts, size, room = Body(self._for_retries), list[bytes](), 0, SMALL_BYTES
        until.callback(body.close)
        loop = asyncio.get_running_loop()
        try:
            async with asyncio.timeout(BODY_SECONDS) as deadline:
                async for part in request.content.iter_any():
                    parts.append(part)
                    if (size := size + len(part)) > limit:
                        raise too_large
                    if size > room:
                        seconds_left = (deadline.when() or 0) - loop.time()
                        deadline.reschedule(None)
                        room = await self._find_room(body, tenant, room, stated or 2 * size, limit)
                        deadline.reschedule(loop.time() + seconds_left)
        except TimeoutError:
            raise RefusalError(408, f"the body must arrive whole within {BODY_SECONDS} s") from None
        except web.RequestPayloadError:
            raise RefusalError(400, "the body doesn't match its Content-Encoding or its length") from None
        body.content = b"".join(parts)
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

    async def _find_room(self, body: Body, tenant: Tenant, had: int, wanted: int, most: int) -> int:
        """One of unknown length asks as it grows. So that they never wait on each other, one may overdraw."""
        limits = self._limits_of(tenant)
        try:
            async with asyncio.timeout(BODY_SECONDS):
                if had == SMALL_BYTES:
                    await body.hold(wanted, limits)
                elif not body.try_hold(wanted - had, limits):
                    await body.hold(1, [self._overdraft])
                    return most
        except TimeoutError:
            raise RefusalError(
                503, "too many large bodies are waiting for an engine", code="overloaded"
            ) from None
        return wanted

    def _limits_of(self, tenant: Tenant) -> list[ByteLimit]:
        """Lower classes can't take it all."""
        if not tenant.name:
            return [self._in_all]
        rank = RANKS[tenant.priority_class]
        of_classes = [limit for kind, limit in self._by_class.items() if RANKS[kind] <= rank]
        return [self._by_tenant.setdefault(tenant, ByteLimit(FOR_A_TENANT_BYTES)), *of_classes, self._in_all]
