"""Each request, from its first byte until all work for it has stopped: what it holds, and what it owes."""

import asyncio
import time
from collections import OrderedDict
from collections.abc import Awaitable, Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field

from setpoint_engine.core.rationing import Presence
from setpoint_engine.core.wire import Usage
from setpoint_engine.model.memory.host import return_freed_memory
from setpoint_engine.server.jobs.job import Job
from setpoint_engine.server.sharing.caller import Caller
from setpoint_engine.server.sharing.gate import Gate

BODY_BYTES_PER_TOKEN, SCHEMA_BYTES_PER_TOKEN = 1024, 4
# The length of the queue bounds the sum of such claims.
SMALL_CLAIM_BYTES = 256 << 10
_BILLS_KEPT = 4096
_TRIM_AFTER_BYTES = 16 << 20


@dataclass(eq=False)
class Visit:
    caller: Caller
    trace_id: str
    arrival: float = field(default_factory=time.monotonic)
    body_bytes: int = 0  # once work on them has begun, as with the next
    schema_bytes: int = 0
    job: Job | None = None
    claimed_bytes: int = 0
    on_close: ExitStack = field(default_factory=ExitStack)
    _holds: dict[Gate, Callable[[], None]] = field(default_factory=dict)

    async def claim(self, memory: Gate, size: int) -> None:
        if size > SMALL_CLAIM_BYTES:
            self._holds[memory] = await memory.take(self.caller, size)
            self.claimed_bytes += size

    def release(self, memory: Gate) -> None:
        if give_back := self._holds.pop(memory, None):
            give_back()

    def bill(self, *, whole_prompt: bool = False) -> Usage:
        """Work that came to no prompt tokens, or to few, is charged by its size."""
        prompt, cached, output = self.job.bill(whole_prompt=whole_prompt) if self.job else (0, 0, 0)
        prompt = max(prompt, self.body_bytes // BODY_BYTES_PER_TOKEN)
        return Usage(prompt + self.schema_bytes // SCHEMA_BYTES_PER_TOKEN, cached, output)


class Visits:
    def __init__(self, memory_bytes: int) -> None:
        """There is that much for bodies, and as much again for jobs. Jobs never wait for bodies."""
        self.bodies, self.jobs = Gate(memory_bytes), Gate(memory_bytes)
        self.presence = Presence(time.monotonic)
        self._open: dict[str, asyncio.Future[Usage]] = {}
        self._closed: OrderedDict[str, asyncio.Future[Usage]] = OrderedDict()
        self._untrimmed_bytes = 0

    @contextmanager
    def open(self, caller: Caller, trace_id: str) -> Iterator[Visit]:
        visit, bill = Visit(caller, trace_id), asyncio.get_running_loop().create_future()
        self.presence.enter(caller.rank)
        if trace_id:
            self._open[trace_id] = bill
        try:
            yield visit
        finally:
            if visit.job:  # it may be in the step that is running
                visit.job.when_stopped(lambda: self._close(visit, bill))
            else:
                self._close(visit, bill)

    def final_bill(self, trace_id: str) -> Awaitable[Usage] | None:
        bill = self._open.get(trace_id) or self._closed.get(trace_id)
        return bill and asyncio.shield(bill)

    def _close(self, visit: Visit, bill: asyncio.Future[Usage]) -> None:
        bill.set_result(visit.bill())
        visit.job = None
        self.presence.leave(visit.caller.rank)
        if self._open.get(visit.trace_id) is bill:
            self._closed.pop(visit.trace_id, None)
            self._closed[visit.trace_id] = self._open.pop(visit.trace_id)
            if len(self._closed) > _BILLS_KEPT:
                self._closed.popitem(last=False)
        self._untrimmed_bytes += visit.claimed_bytes
        if self._untrimmed_bytes > _TRIM_AFTER_BYTES:
            self._untrimmed_bytes = 0
            asyncio.get_running_loop().run_in_executor(None, return_freed_memory)
        visit.on_close.close()
        visit.release(self.bodies)
        visit.release(self.jobs)
