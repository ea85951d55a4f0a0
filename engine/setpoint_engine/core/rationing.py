"""Keeps steps short for the best class of tenant, by rationing the tokens that lower classes add to them.

Priority alone decides who is in a step. But all in it wait for the whole, so one long prompt or a hundred
choices would slow a better class many times over.
"""

import math
from collections import Counter
from collections.abc import Callable, Iterable
from itertools import count

from setpoint_engine.core.plan import StepPlan
from setpoint_engine.core.request import Request

# A class that has just been here is likely to be back, and must not find a long piece of work under way.
LINGER_SECONDS = 30
# Lower classes may lengthen a step of the best by this share. A step of their own, which a request of
# the best may arrive behind, may last the second share of such a request.
STEP_SHARE, REQUEST_SHARE = 0.3, 0.15
_MEMORY = 0.7  # for each step, or each request


class Presence:
    """Which classes of tenant are using the engine, so that the lower ones know when to give way."""

    def __init__(self, clock: Callable[[], float]) -> None:
        self._clock = clock
        self.open: Counter[int] = Counter()  # requests, by rank
        self._left_at: dict[int, float] = {}

    def enter(self, rank: int) -> None:
        self.open[rank] += 1

    def leave(self, rank: int) -> None:
        self.open[rank] -= 1
        self._left_at[rank] = self._clock()

    def best(self) -> int:
        since = self._clock() - LINGER_SECONDS
        return min([*+self.open, *(rank for rank, at in self._left_at.items() if at > since)], default=0)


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


class Rationing:
    """The rule that a scheduler takes. While only one class is present, it changes nothing."""

    def __init__(self, clock: Callable[[], float]) -> None:
        self.presence = Presence(clock)
        self.ration = Ration()
        self._best = 0
        self._taken = 0  # by those that yield, in this step
        self._turns = count(1)
        self._last_turn: dict[str, int] = {}

    def begin_step(self) -> bool:
        """Whether any request yields in it."""
        self._best, self._taken = self.presence.best(), 0
        return max(+self.presence.open, default=0) > self._best

    def yields(self, request: Request) -> bool:
        return request.tenant_class > self._best

    def in_line(self, requests: Iterable[Request]) -> list[Request]:
        """Those that yield: by class, then tenants in turn. A tenant's decodes go ahead of its prompts."""

        def place(request: Request) -> tuple[int, int, bool, int]:
            is_prompt = not request.is_decoding
            order = request.arrival_order if is_prompt else request.last_step
            return request.tenant_class, self._last_turn.get(request.tenant, 0), is_prompt, order

        return sorted(filter(self.yields, requests), key=place)

    def take_turn(self, request: Request, tokens: int) -> None:
        self._last_turn[request.tenant] = next(self._turns)
        self._taken += tokens

    def observe_step(self, plan: StepPlan, seconds: float) -> None:
        self.ration.observe_step(seconds, plan.tokens, self._taken)

    def observe_answer(self, request: Request, seconds: float) -> None:
        if not self.yields(request):
            self.ration.observe_request(seconds)
