"""Synthetic traffic, for when there is no trace."""

import random
from collections.abc import Callable
from dataclasses import dataclass

from setpoint_tuner.workload import Arrival, Workload

Length = Callable[[random.Random], int]


def between(low: int, high: int) -> Length:
    return lambda rng: rng.randint(low, high)


def one_of(*choices: tuple[float, Length]) -> Length:
    """Each with its share of the requests."""
    shares, lengths = zip(*choices, strict=True)
    return lambda rng: int(rng.choices(lengths, shares)[0](rng))


@dataclass(frozen=True)
class SyntheticMix:
    prompt: Length
    output: Length
    burstiness: float = 1.0  # how much the pauses between arrivals vary, over their mean; 1 is Poisson

    def draw(self, requests: int, *, rate: float = 1.0, seed: int = 0) -> Workload:
        lengths, pauses, shape = random.Random(seed), random.Random(f"pauses {seed}"), self.burstiness**-2
        now, drawn = 0.0, []
        for _ in range(requests):
            drawn.append(Arrival(now, self.prompt(lengths), self.output(lengths)))
            now += pauses.gammavariate(shape, 1 / (shape * rate))
        return Workload(drawn)


_ANSWERS = one_of((0.6, between(20, 60)), (0.3, between(100, 250)), (0.1, between(400, 400)))
MIXES = {
    "single": SyntheticMix(between(64, 64), between(128, 128)),
    "chat": SyntheticMix(between(32, 256), _ANSWERS),
    "rag": SyntheticMix(between(1000, 2000), _ANSWERS),
    "bursty": SyntheticMix(between(32, 256), _ANSWERS, burstiness=3),
    "judge": SyntheticMix(between(500, 1500), between(5, 30)),
}
