"""Runs a workload through simulated engines at one load, and says what its clients would see.

The workload is replayed in a loop. Once the engines have filled, exactly one lap is measured, so that
neither an empty start nor an emptying end flatters a setting.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from setpoint_engine.core.config import SchedulerConfig
from setpoint_engine.core.errors import SettingError
from setpoint_engine.core.knobs import Knobs
from setpoint_tuner.slo import Slo, Target
from setpoint_tuner.twin import compiled
from setpoint_tuner.twin.cost import Clock
from setpoint_tuner.twin.drafting import UNMEASURED, Drafting
from setpoint_tuner.twin.traffic import Traffic
from setpoint_tuner.workload import Workload

_BACKLOG_TOLERATED = 0.03  # of a lap's requests
_ANY_NUMBER = 1 << 60


@dataclass(frozen=True)
class Replay:
    tokens_per_second: float  # of each engine
    seconds: Mapping[Target, float]  # each at the SLO's percentile
    keeps_up: bool = True
    preemptions: int = 0
    mean_seconds: Mapping[Target, float] = field(default_factory=dict)
    missed_share: float = 1.0  # at the target that most requests, or gaps, miss
    hit_rate: float = 0.0  # the share of the prompts' tokens that came from the prefix cache

    def strain(self, slo: Slo) -> float:
        """The worst percentile, as a share of its target."""
        return max(
            (self.seconds.get(target, math.inf) / limit for target, limit in slo.targets.items()), default=0
        )

    def missed(self, slo: Slo) -> set[Target]:
        return {target for target, limit in slo.targets.items() if self.seconds.get(target, math.inf) > limit}

    def meets(self, slo: Slo) -> bool:
        return self.keeps_up and self.strain(slo) <= 1


_REFUSED = Replay(0.0, {}, keeps_up=False)  # the knobs leave too little memory


class Replayer:
    """Several `engines` share the workload as the gateway would route it. Loads are for each of them."""

    def __init__(
        self,
        config: SchedulerConfig,
        clock: Clock,
        workload: Workload | Traffic,
        drafting: Drafting = UNMEASURED,
        engines: int = 1,
    ) -> None:
        self.config, self.clock, self.drafting, self.engines = config, clock, drafting, engines
        self.traffic = workload if isinstance(workload, Traffic) else Traffic.of(workload)
        self.work = 0  # in simulated steps, so far
        rows = self.traffic.rows
        self._costs = compiled.Costs(clock, drafting)
        self._longest = int((rows["prompt"] + rows["output"]).max())
        self._filling_steps = int(np.percentile(rows["output"], 95))

    def replay(
        self,
        knobs: Knobs,
        slo: Slo,
        *,
        load: float | None = None,
        clients: int | None = None,
        give_up: bool = False,
    ) -> Replay:
        """At `load` output tokens a second, or with so many `clients`. By default, as the workload came."""
        clients = clients or (None if load else self.traffic.clients)
        return self._described(knobs, slo, self._run(slo, load, clients, gives_up=give_up))

    def once(self, knobs: Knobs, slo: Slo) -> Replay:
        """Each request once, into an empty engine. One that waits for room is timed from then."""
        return self._described(knobs, slo, self._run(slo, None, self.traffic.clients, is_once=True))

    def holds(self, knobs: Knobs, slo: Slo, load: float) -> bool:
        """As `replay(...).meets(slo)`, but quicker, since no percentile is worked out."""
        run, result = self._run(slo, load, None, gives_up=True), compiled.Result()
        return (
            self._simulate(knobs, run, result) and _keeps_up(run, result) and _missed(result) <= slo.allowance
        )

    def _run(self, slo: Slo, load: float | None, clients: int | None, **flags: bool) -> compiled.Run:
        traffic = self.traffic
        return compiled.Run(
            rows=traffic.rows.ctypes.data,
            spans=traffic.spans.ctypes.data,
            row_count=len(traffic),
            engines=1 if clients else self.engines,
            most_open=clients or _ANY_NUMBER,
            stretch=0 if clients else traffic.tokens_per_second / (load * self.engines) if load else 1,
            filling_steps=self._filling_steps,
            allowance=slo.allowance,
            limits=tuple(slo.targets.get(target, math.inf) for target in Target),
            **flags,
        )

    def _simulate(self, knobs: Knobs, run: compiled.Run, result: compiled.Result) -> bool:
        """False if the engine would refuse these knobs, or a request under them."""
        try:
            self.config.check(knobs)
        except SettingError:
            return False
        if self.config.longest_request(knobs) < self._longest:
            return False
        compiled.replay(compiled.Settings(self.config, knobs), self._costs, run, result)
        self.work += result.work
        return True

    def _described(self, knobs: Knobs, slo: Slo, run: compiled.Run) -> Replay:
        histograms = np.empty((len(Target), compiled.BINS))
        result = compiled.Result(histograms=histograms.ctypes.data)
        if not self._simulate(knobs, run, result):
            return _REFUSED
        keeps_up = _keeps_up(run, result)
        served = run.row_count if run.is_once else result.sent - (0 if keeps_up else result.backlog)
        tokens = self.traffic.output_tokens * served / run.row_count
        latencies, first_tokens, gaps = histograms
        means = np.divide(result.total_seconds, np.maximum(1, result.samples)).tolist()
        return Replay(
            tokens / max(1e-9, result.seconds) / run.engines,
            {
                Target.LATENCY: _percentile(latencies, slo.percentile),
                Target.FIRST_TOKEN: _percentile(first_tokens, slo.percentile),
                Target.INTER_TOKEN: _percentile(gaps, slo.percentile, self.clock.noise) if gaps.any() else 0,
            },
            keeps_up,
            result.preemptions,
            dict(zip(Target, means, strict=True)),
            _missed(result),
            result.cached_tokens / max(1, result.prompt_tokens),
        )


def _keeps_up(run: compiled.Run, result: compiled.Result) -> bool:
    return not result.was_cut_short and result.backlog <= 2 + _BACKLOG_TOLERATED * run.row_count


def _missed(result: compiled.Result) -> float:
    return float(max(bad / max(1, total) for bad, total in zip(result.misses, result.samples, strict=True)))


def _percentile(histogram: NDArray[np.float64], percentile: float, noise: float = 0) -> float:
    """Steps of one shape vary, so a histogram of gaps is blurred by that `noise`."""
    if not len(used := np.flatnonzero(histogram)):
        return math.inf
    deviation = max(min(noise, 1) / compiled.BIN_WIDTH, 0.1)
    reach = math.ceil(3.5 * deviation)
    blur = np.exp(-0.5 * (np.arange(-reach, reach + 1) / deviation) ** 2)
    cumulative = np.convolve(histogram[used[0] : used[-1] + 1], blur).cumsum()
    index = used[0] - reach + np.searchsorted(cumulative, cumulative[-1] * percentile / 100)
    return compiled.SHORTEST_SECONDS * math.exp(index * compiled.BIN_WIDTH - noise**2 / 2)
