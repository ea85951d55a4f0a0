"""One request's way through the gateway, what it has been charged, and the lane that it waits in."""

import asyncio
import math
import time
from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass, field

from setpoint_engine.core.wire import OutcomeRecord, Progress, Usage
from setpoint_gateway.config import PriorityClass
from setpoint_gateway.demand import Demand
from setpoint_gateway.errors import RefusalError
from setpoint_gateway.tenancy.tenants import Tenant

RANKS = {priority_class: rank for rank, priority_class in enumerate(PriorityClass)}
LIMITED = "limited"  # an ending of its own for tenants: over quota
_DEPARTURES_KEPT, _DEPARTURE_SECONDS = 64, 30


class Lane:
    """One tenant's requests, oldest first."""

    def __init__(self, tenant: Tenant) -> None:
        self.tenant = tenant
        self.rank = RANKS[tenant.priority_class]
        self.is_batch = tenant.priority_class is PriorityClass.BATCH
        self.tickets: dict[Ticket, None] = {}
        self.body_bytes = 0
        self.served = 0.0
        self.last_arrival = self.last_shed = -math.inf
        self.departures: deque[float] = deque(maxlen=_DEPARTURES_KEPT)

    @property
    def first(self) -> "Ticket":
        return next(iter(self.tickets))

    def charge(self, tokens: int) -> None:
        self.served += tokens / self.tenant.weight

    def seconds_for(self, requests: int, now: float) -> float:
        """How long so many would take to leave, at the recent pace. Zero where that is unknown."""
        recent = [moment for moment in self.departures if moment > now - _DEPARTURE_SECONDS]
        return requests * (now - recent[0]) / len(recent) if len(recent) > 1 else 0


@dataclass(eq=False, slots=True)
class Ticket:
    outcome: OutcomeRecord
    tenant: Tenant
    demand: Demand = field(default_factory=Demand)
    body_bytes: int = 0
    path: str = ""
    adapter: str | None = None
    is_for_canary: bool = False
    trace_headers: Mapping[str, str] = field(default_factory=dict)

    # While it waits.
    lane: Lane | None = None
    turn: asyncio.Future[RefusalError | None] | None = None
    queued_at: float = 0.0
    stranded_at: float | None = None  # when it found no engine to go to
    found_lane_empty: bool = False
    is_held: bool = False  # for an engine to wake or load its adapter, so its wait is no reason to shed it
    tried: list[str] = field(default_factory=list)  # engines' URLs

    # While an engine has it.
    is_on_canary: bool = False
    priority: int | None = None
    progress: Progress | None = None
    is_reported: bool = False
    started_at: float = 0.0
    first_token_at: float | None = None
    deadline: asyncio.Timeout | None = None
    recall: RefusalError | None = None  # why the deadline was brought forward

    # The best figures so far, and what the quota and the lane have been charged.
    prompt_tokens: int = 0
    output_tokens: int = 0
    charged: int = 0
    is_charged_to_lane: bool = False

    # How it ended.
    status: int | None = None
    retries: int = 0
    is_limited: bool = False

    @property
    def ending(self) -> str | None:
        return LIMITED if self.is_limited else self.outcome.ending

    @property
    def trace_id(self) -> str | None:
        return self.trace_headers.get("traceparent", "")[3:35] or None

    def expect(self, demand: Demand, body_bytes: int) -> int:
        """The tokens to charge until its real use is known."""
        self.demand, self.body_bytes = demand, body_bytes
        self.prompt_tokens = self.tenant.expected_prompt(demand)
        return self.prompt_tokens + self.tenant.expected_output(demand)

    def charge(self, tokens: int) -> None:
        """Makes the charge this much in all."""
        self.tenant.charge(tokens - self.charged, time.monotonic())
        if self.lane and self.is_charged_to_lane:
            self.lane.charge(tokens - self.charged)
        self.charged = tokens

    def saw_output(self, output_tokens: int, now: float) -> None:
        self.first_token_at = self.first_token_at or now
        self.output_tokens = max(self.output_tokens, output_tokens)
        if (used := self.prompt_tokens + self.output_tokens) > self.charged:
            self.charge(used)

    def settle(self, usage: Usage | None) -> Usage:
        """Charges what it used: by the engine's count, or else by our own."""
        outcome = self.outcome
        if usage:
            outcome.prompt_tokens, outcome.cached_tokens, outcome.output_tokens = usage
        elif (
            outcome.ending == "ok"
            or outcome.first_token
            or (outcome.ending == "abandoned" and self.output_tokens)
        ):
            usage = Usage(self.prompt_tokens, 0, self.output_tokens)
        else:
            usage = Usage(0, 0, 0)
        self.charge(usage.prompt_tokens + usage.output_tokens)
        self.tenant.pending_tokens -= self.charged  # from here on, the ledger has them
        if outcome.ending == "ok":
            self.tenant.retries.refill()
            self.tenant.learn(self.demand, usage.prompt_tokens, usage.output_tokens)
        return usage
