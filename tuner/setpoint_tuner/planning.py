"""The tuner's search before anything is deployed: knobs, replicas and cost for a trace."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from setpoint_engine.core.config import SchedulerConfig
from setpoint_engine.core.knobs import Knob, Knobs
from setpoint_tuner.deciding.search import WORLDS, Problem, Region, out_of_reach, region_within, search
from setpoint_tuner.forecast import Figures, cost_of_a_million, rounded
from setpoint_tuner.policy import Policy
from setpoint_tuner.profiles import Profile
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
_PAST_PROFILE = 8  # times the largest step measured


class Setting(Stored):
    knobs: StoredKnobs
    tokens_per_second: float  # output tokens, on one replica, at the SLO
    seconds: dict[Target, float] = {}  # each percentile at that load
    replicas: int | None = None  # for the trace's peak; None if no number would do
    cost_per_hour: float | None = None
    cost_per_million_tokens: float | None = None  # on a replica that is kept full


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


@dataclass(frozen=True)
class Planner:
    profile: Profile
    config: SchedulerConfig
    policy: Policy

    def plan(self, trace: Trace, settings: int, on_setting: Callable[[], None]) -> Plan:
        start, profile = self.policy.start, self.profile
        self.config.check(start)
        trace = trace.within(self.config.longest_request(start))
        whole = Workload(trace.requests)
        busy = whole.without_lulls()
        twin = Twin(self.config, [profile.cost], Speed(drift=_PROFILE_ERROR), Traffic.of(busy))
        hopeless = out_of_reach(twin.worlds(1, self.policy.slo, seed=0)[0], self.policy, start)
        slo = self.policy.slo.without(hopeless)
        worlds = twin.worlds(WORLDS, slo, seed=0)
        problem = Problem(worlds, self.policy, start, self._region())
        found = search(problem, seed=0, settings=settings, on_setting=on_setting)

        # On more of the trace than was searched, since a winner is partly lucky in its window.
        replayer, peak = self._replayer(busy), _peak(whole)
        first = self._measure(replayer, start, slo, worlds[0].capacity(start), peak)
        best = (
            first if found == start else self._measure(replayer, found, slo, worlds[0].capacity(found), peak)
        )
        best = max(first, best, key=lambda setting: setting.tokens_per_second)
        return Plan(
            simulated=not profile.measured,
            profile=f"{profile.model} on {profile.hardware}",
            requests=len(trace.requests),
            skipped=trace.skipped.total(),
            skipped_because=dict(sorted(trace.skipped.items())),
            peak_tokens_per_second=rounded(peak),
            start=first,
            best=best,
            out_of_reach=hopeless,
            notes=[*trace.cautions, *self._cautions(best.knobs, whole)],
        )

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

    def _replayer(self, whole: Workload) -> Replayer:
        is_short = len(whole.requests) < _FEWEST_REPLAYED
        workload = whole.reshuffled(0, at_least=_FEWEST_REPLAYED) if is_short else whole.excerpt(_MEASURED)
        return Replayer(self.config, self.profile.cost, workload)

    def _measure(self, replayer: Replayer, knobs: Knobs, slo: Slo, near: float, peak: float) -> Setting:
        if not (most := capacity(replayer, knobs, slo, near=near)):
            return Setting(knobs=knobs, tokens_per_second=0)
        replicas, price = math.ceil(peak / most), self.policy.hourly_price
        return Setting(
            knobs=knobs,
            tokens_per_second=rounded(most),
            seconds=Figures.of(most, replayer.replay(knobs, slo, load=most).seconds).seconds,
            replicas=replicas,
            cost_per_hour=None if price is None else rounded(price * replicas),
            cost_per_million_tokens=cost_of_a_million(price, most),
        )

    def _cautions(self, best: Knobs, whole: Workload) -> list[str]:
        profile, cautions = self.profile, []
        if best.max_num_seqs > profile.most_decodes or best.max_num_batched_tokens > profile.largest_step:
            cautions.append(
                f"The profile was measured up to {profile.most_decodes} sequences and {profile.largest_step} "
                "tokens in a step. Beyond those, its times are extrapolated."
            )
        if len(whole.requests) < _FEWEST_REPLAYED:
            cautions.append(
                f"With under {_FEWEST_REPLAYED} requests, the trace says little about a percentile."
            )
        if whole.period < _PEAK_SECONDS:
            cautions.append(f"The trace covers {whole.period:.3g} s, and its rate is taken to go on.")
        if not self.policy.slo.targets:
            cautions.append(
                "spec.slo sets no target, so the figures are the most that a replica keeps up with."
            )
        return cautions


def _peak(workload: Workload) -> float:
    """Output tokens a second, asked for in the busiest five minutes."""
    if workload.period <= _PEAK_SECONDS:
        return workload.output_tokens / max(workload.period, _SHORTEST_PEAK_SECONDS)
    times = np.array([each.arrival for each in workload.requests])
    totals = np.cumsum([0, *(each.output_tokens for each in workload.requests)])
    return float((totals[np.searchsorted(times, times + _PEAK_SECONDS)] - totals[:-1]).max() / _PEAK_SECONDS)
