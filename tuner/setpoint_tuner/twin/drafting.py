"""What speculation gives on this traffic, and what its drafts cost, for any length of draft."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import zip_longest
from typing import NamedTuple, Self

import numpy as np

from setpoint_engine.core.knobs import Capacity, Knob
from setpoint_engine.core.records import StepRecord
from setpoint_tuner.twin.cost import Clock

# Until it is measured, this share of drafted tokens is hoped to hold. A trial then finds out.
_HOPED_FOR = 0.7


class DraftSample(NamedTuple):
    """A few seconds of steps. Counts are by position ahead, as in their records."""

    start: float
    offered: Sequence[int]
    drafted: Sequence[int]
    accepted: Sequence[int]
    seconds: float
    own_seconds: float  # that the served model would have taken for the same drafting

    @classmethod
    def of(cls, steps: Sequence[StepRecord], clock: Clock) -> Self | None:
        if not (records := [(step.prefill_tokens, step.drafts) for step in steps if step.drafts]):
            return None
        counts = zip(*((each.offered, each.drafted, each.accepted) for _, each in records), strict=True)
        offered, drafted, accepted = map(_sums, counts)
        own = (_price(clock, new, sum(map(bool, each.drafted)), sum(each.drafted)) for new, each in records)
        seconds = sum(each.seconds for _, each in records)
        return cls(steps[0].start, offered, drafted, accepted, seconds, sum(own))


@dataclass(frozen=True)
class Drafting:
    samples: Sequence[DraftSample] = ()

    def resampled(self, rng: np.random.Generator) -> "Drafting":
        """Only what holds. A draft model reads a prompt steps later, so one sample can't show its cost."""
        drawn = [self.samples[int(rng.integers(len(self.samples)))] for _ in self.samples]
        return Drafting(
            [
                other._replace(seconds=each.seconds, own_seconds=each.own_seconds)
                for each, other in zip(self.samples, drawn, strict=True)
            ]
        )

    @cached_property
    def drafted(self) -> list[float]:
        return self._chances((each.drafted for each in self.samples), 1.0)

    @cached_property
    def accepted(self) -> list[float]:
        return self._chances((each.accepted for each in self.samples), _HOPED_FOR)

    @cached_property
    def cost_share(self) -> float:
        """Of what the served model would take for the same drafting."""
        own = sum(each.own_seconds for each in self.samples)
        return own and sum(each.seconds for each in self.samples) / own

    def _chances(self, counts: Iterable[Sequence[int]], rate: float) -> list[float]:
        """That a decode reaches each position. One seldom reached is passed as the one before it is."""
        zeros = [0] * int(Capacity().ceiling(Knob.SPECULATION))
        chances = [1.0]
        offers = _sums([zeros, *(each.offered for each in self.samples)])
        for offered, count in zip(offers, _sums([zeros, *counts]), strict=True):
            rate = min(1.0, (count + rate) / (offered * chances[-1] + 1))
            chances.append(chances[-1] * rate)
        return chances[1:]


UNMEASURED = Drafting()


def _price(clock: Clock, prompt_tokens: int, passes: float, drafts: float) -> float:
    """A draft model reads the prompts too, and then runs once for each position ahead."""
    rows = drafts / passes if passes else 0
    reading = clock.seconds(prompt_tokens, 0, 0, 0, 0) if prompt_tokens else 0.0
    return reading + passes * clock.seconds(0, rows, rows, 0, 0)


def _sums(counts: Iterable[Sequence[int]]) -> list[int]:
    return list(map(sum, zip_longest(*counts, fillvalue=0)))
