"""How long a step takes, from what is in it."""

from dataclasses import dataclass, fields, replace
from typing import Any, NamedTuple, Protocol

_NOT_STEP_COSTS = ("bends", "noise", "request", "expert_share", "tile")


class Shape(NamedTuple):
    """What a step holds. A context is the positions attended, summed over the tokens of its kind."""

    prefill_tokens: float
    decodes: float
    sampled: float
    prefill_context: float
    decode_context: float


class Clock(Protocol):
    @property
    def noise(self) -> float:
        """How much equal steps vary: the standard deviation of the logarithm of their times."""

    @property
    def request(self) -> float:
        """What a request waits beside steps, on its way in and out."""

    def seconds(
        self,
        prefill_tokens: float,
        decodes: float,
        sampled: float,
        prefill_context: float,
        decode_context: float,
    ) -> float: ...


@dataclass(frozen=True)
class CostModel:
    """Each field but `noise`, `expert_share` and `tile` is in seconds."""

    step: float
    token: float = 0.0
    # (n, cost): each token past the nth costs this much more. Arithmetic is free until it outlasts the
    # reading of the weights.
    bends: tuple[tuple[int, float], ...] = ()
    prefill_step: float = 0.0  # once, if the step has any prompt in it
    decode: float = 0.0
    sample: float = 0.0
    prefill_position: float = 0.0
    decode_position: float = 0.0
    noise: float = 0.0
    request: float = 0.0
    experts: float = 0.0  # to read them all. A step reads only those that its tokens use.
    expert_share: float = 0.0  # of them, for each token
    tile: int = 1  # a step with a prompt in it pays for its tokens in whole multiples of this

    def slowed(self, times: float) -> "CostModel":
        costs = (each.name for each in fields(self) if each.name not in _NOT_STEP_COSTS)
        slower: dict[str, Any] = {name: times * getattr(self, name) for name in costs}
        return replace(self, bends=tuple((start, times * cost) for start, cost in self.bends), **slower)

    def seconds(
        self,
        prefill_tokens: float,
        decodes: float,
        sampled: float,
        prefill_context: float,
        decode_context: float,
    ) -> float:
        tokens = prefill_tokens + decodes
        if prefill_tokens and self.tile > 1:
            tokens += -tokens % self.tile
        total = self.step + self.token * tokens + self.decode * decodes + self.sample * sampled
        for start, cost in self.bends:
            if tokens > start:
                total += cost * (tokens - start)
        if self.experts:
            total += self.experts * (1 - (1 - self.expert_share) ** tokens)
        if prefill_tokens:
            total += self.prefill_step + self.prefill_position * prefill_context
        return total + self.decode_position * decode_context
