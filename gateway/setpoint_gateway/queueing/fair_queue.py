"""The waiting requests: by class, and within a class by tokens served for each unit of weight.

This is start-time fair queueing. A request is charged a guess when it leaves, which real use corrects.
"""

from collections.abc import Iterator

from setpoint_gateway.config import PriorityClass
from setpoint_gateway.tenancy.tenants import Tenant
from setpoint_gateway.ticket import RANKS, Lane, Ticket

_MOST_CREDIT_TOKENS = 8192


class FairQueue:
    def __init__(self) -> None:
        self.length = 0
        self.body_bytes = 0
        self._lanes: dict[tuple[str, PriorityClass], Lane] = {}
        self._busy: set[Lane] = set()
        self._by_rank = [0] * len(RANKS)
        self._clocks = [0.0] * len(RANKS)  # how far each class has been served

    def __iter__(self) -> Iterator[Lane]:
        """The lanes that have requests, the next to be served first."""
        return iter(sorted(self._busy, key=lambda lane: (lane.rank, lane.served, lane.first.queued_at)))

    @property
    def busy(self) -> list[Lane]:
        """In no order."""
        return list(self._busy)

    @property
    def busy_count(self) -> int:
        return len(self._busy)

    @property
    def priorities(self) -> list[int]:
        """Those that a waiting request could be given."""
        return [
            2 * rank + is_greedy for rank, count in enumerate(self._by_rank) if count for is_greedy in (0, 1)
        ]

    @property
    def lanes(self) -> list[Lane]:
        return list(self._lanes.values())

    def has_any_below(self, lane: Lane) -> bool:
        return any(self._by_rank[lane.rank + 1 :])

    def lane_of(self, tenant: Tenant) -> Lane:
        key = (tenant.name, tenant.priority_class)
        if key not in self._lanes or self._lanes[key].tenant is not tenant:
            self._lanes[key] = Lane(tenant)
        return self._lanes[key]

    def lead_of(self, lane: Lane) -> float:
        """In tokens, how far it has been served beyond the others of its class."""
        return (lane.served - self._clocks[lane.rank]) * lane.tenant.weight

    def push(self, lane: Lane, ticket: Ticket) -> None:
        ticket.found_lane_empty = not lane.tickets
        if not lane.tickets:
            lane.served = max(lane.served, self._clocks[lane.rank])  # idling earns no credit
        # One that is tried again has had its wait.
        if ticket.tried:
            lane.tickets = {ticket: None} | lane.tickets
        lane.tickets[ticket] = None
        self._busy.add(lane)
        self._count(lane, ticket, 1)

    def serve(self, lane: Lane, ticket: Ticket, now: float) -> None:
        # A wild guess that moved the clock is refunded later, which must not buy the lane as many turns.
        lane.served = max(lane.served, self._clocks[lane.rank] - _MOST_CREDIT_TOKENS / lane.tenant.weight)
        least = min(each.served for each in self._busy if each.rank == lane.rank)
        self._clocks[lane.rank] = max(self._clocks[lane.rank], least)
        self.remove(lane, ticket)
        lane.departures.append(now)
        if not ticket.is_charged_to_lane:
            ticket.is_charged_to_lane = True
            lane.charge(ticket.charged)

    def remove(self, lane: Lane, ticket: Ticket) -> None:
        if ticket in lane.tickets:
            del lane.tickets[ticket]
            self._count(lane, ticket, -1)
            if not lane.tickets:
                self._busy.discard(lane)

    def _count(self, lane: Lane, ticket: Ticket, sign: int) -> None:
        self.length += sign
        self._by_rank[lane.rank] += sign
        self.body_bytes += sign * ticket.body_bytes
        lane.body_bytes += sign * ticket.body_bytes
