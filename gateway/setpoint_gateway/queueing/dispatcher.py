"""Decides when each request goes to an engine."""

import asyncio
import time
from collections.abc import Collection, Sequence
from weakref import WeakKeyDictionary

from setpoint_gateway.engines.backend import Backend, eligible
from setpoint_gateway.engines.canary import Dues
from setpoint_gateway.engines.fleet import Fleet
from setpoint_gateway.engines.routing import choose, in_order_of_use
from setpoint_gateway.errors import RefusalError
from setpoint_gateway.queueing.fair_queue import FairQueue
from setpoint_gateway.queueing.fair_share import FairShare
from setpoint_gateway.queueing.shedding import Shedder
from setpoint_gateway.ticket import Lane, Ticket

_SWEEP_SECONDS, _LANES_IN_A_SWEEP = 0.05, 64  # with more lanes, sweeps are as much rarer
_BURST_REQUESTS = 8  # how far ahead of its turn a tenant that holds few batch slots may get


class Dispatcher:
    def __init__(self, fleet: Fleet) -> None:
        self.queue = FairQueue()
        self._fleet = fleet
        self._dues = Dues()
        self._shares = FairShare()
        self.shedder = Shedder(self.queue, fleet, self._shares)
        self._placed: dict[Ticket, Backend] = {}
        self._has_named_tenants = False
        self._unused_room: WeakKeyDictionary[Backend, object] = WeakKeyDictionary()
        self._sweeper: asyncio.TimerHandle | None = None
        fleet.on_news = self._hear_from

    async def place(self, ticket: Ticket) -> Backend:
        """Waits for an engine that it hasn't tried, or raises RefusalError. `release` must follow."""
        now = time.monotonic()
        if not ticket.demand.sequences:
            while not (backends := [each for each in self._fleet.ready if each.url not in ticket.tried]):
                if not self._fleet.awaits_newcomer(now):
                    raise RefusalError(503, "no engine is ready", code="no_engine")
                await asyncio.sleep(_SWEEP_SECONDS)
            return self._start(ticket, choose(in_order_of_use(backends)[0], ticket.demand), now)

        lane = ticket.lane = ticket.lane or self.queue.lane_of(ticket.tenant)
        turn: asyncio.Future[RefusalError | None] = asyncio.get_running_loop().create_future()
        ticket.turn, ticket.stranded_at = turn, None
        self._has_named_tenants |= bool(ticket.tenant.name)
        lane.last_arrival = ticket.queued_at = now
        self.queue.push(lane, ticket)
        self._dispatch(now)
        if not turn.done():
            self.shedder.judge_arrival(lane, ticket, now)
            self._keep_sweeping()
        if refusal := await turn:
            raise refusal
        return self._placed[ticket]

    def release(self, ticket: Ticket) -> None:
        """Takes it out of the queue or its engine, whichever it is in."""
        if ticket.lane:
            self.queue.remove(ticket.lane, ticket)
        if backend := self._placed.pop(ticket, None):
            backend.remove(ticket)
            self._shares.change(ticket.tenant, -ticket.demand.sequences)
            self._dispatch(time.monotonic())

    def observe_first_output(self, ticket: Ticket, tokens: int, now: float) -> None:
        if backend := self._placed.get(ticket):
            backend.saw_first_output(ticket, tokens, now)
            if backend.window:
                self._dispatch(now)

    def observe_answer(self, ticket: Ticket, now: float) -> None:
        if ticket.lane and not (ticket.lane.is_batch or ticket.is_on_canary):
            start = ticket.started_at
            self.shedder.budget.observe((ticket.first_token_at or now) - start, now - start)

    def _dispatch(self, now: float) -> None:
        while self.queue.length and (ready := self._fleet.ready):
            # Most often every engine is full, and then no lane need be looked at.
            engines = [*ready, *self._fleet.canaries]
            open_to = {p for p in self._priorities if any(each.has_room(p) for each in engines)}
            if not (open_to and any(self._offer(lane, ready, open_to, now) for lane in self.queue)):
                return

    @property
    def _priorities(self) -> list[int | None]:
        return [None, *self.queue.priorities] if self._has_named_tenants else [None]

    def _offer(
        self, lane: Lane, ready: Sequence[Backend], open_to: Collection[int | None], now: float
    ) -> bool:
        """Whether a request left the lane: its first, or else the first whose adapter has loaded."""
        loaded = (each for each in lane.tickets if any(backend.serves(each.adapter) for backend in ready))
        if not (ticket := next(loaded, None)):
            return False
        if ticket.turn is None or ticket.turn.done():  # its client has just hung up
            self.queue.remove(lane, ticket)
            return True
        if (priority := self._priority(lane, ticket)) not in open_to:
            return False
        # Nothing waits for a canary, or a slow one would hold up those behind it.
        is_offered = ticket.is_for_canary or self._dues.calls_for(ticket.demand.conversation)
        arms = [self._fleet.canaries if is_offered and not ticket.tried else [], *in_order_of_use(ready)]
        roomy = ([each for each in eligible(arm, ticket) if each.has_room(priority)] for arm in arms)
        if not (backends := next(filter(None, roomy), None)):
            return False
        self.queue.serve(lane, ticket, now)
        ticket.priority = priority
        # Better a free batch slot than one that another request must give up.
        backend = choose([each for each in backends if each.has_room(None)] or backends, ticket.demand)
        if (ticket.is_for_canary or self._dues.owed) and not ticket.tried:
            self._settle_dues(ticket, backend, has_waited=now > ticket.queued_at)
        self._start(ticket, backend, now)
        ticket.turn.set_result(None)
        return True

    def _settle_dues(self, ticket: Ticket, backend: Backend, *, has_waited: bool) -> None:
        fleet, dues, canaries = self._fleet, self._dues, eligible(self._fleet.canaries, ticket)
        if not fleet.canary_percent:
            dues.forgive(dues.owed)
        if canaries and has_waited:  # while every engine is full, a canary need only serve as many as another
            even_share = len(canaries) / len({*canaries, *fleet.ready})
            dues.forgive(max(0, fleet.canary_percent / 100 - even_share))
        if backend.is_canary:
            dues.forgive(not ticket.is_for_canary)
        elif canaries and ticket.is_for_canary:
            ticket.outcome.diverted = not dues.can_carry_one_more()

    def _priority(self, lane: Lane, ticket: Ticket) -> int | None:
        """In an engine, a request displaces those of a worse priority rather than wait for them to end."""
        if not ticket.tenant.name:
            return None
        is_modest = (
            ticket.found_lane_empty
            and self.queue.lead_of(lane) <= _BURST_REQUESTS * ticket.charged
            and self._shares.is_within_share(ticket.tenant, ticket.demand.sequences)
        )
        return 2 * lane.rank + (not is_modest)  # an engine reads the class back from this

    def _start(self, ticket: Ticket, backend: Backend, now: float) -> Backend:
        backend.add(ticket)
        self._shares.change(ticket.tenant, ticket.demand.sequences)
        self._placed[ticket] = backend
        ticket.tried.append(backend.url)
        ticket.outcome.engine, ticket.outcome.dispatch = backend.url, now
        ticket.started_at = now
        return backend

    def _hear_from(self, backend: Backend) -> None:
        now = time.monotonic()
        self.shedder.recall_overdue(backend, now)
        # Room that no waiting request could use the last time is no news. The sweep looks at the rest.
        if self.queue.length and self._room_in(backend) != self._unused_room.get(backend):
            self._dispatch(now)
        self._unused_room[backend] = self._room_in(backend) if self.queue.length else None

    def _room_in(self, backend: Backend) -> object:
        return backend.ready, backend.adapters, [each for each in self._priorities if backend.has_room(each)]

    def _keep_sweeping(self) -> None:
        if not self.queue.length:
            self._fleet.is_urgent.clear()
        elif not self._sweeper:
            self._fleet.is_urgent.set()
            pause = _SWEEP_SECONDS * max(1, self.queue.busy_count / _LANES_IN_A_SWEEP)
            self._sweeper = asyncio.get_running_loop().call_later(pause, self._sweep)

    def _sweep(self) -> None:
        self._sweeper, now = None, time.monotonic()
        self._dispatch(now)
        self.shedder.sweep(now)
        self._keep_sweeping()
