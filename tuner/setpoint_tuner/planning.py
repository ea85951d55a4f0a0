"""The tuner's search before anything is deployed: knobs, replicas and cost for a trace."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Self

import numpy as np

from setpoint_engine.core.config import SchedulerConfig
from setpoint_engine.core.knobs import Knob, Knobs
from setpoint_tuner.deciding.search import WORLDS, Problem, Region, out_of_reach, region_within, search
from setpoint_tuner.forecast import Figures, cost_of_a_million, rounded
from setpoint_tuner.policy import Policy
from setpoint_tuner.profiles import EstimateRange, Profile
from setpoint_tuner.slo import Slo, Target
from setpoint_tuner.stored import Stored, StoredKnobs
from setpoint_tuner.traces import Trace
from setpoint_tuner.twin.capacity import capacity
from setpoint_tuner.twin.replay import Replayer
from setpoint_tuner.twin.traffic import Traffic
from setpoint_tuner.twin.worlds import Speed, Twin
from setpoint_tuner.workload import Workload

_FEWEST_REPLAYED, _MEASURED = 300, 3000  # requests
_PEAK_SECONDS, _SHORTEST_PEAK_SECONDS = 300, 10
_PROFILE_ERROR = 0.03  # as a drift, so that the slowest world is about 5% slower
NO_TARGET = "spec.slo sets no target, so the figures are the most that a replica keeps up with."
_PAST_PROFILE = 8  # times the largest step measured


class Setting(Stored):
    knobs: StoredKnobs
    tokens_per_second: float  # output tokens, on one replica, at the SLO
    seconds: dict[Target, float] = {}  # each percentile at that load
    replicas: int | None = None  # for the trace's peak; None if no number would do
    cost_per_hour: float | None = None
    cost_per_million_tokens: float | None = None  # on a replica that is kept full


class StoredRange(Stored):
    median: float
    upper_quartile: float

    @property
    def in_words(self) -> str:
        return (
            f"On real runs of this kind of model, half of such estimates were within {self.median:.0%}, and"
            f" three in four within {self.upper_quartile:.0%}. Replicas include that margin."
        )

    @classmethod
    def of(cls, error: EstimateRange) -> Self:
        return cls(median=error.median, upper_quartile=error.upper_quartile)


class Plan(Stored):
    simulated: bool  # the profile wasn't measured on this project's engine
    profile: str
    requests: int
    skipped: int
    skipped_because: dict[str, int]
    peak_tokens_per_second: float
    start: Setting
    best: Setting
    out_of_reach: list[Target]  # left out of both settings' figures
    notes: list[str]
    error: StoredRange | None = None  # of an estimated profile. Replicas allow for its upper quartile.


@dataclass(frozen=True)
class Demand:
    """What a plan needs of a trace."""

    busy: Traffic
    sample: Traffic  # what the settings are measured on
    peak: float  # output tokens a second
    requests: int
    skipped: dict[str, int]
    notes: list[str]

    @classmethod
    def of(cls, trace: Trace, longest: int, scale: float = 1) -> Self:
        trace = trace.within(longest)
        whole, notes = Workload(trace.requests), trace.cautions
        busy = whole.without_lulls()
        if len(whole.requests) < _FEWEST_REPLAYED:
            sample = busy.reshuffled(0, at_least=_FEWEST_REPLAYED)
            notes.append(f"With under {_FEWEST_REPLAYED} requests, the trace says little about a percentile.")
        else:
            sample = busy.excerpt(_MEASURED)
        if whole.period < _PEAK_SECONDS and not trace.is_steady:
            notes.append(f"The trace covers {whole.period:.3g} s, and its rate is taken to go on.")
        peak = whole.tokens_per_second if trace.is_steady else _peak(whole)
        skipped = dict(sorted(trace.skipped.items()))
        return cls(Traffic.of(busy), Traffic.of(sample), scale * peak, len(whole.requests), skipped, notes)


@dataclass(frozen=True)
class Planner:
    profile: Profile
    config: SchedulerConfig
    policy: Policy
    worlds: int = WORLDS

    def plan(self, trace: Trace, settings: int, on_setting: Callable[[], None], scale: float = 1) -> Plan:
        self.config.check(self.policy.start)
        demand = Demand.of(trace, self.config.longest_request(self.policy.start), scale)
        return self.plan_for(demand, self.out_of_reach(demand), settings, on_setting)

    def out_of_reach(self, demand: Demand) -> list[Target]:
        (world,) = self._twin(demand).worlds(1, self.policy.slo, seed=0)
        return out_of_reach(world, self.policy, self.policy.start)

    def plan_for(
        self, demand: Demand, hopeless: list[Target], settings: int, on_setting: Callable[[], None]
    ) -> Plan:
        start, profile, slo = self.policy.start, self.profile, self.policy.slo.without(hopeless)
        worlds = self._twin(demand).worlds(self.worlds, slo, seed=0)
        problem = Problem(worlds, self.policy, start, self._region())
        found = search(problem, seed=0, settings=settings, on_setting=on_setting)

        # On more of the trace than was searched, since a winner is partly lucky in its window.
        measured = {
            knobs: self._measure(demand, knobs, slo, worlds[0].capacity(knobs)) for knobs in {start, found}
        }
        best = max(measured[start], measured[found], key=lambda setting: setting.tokens_per_second)
        return Plan(
            simulated=not profile.measured,
            profile=f"{profile.model} on {profile.hardware}",
            requests=demand.requests,
            skipped=sum(demand.skipped.values()),
            skipped_because=demand.skipped,
            peak_tokens_per_second=rounded(demand.peak),
            start=measured[start],
            best=best,
            out_of_reach=hopeless,
            notes=[*demand.notes, *self._cautions(best.knobs)],
            error=StoredRange.of(profile.error) if profile.error else None,
        )

    def replayer(self, demand: Demand) -> Replayer:
        return Replayer(self.config, self.profile.cost, demand.sample)

    def _twin(self, demand: Demand) -> Twin:
        error = self.profile.error
        speed = Speed(drift=error.median if error else _PROFILE_ERROR)
        return Twin(self.config, [self.profile.cost], speed, demand.busy)

    def _region(self) -> Region:
        """With no trial to follow, it is all that the profile can speak for."""
        profile, start = self.profile, self.policy.start
        tokens = _PAST_PROFILE * profile.largest_step
        highest = {
            Knob.SEQUENCES: _PAST_PROFILE * profile.most_decodes,
            Knob.BUDGET: tokens,
            Knob.CHUNK: tokens,
        }
        ends = region_within(start, self.policy, math.inf)
        return {
            knob: (low, max(low, min(high, highest.get(knob, high)))) for knob, (low, high) in ends.items()
        }

    def _measure(self, demand: Demand, knobs: Knobs, slo: Slo, near: float) -> Setting:
        replayer, error = self.replayer(demand), self.profile.error
        if not (most := capacity(replayer, knobs, slo, near=near)):
            return Setting(knobs=knobs, tokens_per_second=0)
        margin = 1 + error.upper_quartile if error else 1
        replicas, price = math.ceil(margin * demand.peak / most), self.policy.hourly_price
        return Setting(
            knobs=knobs,
            tokens_per_second=rounded(most),
            seconds=Figures.of(most, replayer.replay(knobs, slo, load=most).seconds).seconds,
            replicas=replicas,
            cost_per_hour=None if price is None else rounded(price * replicas),
            cost_per_million_tokens=cost_of_a_million(price, most),
        )

    def _cautions(self, best: Knobs) -> list[str]:
        profile, cautions = self.profile, []
        if best.max_num_seqs > profile.most_decodes or best.max_num_batched_tokens > profile.largest_step:
            cautions.append(
                f"The profile was measured up to {profile.most_decodes} sequences and {profile.largest_step} "
                "tokens in a step. Beyond those, its times are extrapolated."
            )
        if profile.error and profile.error.borrowed_from:
            cautions.append(borrowing(profile.hardware, profile.error.borrowed_from))
        if not self.policy.slo.targets:
            cautions.append(NO_TARGET)
        return cautions


def borrowing(hardware: str, measured: str) -> str:
    return f"{hardware} borrows the efficiencies of {measured}. Its error wasn't measured, and may be larger."


def _peak(workload: Workload) -> float:
    """Output tokens a second, asked for in the busiest five minutes."""
    if workload.period <= _PEAK_SECONDS:
        return workload.output_tokens / max(workload.period, _SHORTEST_PEAK_SECONDS)
    times = np.array([each.arrival for each in workload.requests])
    totals = np.cumsum([0, *(each.output_tokens for each in workload.requests)])
    return float((totals[np.searchsorted(times, times + _PEAK_SECONDS)] - totals[:-1]).max() / _PEAK_SECONDS)
