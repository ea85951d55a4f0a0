"""The one model of uncertainty: a few worlds, any of which could be the real one.

Each has its own fit of the step costs, its own speed, and its own resample of the traffic. Two settings are
compared in the same worlds, so thin data, a noisy machine and the edge of a cliff all show as spread.
"""

import math
import random
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np

from setpoint_engine.core.config import SchedulerConfig
from setpoint_engine.core.knobs import Knobs
from setpoint_tuner.slo import Slo
from setpoint_tuner.twin.calibration import Measurements, Slice
from setpoint_tuner.twin.capacity import capacity, closed_loop_worth
from setpoint_tuner.twin.cost import CostModel
from setpoint_tuner.twin.fitting import fit, largest_measured
from setpoint_tuner.twin.replay import Replayer
from setpoint_tuner.workload import Workload

WORLD_REQUESTS = 600  # 30 of them lie past a p95
_DEVIATIONS = 1.5  # of drift, from the usual speed to the slowest world's
_DRIFT_UNTIL_MEASURED, _SLICES_TO_MEASURE = 0.05, 6
# Past the largest step seen, a token may cost more, as it does in measured GPU profiles. And from some knee
# on, a step's time grows in proportion to its tokens.
_STEEPEST_RISE, _FURTHEST_KNEE = 1.6, 8
_NO_CAPACITY = 0.1  # of what one client alone would get: a replica that must idle so much serves nobody
PRECISION = 1.011  # two halvings of the first stride that `capacity` takes


@dataclass(frozen=True)
class Speed:
    """Of the machine, as how many times longer than the cost model its steps take."""

    usual: float = 1.0
    drift: float = _DRIFT_UNTIL_MEASURED  # the deviation of its logarithm

    @classmethod
    def of(cls, slices: Sequence[Slice]) -> Self:
        if not slices:
            return cls()
        logs = np.log([each.slowness for each in slices])
        # What one slice shares with the next is drift. The rest is noise, which replays allow for.
        shared = max(0.0, float((logs - logs.mean())[1:] @ (logs - logs.mean())[:-1]))
        variance = (shared + _SLICES_TO_MEASURE * cls.drift**2) / (len(logs) + _SLICES_TO_MEASURE)
        return cls(math.exp(logs.mean()), math.sqrt(variance))

    @property
    def slowest(self) -> float:
        return self.usual * math.exp(_DEVIATIONS * self.drift)

    def spread(self, count: int) -> list[float]:
        """Slowest first, since that is where a setting most often fails."""
        return list(map(float, np.geomspace(self.slowest, self.usual**2 / self.slowest, count)))


class World:
    def __init__(self, config: SchedulerConfig, cost: CostModel, workload: Workload, slo: Slo) -> None:
        self.config, self.cost, self.workload, self.slo = config, cost, workload, slo
        self.replayer = Replayer(config, cost, workload)
        self._worth: dict[Knobs, float] = {}

    def slowed(self, times: float) -> "World":
        return self if times == 1 else World(self.config, self.cost.slowed(times), self.workload, self.slo)

    def worth(self, knobs: Knobs, near: float = 0) -> float:
        """The objective: capacity at the SLO or, below any that is of use, the least violation."""
        if knobs not in self._worth:
            self._worth[knobs] = self._measure(knobs, near)
        return self._worth[knobs]

    def capacity(self, knobs: Knobs, near: float = 0) -> float:
        """As `worth`, but 0 where that only ranks."""
        worth = self.worth(knobs, near)
        if self.workload.clients:
            return worth if self.replayer.replay(knobs, self.slo).meets(self.slo) else 0.0
        return worth if worth > self._least else 0.0

    def reaches(self, knobs: Knobs, bar: float) -> bool:
        """Far quicker than `worth`, because one replay tells, and is given up once it must miss."""
        if self.workload.clients or bar <= self._least * PRECISION or knobs in self._worth:
            return self.worth(knobs) >= bar
        return self.replayer.replay(knobs, self.slo, load=bar, give_up=True).meets(self.slo)

    @cached_property
    def _least(self) -> float:
        prompt_tokens = self.workload.prompt_tokens / len(self.workload.requests)
        prefill = self.cost.seconds(prompt_tokens, 0, 1, prompt_tokens**2 / 2, 0) * len(
            self.workload.requests
        )
        decode = self.cost.seconds(0, 1, 1, 0, prompt_tokens) * self.workload.output_tokens
        return _NO_CAPACITY * self.workload.output_tokens / (prefill + decode)

    def _measure(self, knobs: Knobs, near: float) -> float:
        replayer, slo = self.replayer, self.slo
        if self.workload.clients:
            return max(closed_loop_worth(replayer.replay(knobs, slo), slo), 1e-9)
        if (
            found := capacity(replayer, knobs, slo, near=near, precision=PRECISION, least=self._least)
        ) > self._least:
            return found
        return self._least / min(max(1.0, replayer.replay(knobs, slo, load=self._least).strain(slo)), 1e9)


def resampled_costs(measured: Measurements, count: int, seed: int) -> list[CostModel]:
    """No record shows what steps larger than any seen will cost, so each world has its own guess."""
    rng, largest = np.random.default_rng(seed), largest_measured(measured.timings)
    knees = rng.permutation(np.geomspace(largest, _FURTHEST_KNEE * largest, count)).astype(int).tolist()
    costs = []
    for knee, rise in zip(
        knees, rng.permutation(np.linspace(1, _STEEPEST_RISE, count)).tolist(), strict=True
    ):
        cost = fit(measured.timings, expert_share=measured.cost.expert_share, resample=rng)
        cost = replace(cost, noise=measured.cost.noise)
        cost = cost.at_least(rise * cost.token_cost_at(largest), beyond=largest)
        costs.append(cost.at_least(cost.seconds(knee, 0, 0, 0, 0) / knee, beyond=knee))
    return costs


def draw(
    config: SchedulerConfig, costs: Sequence[CostModel], speed: Speed, workload: Workload, slo: Slo, seed: int
) -> list[World]:
    """One for each of the costs."""
    for_percentile = round(WORLD_REQUESTS * 5 / (100 - slo.percentile))
    rng, size = random.Random(seed), max(WORLD_REQUESTS, min(for_percentile, len(workload.requests)))
    return [
        World(config, cost.slowed(slowness), workload.resampled(rng, size), slo)
        for cost, slowness in zip(costs, speed.spread(len(costs)), strict=True)
    ]


def worths(worlds: Sequence[World], knobs: Knobs, near: Sequence[float] = ()) -> list[float]:
    """`near` is another setting's, to start looking from."""
    found: list[float] = []
    for index, world in enumerate(worlds):
        guess = (
            near[index] * (found[-1] / near[index - 1] if found else 1) if near else found[-1] if found else 0
        )
        found.append(world.worth(knobs, guess))
    return found
