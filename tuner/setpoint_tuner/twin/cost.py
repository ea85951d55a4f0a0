"""How long a step takes, from what is in it."""

from dataclasses import dataclass
from typing import NamedTuple, Protocol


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
    """Each field but `noise` is in seconds."""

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

    def seconds(
        self,
        prefill_tokens: float,
        decodes: float,
        sampled: float,
        prefill_context: float,
        decode_context: float,
    ) -> float:
        tokens = prefill_tokens + decodes
        total = self.step + self.token * tokens + self.decode * decodes + self.sample * sampled
        for start, cost in self.bends:
            if tokens > start:
                total += cost * (tokens - start)
        if prefill_tokens:
            total += self.prefill_step + self.prefill_position * prefill_context
        return total + self.decode_position * decode_context
