"""The one model of uncertainty: a few worlds, any of which could be the real one.

Each has its own fit of the step costs, its own speed, and its own resample of the traffic. Two settings are
compared in the same worlds, so thin data, a noisy machine and the edge of a cliff all show as spread.
"""

import math
import random
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import repeat
from typing import Self

import numpy as np

from setpoint_engine.core.config import SchedulerConfig
from setpoint_engine.core.knobs import Knobs
from setpoint_tuner.slo import Slo
from setpoint_tuner.twin.calibration import Measurements, Slice
from setpoint_tuner.twin.capacity import capacity, closed_loop_worth
from setpoint_tuner.twin.cost import CostModel
from setpoint_tuner.twin.drafting import UNMEASURED, Drafting
from setpoint_tuner.twin.fitting import TILES, fit, tile_chances
from setpoint_tuner.twin.replay import Replay, Replayer
from setpoint_tuner.workload import Workload

WORLD_REQUESTS = 600  # 30 of them lie past a p95
_DEVIATIONS = 1.5  # of drift, from the usual speed to the slowest world's
_DRIFT_UNTIL_MEASURED, _SLICES_TO_MEASURE = 0.05, 6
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
    def __init__(
        self,
        config: SchedulerConfig,
        cost: CostModel,
        workload: Workload,
        slo: Slo,
        drafting: Drafting = UNMEASURED,
    ) -> None:
        self.config, self.cost, self.workload, self.slo = config, cost, workload, slo
        self.replayer = Replayer(config, cost, workload, drafting)
        self._worth: dict[Knobs, float] = {}
        self._today: dict[Knobs, Replay] = {}

    def slowed(self, times: float) -> "World":
        return World(self.config, self.cost.slowed(times), self.workload, self.slo, self.replayer.drafting)

    def today(self, knobs: Knobs) -> Replay:
        """At the load that came."""
        if knobs not in self._today:
            self._today[knobs] = self.replayer.replay(knobs, self.slo)
        return self._today[knobs]

    def worth(self, knobs: Knobs, near: float = 0) -> float:
        """The objective: capacity at the SLO or, below any that is of use, the least violation."""
        if knobs not in self._worth:
            self._worth[knobs] = self._measure(knobs, near)
        return self._worth[knobs]

    def capacity(self, knobs: Knobs, near: float = 0) -> float:
        """As `worth`, but 0 where that only ranks."""
        worth = self.worth(knobs, near)
        return worth * (self.today(knobs).meets(self.slo) if self.workload.clients else worth > self._least)

    def nearness(self, knobs: Knobs, bar: float) -> float:
        """1 if it is worth that much, and less the further it falls short.

        Far quicker than `worth`, because one replay tells, and is given up once it must miss.
        """
        if self.workload.clients or bar <= self._least * PRECISION or knobs in self._worth:
            return min(1.0, self.worth(knobs) / bar) if bar > 0 else 1.0
        replay = self.replayer.replay(knobs, self.slo, load=bar, give_up=True)
        return 1.0 if replay.meets(self.slo) else replay.progress / max(PRECISION, replay.strain(self.slo))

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
            return max(closed_loop_worth(self.today(knobs), slo), 1e-9)
        if (
            found := capacity(replayer, knobs, slo, near=near, precision=PRECISION, least=self._least)
        ) > self._least:
            return found
        return self._least / min(max(1.0, replayer.replay(knobs, slo, load=self._least).strain(slo)), 1e9)


def resampled_costs(measured: Measurements, count: int, seed: int) -> list[CostModel]:
    rng, share = np.random.default_rng(seed), measured.cost.expert_share
    tiles = rng.choice(TILES, count, p=tile_chances(measured.timings, measured.prompt_steps, share))
    fits = (fit(measured.timings, expert_share=share, tile=tile, resample=rng) for tile in tiles.tolist())
    return [replace(each, noise=measured.cost.noise) for each in fits]


def draw(
    config: SchedulerConfig,
    costs: Sequence[CostModel],
    speed: Speed,
    workload: Workload,
    slo: Slo,
    seed: int,
    drafting: Drafting = UNMEASURED,
) -> list[World]:
    """One for each of the costs."""
    for_percentile = round(WORLD_REQUESTS * 5 / (100 - slo.percentile))
    rng, size = random.Random(seed), max(WORLD_REQUESTS, min(for_percentile, len(workload.requests)))
    return [
        World(config, cost.slowed(slowness), workload.resampled(rng, size), slo, drafting.resampled(rng))
        for cost, slowness in zip(costs, speed.spread(len(costs)), strict=True)
    ]


def worths(worlds: Sequence[World], knobs: Knobs, near: Sequence[float] = ()) -> list[float]:
    """`near` is another setting's. Each search starts where the ratio in the world before would put it."""
    found, ratio = [], 1.0 if near else 0.0
    for world, other in zip(worlds, near or repeat(1.0), strict=False):
        found.append(world.worth(knobs, ratio * other))
        ratio = found[-1] / other
    return found
