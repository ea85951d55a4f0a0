"""Decides which waiting requests are refused, lowest class first. One that found room never comes here."""

from collections.abc import Sequence

from setpoint_gateway.config import GatewayConfig, PoolConfig, Waking
from setpoint_gateway.engines.backend import Backend, eligible
from setpoint_gateway.engines.fleet import Fleet
from setpoint_gateway.engines.load import spare
from setpoint_gateway.errors import RefusalError
from setpoint_gateway.queueing.fair_queue import FairQueue
from setpoint_gateway.queueing.fair_share import FairShare
from setpoint_gateway.queueing.wait_budget import LONGEST_WAIT_SECONDS, WaitBudget
from setpoint_gateway.ticket import Lane, Ticket

MOST_WAITING, MOST_WAITING_BYTES = 4096, 64 << 20
_OVERLOAD_SECONDS = 5  # how long after a shed a lane still counts as overloaded
_LOWER_CLASSES_SECONDS = 1  # and lower classes are turned away
_ACTIVE_SECONDS = 60
_ADAPTER_SECONDS = 120  # for a running engine to load one


class Shedder:
    def __init__(self, queue: FairQueue, fleet: Fleet, shares: FairShare) -> None:
        self.budget = WaitBudget()
        self.waking: Waking | None = None
        self._adapters: Sequence[str] = ()
        self._queue = queue
        self._fleet = fleet
        self._shares = shares
        self._last_sheds: dict[int, float] = {}  # by rank

    def configure(self, config: GatewayConfig | PoolConfig) -> None:
        self.waking, self._adapters = config.waking, config.adapters
        self.budget.configure(config.targets)

    def judge_arrival(self, lane: Lane, ticket: Ticket, now: float) -> None:
        """Better to say so now than after a wait that can only end the same way."""
        if not eligible(self._fleet.ready, ticket):
            self._hold_or_refuse(lane, ticket, now)
        elif any(
            rank < lane.rank and now - at < _LOWER_CLASSES_SECONDS for rank, at in self._last_sheds.items()
        ):
            self._refuse(lane, ticket, self._overloaded(lane, ticket, now))
        elif not (lane.is_batch or ticket.found_lane_empty or ticket.tried) and _is_overloaded(lane, now):
            ahead = len(lane.tickets) + sum(spare(each.load) for each in self._fleet.ready if each.load)
            if lane.seconds_for(ahead, now) > self.budget.under_overload and self._is_wait_to_blame(now):
                self._shed(lane, ticket, now)
        self._keep_within_limits(now)

    def sweep(self, now: float) -> None:
        ready, is_wait_to_blame = self._fleet.ready, self._is_wait_to_blame(now)
        for lane in self._queue:
            for ticket in list(lane.tickets):
                if not any(each.may_take(ticket) for each in ready):
                    self._hold_or_refuse(lane, ticket, now)
                elif self._is_overdue(lane, ticket, now, by_slo=is_wait_to_blame):
                    self._shed(lane, ticket, now)
                elif not (ticket.is_held or ticket.tried):
                    break  # the rest are newer

    def recall_overdue(self, backend: Backend, now: float) -> None:
        """Takes back the requests that have waited too long inside a full engine."""
        if not (backend.ready and backend.is_full) or backend.is_canary:
            return
        for ticket in backend.tickets.values():
            lane, progress, deadline = ticket.lane, ticket.progress, ticket.deadline
            if not (lane and progress and deadline and ticket.is_reported) or progress.has_started:
                continue
            if self._is_overdue(lane, ticket, now, by_slo=True) and not deadline.expired():
                ticket.recall = self._overloaded(lane, ticket, now)
                deadline.reschedule(0)
                self._shed_lower_classes(lane, now)

    def _is_overdue(self, lane: Lane, ticket: Ticket, now: float, *, by_slo: bool) -> bool:
        by_slo = by_slo and not (lane.is_batch or ticket.is_held)
        return now - ticket.queued_at > (self.budget.limit if by_slo else LONGEST_WAIT_SECONDS)

    def _is_wait_to_blame(self, now: float) -> bool:
        """A burst that fits the free batch slots is served, as is anything if the SLO is out of reach."""
        if not (roomy := [each for each in self._fleet.ready if not each.is_full]):
            return True
        free = sum(each.load.max_num_seqs - each.work().sequences for each in roomy if each.load)
        keeps_coming = any(
            lane.last_arrival - lane.first.queued_at > self.budget.limit or _is_overloaded(lane, now)
            for lane in self._queue.busy
            if not lane.is_batch
        )
        return self.budget.is_slo_in_reach and (keeps_coming or self._queue.length > free)

    def _keep_within_limits(self, now: float) -> None:
        queue = self._queue
        while (is_long := queue.length > MOST_WAITING) or queue.body_bytes > MOST_WAITING_BYTES:
            sizes = {lane: len(lane.tickets) if is_long else lane.body_bytes for lane in queue}
            lane = max(sizes, key=lambda lane: (lane.rank, sizes[lane] / lane.tenant.weight))
            newest = next(reversed(lane.tickets))
            self._refuse(lane, newest, self._overloaded(lane, newest, now, "so is the gateway's queue"))

    def _hold_or_refuse(self, lane: Lane, ticket: Ticket, now: float) -> None:
        if ticket.adapter and (
            ticket.adapter not in self._adapters or self._fleet.has_dropped(ticket.adapter)
        ):
            gone = RefusalError(404, f"adapter {ticket.adapter} has been removed", code="model_not_found")
            ticket.is_held = True  # so that this is its answer, whatever an engine said before
            self._refuse(lane, ticket, gone)
        elif ticket.adapter and self._fleet.ready and not ticket.tried:
            self._hold_for_adapter(lane, ticket, ticket.adapter, now)
        # It is held only once, in case it is what brings engines down.
        elif not self.waking or self._fleet.ready or (ticket.is_held and ticket.tried):
            ticket.stranded_at = ticket.stranded_at or now
            if not self._fleet.awaits_newcomer(ticket.stranded_at):
                self._refuse(lane, ticket, RefusalError(503, "no engine is ready", code="no_engine"))
        elif now - ticket.outcome.arrival > self.waking.hold_seconds:
            message = f"no engine became ready within {self.waking.hold_seconds:g} s"
            self._refuse(lane, ticket, RefusalError(503, message, code="wake_timeout"))
        else:
            ticket.is_held = True
            ticket.tried.clear()  # the engine that wakes may have the address of the one that left

    def _hold_for_adapter(self, lane: Lane, ticket: Ticket, adapter: str, now: float) -> None:
        ticket.is_held, ticket.stranded_at = True, ticket.stranded_at or now
        if self._fleet.has_failed(adapter) or now - ticket.stranded_at > _ADAPTER_SECONDS:
            ticket.outcome.counted = False  # no knob or replica would mend it
            message = f"adapter {adapter} isn't loaded; the deployment's status says why"
            self._refuse(lane, ticket, RefusalError(503, message, code="adapter_not_loaded"))

    def _shed(self, lane: Lane, ticket: Ticket, now: float) -> None:
        self._shed_lower_classes(lane, now)
        self._refuse(lane, ticket, self._overloaded(lane, ticket, now))

    def _shed_lower_classes(self, lane: Lane, now: float) -> None:
        """No class loses a request while a lower one has any waiting."""
        self._last_sheds[lane.rank] = now
        for lower in self._queue.busy if self._queue.has_any_below(lane) else ():
            for ticket in list(lower.tickets) if lower.rank > lane.rank else ():
                self._refuse(lower, ticket, self._overloaded(lower, ticket, now))

    def _overloaded(
        self, lane: Lane, ticket: Ticket, now: float, why: str = "the wait would be too long"
    ) -> RefusalError:
        lane.last_shed = now
        if self._is_excess(lane, now):
            ticket.outcome.counted = False
        wait = min(self.budget.limit, lane.seconds_for(len(lane.tickets), now), _ACTIVE_SECONDS)
        return RefusalError(503, f"the engines are full, and {why}", code="overloaded", retry_after=wait)

    def _is_excess(self, lane: Lane, now: float) -> bool:
        """It has its share, and another tenant is served in full. If all are shed, engines are too few."""
        since = now - _ACTIVE_SECONDS
        others = (each for each in self._queue.lanes if each is not lane and not each.is_batch)
        is_any_served = any(each.last_arrival > since > each.last_shed for each in others)
        return is_any_served and self._shares.has_share(lane.tenant)

    def _refuse(self, lane: Lane, ticket: Ticket, refusal: RefusalError) -> None:
        self._queue.remove(lane, ticket)
        if ticket.turn and not ticket.turn.done():
            ticket.turn.set_result(refusal)


def _is_overloaded(lane: Lane, now: float) -> bool:
    return now - lane.last_shed < _OVERLOAD_SECONDS
