"""Decides when each request goes to an engine."""

import asyncio
import time

from setpoint_gateway.errors import RefusalError
from setpoint_gateway.fair_queue import FairQueue, Lane
from setpoint_gateway.fleet import Backend, Fleet
from setpoint_gateway.places import Places
from setpoint_gateway.routing import choose
from setpoint_gateway.shedding import Shedder
from setpoint_gateway.ticket import Ticket

_SWEEP_SECONDS = 0.05
_BURST_REQUESTS = 8  # how far ahead of its turn a tenant that holds few places may get


class Dispatcher:
    def __init__(self, fleet: Fleet) -> None:
        self.queue = FairQueue()
        self._fleet = fleet
        self._places = Places()
        self.shedder = Shedder(self.queue, fleet, self._places)
        self._sweeper: asyncio.TimerHandle | None = None
        fleet.on_news = self._hear_from

    async def place(self, ticket: Ticket) -> Backend:
        """Waits for an engine that it hasn't tried, or raises RefusalError. `release` must follow."""
        now = time.monotonic()
        if not ticket.demand.sequences:
            while not (backends := ticket.untried(self._fleet.ready)):
                if not self._fleet.awaits_newcomer(now):
                    raise RefusalError(503, "no engine is ready")
                await asyncio.sleep(_SWEEP_SECONDS)
            return self._start(ticket, choose(backends, ticket.demand), now)

        lane = ticket.lane = ticket.lane or self.queue.lane_of(ticket.tenant)
        turn: asyncio.Future[Backend | RefusalError] = asyncio.get_running_loop().create_future()
        ticket.turn, ticket.stranded_at = turn, None
        lane.last_arrival = ticket.queued_at = now
        self.queue.push(lane, ticket)
        self._dispatch(now)
        if not turn.done():
            self.shedder.judge_arrival(lane, ticket, now)
            self._keep_sweeping()
        if isinstance(result := await turn, RefusalError):
            raise result
        return result

    def release(self, ticket: Ticket) -> None:
        """Takes it out of the queue or its engine, whichever it is in."""
        if ticket.lane:
            self.queue.remove(ticket.lane, ticket)
        if ticket.backend:
            ticket.backend.remove(ticket)
            self._places.change(ticket.tenant, -ticket.demand.sequences)
            self._dispatch(time.monotonic())

    def observe_first_output(self, ticket: Ticket, tokens: int, now: float) -> None:
        if backend := ticket.backend:
            backend.saw_first_output(ticket, tokens, now)
            if backend.window:
                self._dispatch(now)

    def observe_answer(self, ticket: Ticket, now: float) -> None:
        if ticket.lane and not ticket.lane.is_batch:
            start = ticket.started_at
            self.shedder.patience.observe((ticket.first_token_at or now) - start, now - start)

    def _dispatch(self, now: float) -> None:
        while self.queue.length and any(self._offer(lane, now) for lane in self.queue):
            pass

    def _offer(self, lane: Lane, now: float) -> bool:
        """Whether the lane's first request left it."""
        ticket = lane.first
        if ticket.turn is None or ticket.turn.done():  # its client has just hung up
            self.queue.remove(lane, ticket)
            return True
        priority = self._priority(lane, ticket)
        if not (backends := [each for each in ticket.untried(self._fleet.ready) if each.has_room(priority)]):
            return False
        self.queue.serve(lane, ticket, now)
        ticket.priority = priority
        # Better a free place than one that another request must give up.
        backend = choose([each for each in backends if each.has_room(None)] or backends, ticket.demand)
        ticket.turn.set_result(self._start(ticket, backend, now))
        return True

    def _priority(self, lane: Lane, ticket: Ticket) -> int | None:
        """In an engine, a request displaces those of a worse priority rather than wait for them to end."""
        if not ticket.tenant.name:
            return None
        is_modest = (
            ticket.found_lane_empty
            and self.queue.lead_of(lane) <= _BURST_REQUESTS * ticket.charged
            and self._places.is_within_share(ticket.tenant, ticket.demand.sequences)
        )
        return 2 * lane.rank + (not is_modest)  # an engine reads the class back from this

    def _start(self, ticket: Ticket, backend: Backend, now: float) -> Backend:
        backend.add(ticket)
        self._places.change(ticket.tenant, ticket.demand.sequences)
        ticket.tried.append(backend)
        ticket.outcome.engine, ticket.outcome.dispatch = backend.url, now
        ticket.started_at = now
        return backend

    def _hear_from(self, backend: Backend) -> None:
        now = time.monotonic()
        self.shedder.recall_overdue(backend, now)
        self._dispatch(now)

    def _keep_sweeping(self) -> None:
        if not self.queue.length:
            self._fleet.is_urgent.clear()
        elif not self._sweeper:
            self._fleet.is_urgent.set()
            self._sweeper = asyncio.get_running_loop().call_later(_SWEEP_SECONDS, self._sweep)

    def _sweep(self) -> None:
        self._sweeper, now = None, time.monotonic()
        self._dispatch(now)
        self.shedder.sweep(now)
        self._keep_sweeping()
