"""Runs what a request costs outside the steps, in slices, so that it can wait its turn and be stopped."""

import asyncio
import time
from collections import OrderedDict
from collections.abc import AsyncIterator, Callable, Generator
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, field
from typing import TypeVar

from setpoint_engine.core.rationing import Presence
from setpoint_engine.server.sharing.caller import Caller
from setpoint_engine.server.sharing.gate import Gate

T = TypeVar("T")
Work = Generator[None, None, T]  # it yields wherever it can be set aside

# The most of the time that a tenant's work may take: with a better class present, and otherwise.
# It shares Python's lock with the steps, so it slows them however many cores there are.
OUTRANKED_SHARE, SHARE = 0.1, 0.5
_BURST_SECONDS = 0.2  # of rest that a tenant may owe before it has to take any
_SLICE_SECONDS = 0.002
_TENANTS_KEPT = 4096


@dataclass
class _Account:
    lock: asyncio.Lock = field(default_factory=asyncio.Lock)
    rested_at: float = 0.0


class Workers:
    def __init__(self, threads: int, presence: Presence) -> None:
        self._gate = Gate(threads)
        self._presence = presence
        self._threads = ThreadPoolExecutor(threads + 3, "work")  # and one for each class, as the gate allows
        self._accounts: OrderedDict[str, _Account] = OrderedDict()

    async def run(self, caller: Caller, work: Work[T]) -> T:
        while True:
            async with self.turn(caller):
                if result := await in_thread(self._threads, lambda: _advance(work)):
                    return result[0]

    async def call(self, caller: Caller, function: Callable[[], T]) -> T:
        async with self.turn(caller):
            return await in_thread(self._threads, function)

    @asynccontextmanager
    async def turn(
        self, caller: Caller, processor_clock: Callable[[], float] = time.process_time
    ) -> AsyncIterator[None]:
        """A tenant takes one at a time, and then rests in proportion, whether or not its client stays.

        Time without a core doesn't count, or a busy or paused machine would hold it up ten times as long.
        """
        account = self._account_of(caller.tenant)
        async with account.lock:
            if (owed := account.rested_at - _BURST_SECONDS - time.monotonic()) > 0:
                await asyncio.sleep(owed)
            give_back = await self._gate.take(caller, 1)
            start, used = time.monotonic(), processor_clock()
            try:
                yield
            finally:
                give_back()
                self.charge(caller, min(time.monotonic() - start, processor_clock() - used))

    async def rest(self, caller: Caller) -> None:
        async with self.turn(caller):
            pass

    def charge(self, caller: Caller, seconds: float) -> None:
        """For work that has just ended."""
        account = self._account_of(caller.tenant)
        share = OUTRANKED_SHARE if self.is_outranked(caller) else SHARE
        account.rested_at = max(account.rested_at, time.monotonic() - seconds) + seconds / share

    def is_outranked(self, caller: Caller) -> bool:
        return caller.rank > self._presence.best()

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)

    def _account_of(self, tenant: str) -> _Account:
        if not tenant:  # where there are no tenants, there is no one to rest for
            return _Account()
        account = self._accounts[tenant] = self._accounts.pop(tenant, _Account())
        if len(self._accounts) > _TENANTS_KEPT:
            self._accounts.popitem(last=False)
        return account


async def in_thread(
    threads: ThreadPoolExecutor, function: Callable[[], T], interrupt: Callable[[], None] | None = None
) -> T:
    """A thread can't be cancelled, so a cancelled caller stays until it has really stopped."""
    future = asyncio.get_running_loop().run_in_executor(threads, function)
    try:
        return await asyncio.shield(future)
    except asyncio.CancelledError:
        if interrupt:
            interrupt()
        with suppress(Exception):
            await future
        raise


def _advance(work: Work[T]) -> tuple[T] | None:
    deadline = time.monotonic() + _SLICE_SECONDS
    try:
        next(work)
        while time.monotonic() < deadline:
            next(work)
    except StopIteration as stop:
        return (stop.value,)
    return None
