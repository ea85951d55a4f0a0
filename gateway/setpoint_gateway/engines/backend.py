"""One engine as the gateway knows it: whether it is ready, and what it is working on."""

import asyncio
import math
from collections.abc import AsyncIterator, Collection, Iterable, Mapping
from contextlib import asynccontextmanager
from dataclasses import dataclass, field

from setpoint_engine.core.wire import Load, Progress
from setpoint_gateway.engines.load import Work, has_room, is_full
from setpoint_gateway.engines.prefixes import PrefixIndex
from setpoint_gateway.engines.window import Window
from setpoint_gateway.ticket import Ticket


@dataclass(eq=False)
class Backend:
    url: str
    listed: bool = True
    ready: bool = False
    is_canary: bool = False
    is_new: bool = True  # it has yet to be ready
    asked_at: float = -math.inf  # when its last finished probe was sent
    readiness_path: str | None = None  # once it has answered on one
    load: Load | None = None  # None from a server that doesn't tell
    window: Window | None = None  # in place of the load, where tenants compete
    adapters: Mapping[str, str] | None = field(default_factory=dict)  # states; None if it can load none
    dropped_adapters: frozenset[str] = frozenset()  # that it had, and was told to let go
    adapters_read_at: float = -math.inf
    prefixes: PrefixIndex = field(default_factory=PrefixIndex)
    tickets: dict[str, Ticket] = field(default_factory=dict)
    deadlines: set[asyncio.Timeout] = field(default_factory=set)  # one for each open request
    _foreign: list[Progress] = field(default_factory=list)  # other gateways' requests
    _work: dict[float, Work] = field(default_factory=dict)

    def work(self, priority: float = math.inf) -> Work:
        """Leaves out requests of a worse priority, which would make way."""
        if priority not in self._work:
            requests = [*self._foreign, *(each.progress for each in self.tickets.values())]
            self._work[priority] = Work.of(each for each in requests if each and each.priority <= priority)
        return self._work[priority]

    @property
    def is_full(self) -> bool:
        return self.load is not None and is_full(self.load, self.work())

    def serves(self, adapter: str | None) -> bool:
        return adapter is None or (self.adapters or {}).get(adapter) == "Ready"

    def may_take(self, ticket: Ticket) -> bool:
        """The request hasn't tried it, and it has the request's adapter."""
        return self.url not in ticket.tried and self.serves(ticket.adapter)

    def has_room(self, priority: int | None) -> bool:
        work = self.work(math.inf if priority is None else priority)
        if self.load:
            return has_room(self.load, work)
        return not self.window or work.waiting < self.window.size

    def add(self, ticket: Ticket) -> None:
        demand = ticket.demand
        uncached = max(0, ticket.prompt_tokens - self.prefixes.match(demand.blocks))
        self.prefixes.add(demand.blocks, self.load.kv_tokens if self.load else None)
        self.tickets[ticket.outcome.id] = ticket
        ticket.is_reported, ticket.is_on_canary = False, self.is_canary
        self._note(
            ticket, Progress(ticket.outcome.id, ticket.priority or 0, demand.sequences, False, uncached, 0)
        )

    def saw_first_output(self, ticket: Ticket, tokens: int, now: float) -> None:
        if self.window:
            seconds, waiting = now - ticket.started_at, self.work().waiting
            self.window.observe(seconds, ticket.prompt_tokens, tokens, unanswered=waiting)
        if ticket.progress:
            self._note(ticket, ticket.progress._replace(is_running=True, prompt_left=0, output_tokens=1))

    def remove(self, ticket: Ticket) -> None:
        del self.tickets[ticket.outcome.id]
        self._note(ticket, None)

    def hear(self, load: Load | None, ours: Collection[str], now: float) -> None:
        """`ours` are the requests that it had from us when we asked, some of which have ended since."""
        self.load = load
        reported = {each.trace_id: each for each in load.requests} if load else {}
        for ticket in self.tickets.values():
            if progress := reported.get(ticket.outcome.id):
                ticket.is_reported = True
                if progress.output_tokens:
                    ticket.saw_output(progress.output_tokens, now)
                elif ticket.first_token_at:  # the stream is ahead of this report
                    continue
                elif not progress.has_started:
                    ticket.started_at = now
                ticket.progress = progress
            elif ticket.is_reported:  # it is done, but for a client that reads slowly
                ticket.progress = None
        requests = load.requests if load else []
        self._foreign = [
            each for each in requests if each.trace_id not in self.tickets and each.trace_id not in ours
        ]
        self._work.clear()

    @asynccontextmanager
    async def serving(self) -> AsyncIterator[asyncio.Timeout]:
        """Raises TimeoutError if the engine is found hung meanwhile."""
        async with asyncio.timeout(None) as deadline:
            self.deadlines.add(deadline)
            try:
                yield deadline
            finally:
                self.deadlines.discard(deadline)

    def give_up_requests(self) -> None:
        for deadline in self.deadlines:
            if not deadline.expired():
                deadline.reschedule(0)

    def _note(self, ticket: Ticket, progress: Progress | None) -> None:
        ticket.progress = progress
        self._work.clear()


def eligible(backends: Iterable[Backend], ticket: Ticket) -> list[Backend]:
    return [each for each in backends if each.may_take(ticket)]
