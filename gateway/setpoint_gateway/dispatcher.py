"""Decides when each request goes to an engine, and which are shed instead."""

import asyncio
import time
from collections import Counter

from setpoint_gateway.config import GatewayConfig, Waking
from setpoint_gateway.errors import RefusalError
from setpoint_gateway.fair_queue import FairQueue, Lane
from setpoint_gateway.fleet import Backend, Fleet
from setpoint_gateway.patience import LONGEST_WAIT_SECONDS, Patience
from setpoint_gateway.routing import choose
from setpoint_gateway.tenants import Tenant
from setpoint_gateway.ticket import Ticket

MOST_WAITING, MOST_WAITING_BYTES = 4096, 64 << 20
_SWEEP_SECONDS = 0.05
_OVERLOAD_SECONDS = 5  # how long after a shed a lane still counts as overloaded
_SQUEEZE_SECONDS = 1  # and lower classes are turned away
_ACTIVE_SECONDS = 60
_BURST_REQUESTS = 8  # how far ahead of its turn a tenant that holds few places may get


class Dispatcher:
    def __init__(self, fleet: Fleet) -> None:
        self.queue = FairQueue()
        self.waking: Waking | None = None
        self._fleet = fleet
        self._patience = Patience()
        self._places: Counter[Tenant] = Counter()  # sequences that each has in engines
        self._last_sheds: dict[int, float] = {}  # by rank
        self._sweeper: asyncio.TimerHandle | None = None
        fleet.on_news = self._hear_from

    def configure(self, config: GatewayConfig) -> None:
        self.waking = config.waking
        self._patience.configure(config.targets)

    async def place(self, ticket: Ticket) -> Backend:
        """Waits for an engine that it hasn't tried, or raises RefusalError. `release` must follow."""
        now = time.monotonic()
        if not ticket.demand.sequences:
            if not (backends := self._untried(ticket)):
                raise _no_engine()
            return self._start(ticket, choose(backends, ticket.demand), now)

        lane = ticket.lane = ticket.lane or self.queue.lane_of(ticket.tenant)
        turn: asyncio.Future[Backend | RefusalError] = asyncio.get_running_loop().create_future()
        ticket.turn = turn
        lane.last_arrival = ticket.queued_at = now
        self.queue.push(lane, ticket)
        self._dispatch(now)
        if not turn.done():
            self._judge_arrival(lane, ticket, now)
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
            self._places -= Counter({ticket.tenant: ticket.demand.sequences})
            self._dispatch(time.monotonic())

    def observe_answer(self, ticket: Ticket, now: float) -> None:
        if ticket.lane and not ticket.lane.is_batch:
            self._patience.observe(
                (ticket.first_token_at or now) - ticket.started_at, now - ticket.started_at
            )

    # Who goes next.

    def _dispatch(self, now: float) -> None:
        while self.queue.length and any(self._offer(lane, now) for lane in self.queue):
            pass

    def _offer(self, lane: Lane, now: float) -> bool:
        ticket = lane.first
        if ticket.turn is None or ticket.turn.done():  # its client has just hung up
            self.queue.remove(lane, ticket)
            return True
        priority = self._priority(lane, ticket)
        if not (backends := [each for each in self._untried(ticket) if each.has_room(priority)]):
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
            and self._is_below_share(ticket.tenant, ticket.demand.sequences)
        )
        return 2 * lane.rank + (not is_modest)

    def _is_below_share(self, tenant: Tenant, asked: int) -> bool:
        """Of the places that its class holds."""
        peers = [each for each in self._places if each.priority_class is tenant.priority_class]
        share = tenant.weight / sum(each.weight for each in {*peers, tenant})
        return self._places[tenant] + asked - 1 < share * sum(self._places[each] for each in peers)

    def _start(self, ticket: Ticket, backend: Backend, now: float) -> Backend:
        backend.add(ticket)
        self._places += Counter({ticket.tenant: ticket.demand.sequences})
        ticket.tried.append(backend)
        ticket.outcome.engine, ticket.outcome.dispatch = backend.url, now
        ticket.started_at = now
        return backend

    def _untried(self, ticket: Ticket) -> list[Backend]:
        return [backend for backend in self._fleet.ready if backend not in ticket.tried]

    # Who is shed.

    def _judge_arrival(self, lane: Lane, ticket: Ticket, now: float) -> None:
        """It found no room. Better to say so now than after a wait that can only end the same way."""
        if not self._untried(ticket):
            self._hold_or_refuse(lane, ticket, now)
        elif any(rank < lane.rank and now - at < _SQUEEZE_SECONDS for rank, at in self._last_sheds.items()):
            self._refuse(lane, ticket, self._overloaded(lane, ticket, now))
        elif not (lane.is_batch or ticket.found_lane_empty or ticket.tried) and self._is_wait_to_blame():
            ahead = len(lane.tickets) + sum(each.load.spare for each in self._fleet.ready if each.load)
            is_overloaded = now - lane.last_shed < _OVERLOAD_SECONDS
            if is_overloaded and lane.seconds_for(ahead, now) > self._patience.under_overload:
                self._shed(lane, ticket, now)
        self._keep_within_limits(now)

    def _keep_within_limits(self, now: float) -> None:
        while (is_long := self.queue.length > MOST_WAITING) or self.queue.body_bytes > MOST_WAITING_BYTES:
            sizes = {lane: len(lane.tickets) if is_long else lane.body_bytes for lane in self.queue}
            lane = max(sizes, key=lambda lane: (lane.rank, sizes[lane] / lane.tenant.weight))
            newest = next(reversed(lane.tickets))
            self._refuse(lane, newest, self._overloaded(lane, newest, now, "the gateway's queue is full"))

    def _keep_sweeping(self) -> None:
        if not self.queue.length:
            self._fleet.is_urgent.clear()
        elif not self._sweeper:
            self._fleet.is_urgent.set()
            self._sweeper = asyncio.get_running_loop().call_later(_SWEEP_SECONDS, self._sweep)

    def _sweep(self) -> None:
        self._sweeper, now = None, time.monotonic()
        self._dispatch(now)
        ready, is_wait_to_blame = self._fleet.ready, self._is_wait_to_blame()
        for lane in self.queue:
            for ticket in list(lane.tickets):
                if not (self._untried(ticket) if ticket.tried else ready):
                    self._hold_or_refuse(lane, ticket, now)
                elif now - ticket.queued_at > self._longest_wait(lane, ticket, is_wait_to_blame):
                    self._shed(lane, ticket, now)
                elif not (ticket.is_held or ticket.tried):
                    break  # the rest are newer
        self._keep_sweeping()

    def _hear_from(self, backend: Backend) -> None:
        """Also takes back requests that have waited too long inside a full engine."""
        now = time.monotonic()
        if backend.ready and backend.load and backend.load.is_full(backend.work()):
            for ticket in backend.tickets.values():
                lane, progress, deadline = ticket.lane, ticket.progress, ticket.deadline
                if not (lane and progress and deadline and ticket.is_reported) or progress.has_started:
                    continue
                if now - ticket.queued_at > self._longest_wait(lane, ticket, True) and not deadline.expired():
                    ticket.recall = self._overloaded(lane, ticket, now)
                    deadline.reschedule(0)
                    self._squeeze_below(lane, now)
        self._dispatch(now)

    def _is_wait_to_blame(self) -> bool:
        """With places free and no sign that the SLO can be met, a miss would be down to length."""
        return self._patience.is_slo_in_reach or all(
            each.load and each.load.is_full(each.work()) for each in self._fleet.ready
        )

    def _longest_wait(self, lane: Lane, ticket: Ticket, is_wait_to_blame: bool) -> float:
        is_bound = is_wait_to_blame and not (lane.is_batch or ticket.is_held)
        return self._patience.limit if is_bound else LONGEST_WAIT_SECONDS

    def _hold_or_refuse(self, lane: Lane, ticket: Ticket, now: float) -> None:
        if not self.waking or self._fleet.ready:
            self._refuse(lane, ticket, _no_engine())
        elif now - ticket.outcome.arrival > self.waking.hold_seconds:
            message = f"no engine became ready within {self.waking.hold_seconds:g} s"
            self._refuse(lane, ticket, RefusalError(503, message))
        elif not ticket.is_held:
            ticket.is_held = True
            ticket.tried.clear()  # the engine that wakes may have the address of the one that left

    def _shed(self, lane: Lane, ticket: Ticket, now: float) -> None:
        self._squeeze_below(lane, now)
        self._refuse(lane, ticket, self._overloaded(lane, ticket, now))

    def _squeeze_below(self, lane: Lane, now: float) -> None:
        """No class loses a request while a lower one has any waiting."""
        self._last_sheds[lane.rank] = now
        for lower in self.queue:
            for ticket in list(lower.tickets) if lower.rank > lane.rank else ():
                self._refuse(lower, ticket, self._overloaded(lower, ticket, now))

    def _overloaded(
        self, lane: Lane, ticket: Ticket, now: float, why: str = "the wait would be too long"
    ) -> RefusalError:
        lane.last_shed = now
        if self._is_excess(lane, now):
            ticket.outcome.counted = False
        retry_after = min(self._patience.limit, lane.seconds_for(len(lane.tickets), now), _ACTIVE_SECONDS)
        return RefusalError(
            503, f"the engines are full, and {why}", code="overloaded", retry_after=retry_after
        )

    def _is_excess(self, lane: Lane, now: float) -> bool:
        """It has its share, and another tenant is served in full. If all are shed, engines are too few."""
        since = now - _ACTIVE_SECONDS
        others = (each for each in self.queue.lanes if each is not lane and not each.is_batch)
        return (
            any(each.last_arrival > since > each.last_shed for each in others)
            and self._places[lane.tenant] > 0
            and not self._is_below_share(lane.tenant, 1)
        )

    def _refuse(self, lane: Lane, ticket: Ticket, refusal: RefusalError) -> None:
        self.queue.remove(lane, ticket)
        if ticket.turn and not ticket.turn.done():
            ticket.turn.set_result(refusal)


def _no_engine() -> RefusalError:
    return RefusalError(503, "no engine is ready")
