"""The one model of uncertainty: a few worlds, any of which could be the real one.

Each has its own fit of the step costs, its own speed, and its own resample of the traffic. Two settings are
compared in the same worlds, so thin data, a noisy machine and the edge of a cliff all show as spread.
"""

import math
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from statistics import NormalDist, median
from typing import Self

import numpy as np

from setpoint_engine.core.config import SchedulerConfig
from setpoint_engine.core.knobs import Knobs
from setpoint_tuner.forecast import Check, Figures, Kind
from setpoint_tuner.slo import Slo, Target
from setpoint_tuner.twin.calibration import Measurements, Slice
from setpoint_tuner.twin.capacity import capacity, closed_loop_worth
from setpoint_tuner.twin.cost import Clock, CostModel
from setpoint_tuner.twin.drafting import UNMEASURED, Drafting
from setpoint_tuner.twin.fitting import TILES, fit, tile_chances
from setpoint_tuner.twin.replay import Replay, Replayer
from setpoint_tuner.twin.traffic import Traffic

WORLD_REQUESTS, _MOST_WORLD_REQUESTS = 2400, 12000  # 120 of them lie past a p95
MOST_ENGINES = 4  # in a world. More would share their bursts little better.
_DRIFT_UNTIL_MEASURED, _SLICES_TO_MEASURE = 0.05, 6
_LATEST_SLICES, _ANOTHER_SPELL, _HALF_LIFE_SECONDS = 7, 1.25, 180
_CHECKS_FOR_WIDTH, _MOST_DRIFT = 5, 0.3
_NO_CAPACITY = 0.1  # of what one client alone would get: a replica that must idle so much serves nobody
_PRECISION = 1.011  # two halvings of the first stride that `capacity` takes


@dataclass(frozen=True)
class Speed:
    """Of the machine, as how many times longer than the cost model its steps take."""

    usual: float = 1.0
    drift: float = _DRIFT_UNTIL_MEASURED  # the deviation of its logarithm

    @classmethod
    def of(cls, slices: Sequence[Slice], checks: Sequence[Check] = ()) -> Self:
        """A spell at another speed is forgotten once it has passed. The checks' errors widen the worlds."""
        if not slices:
            return cls()
        logs, starts = np.log([each.slowness for each in slices]), np.array([each.start for each in slices])
        latest = np.quantile(logs[-_LATEST_SLICES:], 0.5, method="lower")
        is_alike = np.abs(logs - latest) < math.log(_ANOTHER_SPELL)
        logs, ages = logs[is_alike], starts.max() - starts[is_alike]
        usual = float(np.average(logs, weights=0.5 ** np.minimum(50, ages / _HALF_LIFE_SECONDS)))
        # What one slice shares with the next is drift. The rest is noise, which replays allow for.
        shared = max(0.0, float((logs - usual)[1:] @ (logs - usual)[:-1]))
        drift = math.sqrt((shared + _SLICES_TO_MEASURE * cls.drift**2) / (len(logs) + _SLICES_TO_MEASURE))
        errors = [abs(math.log(each.slowness)) for each in checks[-_CHECKS_FOR_WIDTH:] if each.slowness]
        scored = median(errors or [0]) / NormalDist().inv_cdf(0.75)
        return cls(math.exp(usual), min(max(drift, scored), _MOST_DRIFT))

    def spread(self, count: int) -> list[float]:
        """Slowest first, since that is where a setting most often fails."""
        deviations = (NormalDist().inv_cdf(1 - (index + 0.5) / count) for index in range(count))
        return [self.usual * math.exp(each * self.drift) for each in deviations]


class World:
    """Loads and capacities are in output tokens a second, for each engine."""

    def __init__(
        self,
        config: SchedulerConfig,
        cost: Clock,
        traffic: Traffic,
        slo: Slo,
        drafting: Drafting = UNMEASURED,
        engines: int = 1,
    ) -> None:
        self.config, self.traffic, self.slo = config, traffic, slo
        self.replayer = Replayer(config, cost, traffic, drafting, engines)
        self._worth: dict[Knobs, float] = {}
        self._ceiling: dict[Knobs, float] = {}

    def at(self, knobs: Knobs, load: float) -> Replay:
        """A closed loop sets its own load."""
        return self.replayer.replay(
            knobs, self.slo, load=None if self.traffic.clients else max(load, self._least)
        )

    def figures_at(self, knobs: Knobs, load: float) -> Figures:
        replay = self.at(knobs, load)
        return Figures.of(replay.tokens_per_second, replay.seconds if replay.keeps_up else {}, Kind.PREDICTED)

    def worth(self, knobs: Knobs, near: float = 0) -> float:
        """The objective: capacity at the SLO or, below any that is of use, the least violation."""
        if knobs not in self._worth:
            self._worth[knobs] = self._measure(knobs, near)
        return self._worth[knobs]

    @property
    def best_worth(self) -> float:
        """Of the settings so far."""
        return max(self._worth.values(), default=0)

    def capacity(self, knobs: Knobs) -> float:
        """As `worth`, but 0 where that only ranks."""
        worth = self.worth(knobs)
        return worth * (self.at(knobs, 0).meets(self.slo) if self.traffic.clients else worth > self._least)

    def ceiling(self, knobs: Knobs) -> float:
        """The most that it keeps up with, whatever the latency."""
        if knobs not in self._ceiling:
            full = self.replayer.replay(knobs, self.slo, clients=self.config.seats(knobs) + 1)
            self._ceiling[knobs] = full.tokens_per_second
        return self._ceiling[knobs]

    def concurrency(self, knobs: Knobs) -> int:
        """The most clients that it serves within the SLO, each of which always has a request open."""

        def misses(clients: int) -> bool:
            return not self.replayer.replay(knobs, self.slo, clients=clients, give_up=True).meets(self.slo)

        return bisect_left(range(1, self.config.seats(knobs) + 1), True, key=misses)

    def missed_alone(self, knobs: Knobs) -> set[Target]:
        """The targets that a request misses even with the engine to itself."""
        return (
            self.replayer.replay(knobs, self.slo, clients=1).missed(self.slo) if self.slo.targets else set()
        )

    @cached_property
    def _least(self) -> float:
        seconds, prompt = self.replayer.clock.seconds, float(self.traffic.rows["prompt"].mean())
        output = self.traffic.output_tokens / len(self.traffic)
        alone = seconds(prompt, 0, 1, prompt**2 / 2, 0) + output * seconds(0, 1, 1, 0, prompt)
        return _NO_CAPACITY * output / alone / self.config.pipeline_stages

    def _measure(self, knobs: Knobs, near: float) -> float:
        if self.traffic.clients:
            return max(closed_loop_worth(self.at(knobs, 0), self.slo), 1e-9)
        found = capacity(self.replayer, knobs, self.slo, near=near, precision=_PRECISION, least=self._least)
        if found > self._least:
            return found
        return self._least / min(max(1.0, self.at(knobs, 0).strain(self.slo)), 1e9)


@dataclass(frozen=True)
class Twin:
    """All that is known of a deployment, to draw worlds from."""

    config: SchedulerConfig
    costs: Sequence[CostModel]  # each could be the true one
    speed: Speed
    traffic: Traffic  # of all the replicas
    replicas: int = 1
    drafting: Drafting = UNMEASURED

    def worlds(self, count: int, slo: Slo, seed: int, engines: int = MOST_ENGINES) -> list[World]:
        rng = np.random.default_rng(seed)
        engines = 1 if self.traffic.clients else min(engines, self.replicas)
        size = min(max(WORLD_REQUESTS, round(30 / slo.allowance)), _MOST_WORLD_REQUESTS)
        return [
            World(
                self.config,
                self.costs[index % len(self.costs)].slowed(slowness),
                self.traffic.resampled(rng, size, engines / self.replicas),
                slo,
                self.drafting.resampled(rng),
                engines,
            )
            for index, slowness in enumerate(self.speed.spread(count))
        ]


def resampled_costs(
    measured: Measurements, count: int, seed: int, *, is_hopeful: bool = False
) -> list[CostModel]:
    rng, share = np.random.default_rng(seed), measured.cost.expert_share
    tiles = rng.choice(TILES, count, p=tile_chances(measured.timings, measured.prompt_steps, share))
    fits = (
        fit(
            [*measured.timings, *measured.prior.resampled(rng)],
            expert_share=share,
            tile=tile,
            resample=rng,
            is_hopeful=is_hopeful,
        )
        for tile in tiles.tolist()
    )
    return [replace(each, noise=measured.cost.noise) for each in fits]


def worths(worlds: Sequence[World], knobs: Knobs) -> Iterator[float]:
    """Lazy. Each is looked for first where it stood, in the world before, to the best setting there."""
    found, ratio = 0.0, 1.0
    for world in worlds:
        best = world.best_worth
        found = world.worth(knobs, ratio * best or found)
        ratio = found / best if best else 1
        yield found


def capacities(worlds: Sequence[World], knobs: Knobs) -> list[float]:
    return [world.capacity(knobs) for world, _ in zip(worlds, worths(worlds, knobs), strict=True)]


def typical(worlds: Sequence[World]) -> World:
    return worlds[len(worlds) // 2]
