"""The tuner's search before anything is deployed: knobs, replicas and cost for a trace."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from setpoint_engine.core.config import SchedulerConfig
from setpoint_engine.core.knobs import Knob, Knobs
from setpoint_tuner.forecast import cost_of_a_million, rounded
from setpoint_tuner.policy import Policy
from setpoint_tuner.profiles import Profile
from setpoint_tuner.slo import Slo, Target
from setpoint_tuner.stored import Stored, StoredKnobs
from setpoint_tuner.traces import Trace
from setpoint_tuner.twin.capacity import capacity
from setpoint_tuner.twin.questions import FEWEST_REPLAYED, REACH, as_figures, with_margin, without
from setpoint_tuner.twin.replay import Replayer
from setpoint_tuner.twin.search import Problem, out_of_reach, search
from setpoint_tuner.workload import Workload

_SEARCHED, _MEASURED = 1000, 3000  # requests
_PEAK_SECONDS, _SHORTEST_PEAK_SECONDS = 300, 10
_PROFILE_ERROR = 0.05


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
        replayer = self._replayer(busy, _SEARCHED)
        ceilings = dict.fromkeys((Knob.BUDGET, Knob.CHUNK), REACH * float(profile.largest_step))
        ceilings[Knob.SEQUENCES] = REACH * profile.most_decodes
        problem = Problem(replayer, self.config, self.policy, start, ceilings)

        hopeless = out_of_reach(problem, self.policy.slo)
        slo = without(self.policy.slo, hopeless)
        to_beat = capacity(replayer, start, slo)
        careful, second = (
            with_margin(slo, _PROFILE_ERROR),
            Replayer(self.config, profile.cost, replayer.workload.reshuffled(1)),
        )
        found = search(
            problem, careful, to_beat, settings=settings, seed=0, second_window=second, on_setting=on_setting
        )

        # On more of the trace than was searched, since a winner is partly lucky in its window.
        replayer, peak = self._replayer(busy, _MEASURED), _peak(whole)
        first = self._measure(replayer, start, slo, to_beat, peak)
        best = (
            first if found.knobs == start else self._measure(replayer, found.knobs, slo, found.capacity, peak)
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
            notes=[*trace.notes, *self._cautions(best.knobs, whole)],
        )

    def _replayer(self, whole: Workload, size: int) -> Replayer:
        is_short = len(whole.requests) < FEWEST_REPLAYED
        workload = whole.reshuffled(0, at_least=FEWEST_REPLAYED) if is_short else whole.excerpt(size)
        return Replayer(self.config, self.profile.cost, workload)

    def _measure(self, replayer: Replayer, knobs: Knobs, slo: Slo, near: float, peak: float) -> Setting:
        if not (most := capacity(replayer, knobs, slo, near=near)):
            return Setting(knobs=knobs, tokens_per_second=0)
        replicas, price = math.ceil(peak / most), self.policy.hourly_price
        return Setting(
            knobs=knobs,
            tokens_per_second=rounded(most),
            seconds=as_figures(replayer.replay(knobs, slo, load=most)).seconds,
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
        if len(whole.requests) < FEWEST_REPLAYED:
            cautions.append(
                f"With under {FEWEST_REPLAYED} requests, the trace says little about a percentile."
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
