"""One request's way through the gateway, and what it has been charged."""

import asyncio
import time
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from setpoint_engine.core.wire import OutcomeRecord, Progress
from setpoint_gateway.demand import Demand
from setpoint_gateway.errors import RefusalError
from setpoint_gateway.tenants import Tenant

if TYPE_CHECKING:
    from setpoint_gateway.fair_queue import Lane
    from setpoint_gateway.fleet import Backend


@dataclass(eq=False, slots=True)
class Ticket:
    outcome: OutcomeRecord
    tenant: Tenant
    demand: Demand = field(default_factory=Demand)
    body_bytes: int = 0

    # While it waits.
    lane: "Lane | None" = None
    turn: "asyncio.Future[Backend | RefusalError] | None" = None
    queued_at: float = 0.0
    stranded_at: float | None = None  # when it found no engine to go to
    found_lane_empty: bool = False
    is_held: bool = False  # for an engine to wake, so its wait is no reason to shed it
    tried: list["Backend"] = field(default_factory=list)

    # While an engine has it.
    backend: "Backend | None" = None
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

    def untried(self, backends: list["Backend"]) -> list["Backend"]:
        return [backend for backend in backends if backend not in self.tried]

    def reserve(self, demand: Demand, body_bytes: int) -> None:
        """Charges a guess, so that requests sent together can't all spend the same allowance."""
        self.tenant.check_tokens(time.monotonic())
        self.demand, self.body_bytes = demand, body_bytes
        self.prompt_tokens = self.tenant.expected_prompt(demand)
        self.charge(self.prompt_tokens + self.tenant.expected_output(demand))

    def charge(self, tokens: int) -> None:
        """Makes the charge this much in all."""
        self.tenant.tokens.spend(tokens - self.charged, time.monotonic())
        if self.lane and self.is_charged_to_lane:
            self.lane.charge(tokens - self.charged)
        self.charged = tokens

    def saw_output(self, output_tokens: int, now: float) -> None:
        self.first_token_at = self.first_token_at or now
        self.output_tokens = max(self.output_tokens, output_tokens)
        if (used := self.prompt_tokens + self.output_tokens) > self.charged:
            self.charge(used)
