"""Keeps steps short for the best class of tenant, by rationing the tokens that lower classes add to them.

Priority alone decides who is in a step. But all in it wait for the whole, so one long prompt or a hundred
choices would slow a better class many times over.
"""

import math
from collections.abc import Iterator, Sequence
from itertools import count

from setpoint_engine.core.config import SchedulerConfig
from setpoint_engine.core.knobs import Knobs
from setpoint_engine.core.plan import StepPlan
from setpoint_engine.core.request import Request
from setpoint_engine.core.scheduler import Scheduler
from setpoint_engine.server.sharing.caller import Caller
from setpoint_engine.server.sharing.presence import Presence

# Lower classes may lengthen a step of the best by this share. A step of their own, which a request of
# the best may arrive behind, may last the second share of such a request.
STEP_SHARE, REQUEST_SHARE = 0.3, 0.15
_MEMORY = 0.7  # for each step, or each request


class _Price:
    """Of a token, in seconds, over the last few steps."""

    def __init__(self) -> None:
        self._seconds = self._tokens = self._steps = 0.0

    def beyond(self, fixed_seconds: float) -> float:
        return max(0.0, self._seconds - fixed_seconds * self._steps) / self._tokens if self._tokens else 0.0

    def observe(self, seconds: float, tokens: int) -> None:
        self._seconds = _MEMORY * self._seconds + seconds
        self._tokens = _MEMORY * self._tokens + tokens
        self._steps = _MEMORY * self._steps + 1


class Ration:
    """Takes a step's time as a fixed part, which is the quickest step seen, and a part for each token.

    Rationed tokens have a price of their own: one that is sampled or constrained may cost as much as dozens
    in a prompt of the best class.
    """

    def __init__(self) -> None:
        self._fixed = math.inf
        self._leading, self._rationed = _Price(), _Price()
        self._request_seconds = 0.0
        self._last_taken = 0
        self._saved = 0.0

    def observe_step(self, seconds: float, tokens: int, rationed: int) -> None:
        self._fixed = min(self._fixed, seconds)
        if rationed:
            at_most = (seconds - self._fixed) / tokens
            leading_seconds = min(self._leading.beyond(self._fixed), at_most) * (tokens - rationed)
            self._rationed.observe(seconds - leading_seconds, rationed)
            self._last_taken = rationed
        elif tokens > 1:
            self._leading.observe(seconds, tokens)

    def observe_request(self, seconds: float) -> None:
        """Falls at once and rises slowly, since short requests are the ones that a wait hurts."""
        self._request_seconds = min(seconds, _MEMORY * self._request_seconds + (1 - _MEMORY) * seconds)

    def tokens(self, leading_tokens: int) -> int:
        """For the next step, beside that many of the best class."""
        # Growth is gradual, because the next tokens may cost far more than the last did.
        most = 2 * self._last_taken + 1
        if not (each := self._rationed.beyond(self._fixed)):
            return most
        seconds = STEP_SHARE * (self._fixed + self._leading.beyond(self._fixed) * leading_tokens)
        if not leading_tokens:
            seconds = max(seconds, each, REQUEST_SHARE * self._request_seconds - self._fixed)
        # A token that costs more than one step can spare is saved up for.
        whole, self._saved = divmod(self._saved + seconds / each, 1)
        return min(most, int(whole))


class YieldingScheduler(Scheduler):
    """While only one class is present, it is the scheduler that it extends."""

    def __init__(self, config: SchedulerConfig, knobs: Knobs) -> None:
        super().__init__(config, knobs)
        self._callers: dict[Request, Caller] = {}
        self._presence = Presence()
        self._ration = Ration()
        self._best = 0
        self._rationed = 0
        self._turns = count(1)
        self._last_turn: dict[str, int] = {}

    def add_for(self, caller: Caller, family: Sequence[Request]) -> None:
        for request in family:
            self._callers[request] = caller
            self._presence.enter(caller.rank)
        self.add(family[0], family[1:])

    def finish(self, request: Request) -> None:
        super().finish(request)
        if caller := self._callers.pop(request, None):
            self._presence.leave(caller.rank)

    def observe_step(self, plan: StepPlan, seconds: float) -> None:
        self._ration.observe_step(seconds, plan.tokens, self._rationed)

    def observe_answer(self, caller: Caller, seconds: float) -> None:
        if caller.rank <= self._best:
            self._ration.observe_request(seconds)

    def schedule(self) -> StepPlan:
        self._best, self._rationed = self._presence.best(), 0
        return super().schedule()

    def _schedule_decodes(self, plan: StepPlan) -> None:
        if max(+self._presence.open, default=0) > self._best:
            self._stepping = [request for request in self.running if not self._yields(request)]
        super()._schedule_decodes(plan)

    def _schedule_prefills(self, plan: StepPlan) -> None:
        super()._schedule_prefills(plan)
        if self._stepping is not self.running:
            self._stepping = self.running
            self._schedule_yielding(plan)

    def _admit(self, plan: StepPlan) -> Iterator[Request]:
        """One that yields gets its tokens later, from the ration."""
        for request in super()._admit(plan):
            if self._stepping is self.running or not self._yields(request):
                yield request
            elif not request.is_decoding and request.gap > 1:
                return  # one new prompt a step, so that the next can find it in the prefix cache

    def _schedule_yielding(self, plan: StepPlan) -> None:
        left = self._ration.tokens(plan.tokens)
        yielding = sorted(filter(self._yields, self.running), key=self._place_in_line)
        for request in yielding:
            if left <= 0 or not (room := self.knobs.max_num_batched_tokens - plan.tokens):
                break
            if request.is_decoding:
                tokens = 1
                plan.decodes += 1
                plan.decode_context += len(request.tokens)
                self._grant(request, tokens, plan)
            elif tokens := self._first_grant(
                request, min(left, room) if self.config.chunked_prefill else room
            ):
                self._grant_prefill(request, tokens, plan)
            if tokens:
                self._last_turn[self._callers[request].tenant] = next(self._turns)
                self._rationed += tokens
                left -= tokens

    def _most_ahead(self, request: Request) -> int:
        return 0 if self._yields(request) else super()._most_ahead(request)

    def _yields(self, request: Request) -> bool:
        return self._callers[request].rank > self._best

    def _place_in_line(self, request: Request) -> tuple[int, int, bool, int]:
        """By class, then tenants in turn. A tenant's decodes take turns too, ahead of its prompts."""
        caller, is_prompt = self._callers[request], not request.is_decoding
        order = request.arrival_order if is_prompt else request.last_step
        return caller.rank, self._last_turn.get(caller.tenant, 0), is_prompt, order
