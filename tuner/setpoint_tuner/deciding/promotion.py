"""The one rule, and the questions that the twin answers by it. Each is a pure function, and takes seconds."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from statistics import fmean, median

import numpy as np

from setpoint_engine.core.config import SchedulerConfig
from setpoint_engine.core.knobs import Knobs
from setpoint_tuner.deciding.search import Problem, out_of_reach, search, trust_region
from setpoint_tuner.forecast import Explanation, Figures, Gain, Prediction, rounded
from setpoint_tuner.policy import Mode, Policy
from setpoint_tuner.slo import Slo, Target
from setpoint_tuner.state import ActiveTrial, FinishedTrial
from setpoint_tuner.twin.calibration import Measurements, Slice
from setpoint_tuner.twin.explaining import explain, gain_over_spec
from setpoint_tuner.twin.fitting import largest_measured
from setpoint_tuner.twin.worlds import WORLD_REQUESTS, Speed, World, draw, resampled_costs, worths
from setpoint_tuner.workload import Workload

LEAST_GAIN = 1.02  # 1 + δ: less is within the twin's own error, which no spread of worlds shows
_DOUBT = 0.05  # of the lower bound
SEARCH_WORLDS, _JUDGING_WORLDS = 4, 8  # a search tries dozens of settings, and the rule only two


@dataclass(frozen=True)
class Comparison:
    gain: float
    lower_bound: float
    capacity: float  # the candidate's
    from_none: bool  # the present setting has no capacity, so a ratio would mean nothing to a reader

    def __str__(self) -> str:
        if not self.from_none:
            return f"{self.gain:.3g} times the capacity, and at least {self.lower_bound:.3g}"
        if self.capacity:
            return f"{self.capacity:g} tokens/s within the SLO"
        return f"{'a smaller' if self.passes else 'no smaller a'} miss of the SLO"

    @property
    def passes(self) -> bool:
        return self.lower_bound > LEAST_GAIN


def compare(worlds: Sequence[World], present: Knobs, candidate: Knobs, slower_by: float = 1.0) -> Comparison:
    """The candidate's capacity over the present setting's, bounded by a Bayesian bootstrap of the worlds."""
    before = worths(worlds, present)
    slowed = [world.slowed(slower_by) for world in worlds]
    after = worths(slowed, candidate, near=before)
    weights = np.random.default_rng(0).exponential(size=(2000, len(worlds)))
    lower_bound = np.quantile((weights @ after) / (weights @ before), _DOUBT)
    capacity = fmean(world.capacity(candidate) for world in slowed)
    from_none = not all(world.capacity(present) for world in worlds)
    return Comparison(rounded(sum(after) / sum(before)), rounded(lower_bound), rounded(capacity), from_none)


@dataclass(frozen=True)
class Question:
    """All that the twin is told."""

    config: SchedulerConfig
    policy: Policy
    present: Knobs
    workload: Workload  # of one replica
    replicas: int
    measurements: Measurements
    now: float
    lessons: Sequence[FinishedTrial] = ()
    trial: ActiveTrial | None = None

    @property
    def speed(self) -> Speed:
        return Speed.of([each for each in self.measurements.slices if not self.is_on_trial(each)])

    def is_on_trial(self, piece: Slice) -> bool:
        if not (trial := self.trial) or piece.replica != trial.replica or piece.start < trial.started:
            return False
        return not (trial.showing and trial.showing.in_control and piece.start >= trial.showing.ended)

    def likeliest_world(self) -> World:
        cost = self.measurements.cost.slowed(self.speed.usual)
        is_short = len(self.workload.requests) < WORLD_REQUESTS
        workload = self.workload.reshuffled(0, at_least=WORLD_REQUESTS) if is_short else self.workload
        return World(self.config, cost, workload, self.policy.slo, self.measurements.drafting)

    def worlds(self, count: int, slo: Slo) -> list[World]:
        seed = int(self.now) * _JUDGING_WORLDS + count
        costs = resampled_costs(self.measurements, count, seed)
        return draw(self.config, costs, self.speed, self.workload, slo, seed, self.measurements.drafting)


@dataclass(frozen=True)
class Findings:
    """With no `candidate`, nothing is worth a live trial."""

    out_of_reach: list[Target]
    candidate: Knobs | None = None
    prediction: Prediction | None = None
    gain: Gain | None = None
    explanation: Explanation | None = None


def find(question: Question) -> Findings:
    policy, present, likeliest = question.policy, question.present, question.likeliest_world()
    hopeless = out_of_reach(likeliest, policy, present)
    slo = policy.slo.without(hopeless)
    region = trust_region(present, policy, question.lessons, largest_measured(question.measurements.timings))
    problem = Problem(question.worlds(SEARCH_WORLDS, slo), policy, present, region, question.lessons)
    best = search(problem, seed=int(question.now) % 2**32)

    findings = Findings(hopeless)
    if present != policy.start:
        gain = gain_over_spec(problem.worlds, policy, present, question.replicas, question.now)
        findings = replace(findings, gain=gain)
    # In new worlds, since a winner was partly lucky in the old.
    if (
        best != present
        and (comparison := compare(question.worlds(_JUDGING_WORLDS, slo), present, best)).passes
    ):
        today = likeliest.replayer.replay(best, slo)
        prediction = Prediction(
            gain=comparison.gain,
            capacity=comparison.capacity,
            at_this_load=Figures.of(today.tokens_per_second, today.seconds),
            leaves_out=hopeless or None,
            from_none=comparison.from_none or None,
        )
        findings = replace(findings, candidate=best, prediction=prediction)
        if policy.mode is Mode.APPLY:
            return findings  # there will be another search to explain
    world = problem.worlds[SEARCH_WORLDS // 2]
    return replace(findings, explanation=explain(world, policy, findings.candidate or present))


@dataclass(frozen=True)
class Review:
    comparison: Comparison
    slower_by: float  # than its control, beyond what the shapes of its steps and drift explain


def review(question: Question) -> Review:
    """The rule again, now that the worlds have seen a trial's steps."""
    assert question.trial
    slices, prediction = question.measurements.slices, question.trial.prediction
    on_trial = [each.slowness for each in slices if question.is_on_trial(each)]
    latest_control = [each.slowness for each in slices if not question.is_on_trial(each)][-1:]
    slower_by = max(1.0, median(on_trial or [0]) / max([question.speed.slowest, *latest_control]))
    slo = question.policy.slo.without((prediction and prediction.leaves_out) or ())
    worlds = question.worlds(_JUDGING_WORLDS, slo)
    return Review(compare(worlds, question.present, question.trial.knobs, slower_by), slower_by)
