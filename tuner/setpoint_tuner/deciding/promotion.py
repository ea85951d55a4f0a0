"""The one rule, and the three questions that the twin answers. Each is a pure function, and takes seconds."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from statistics import fmean, median

from setpoint_engine.core.config import SchedulerConfig
from setpoint_engine.core.knobs import Knobs
from setpoint_tuner.deciding.search import (
    WORLDS,
    Problem,
    low_quantile,
    out_of_reach,
    region_within,
    search,
    trust_region,
)
from setpoint_tuner.forecast import (
    Check,
    Explanation,
    Forecast,
    Gain,
    Prediction,
    Range,
    latency_error,
    rounded,
)
from setpoint_tuner.policy import Mode, Policy
from setpoint_tuner.slo import Slo, Target
from setpoint_tuner.state import FinishedTrial, Stage, TunerState
from setpoint_tuner.twin.calibration import Measurements, Slice
from setpoint_tuner.twin.explaining import costs_of, explain, gain_over_spec, gains_on_the_way
from setpoint_tuner.twin.fitting import largest_measured
from setpoint_tuner.twin.scoring import Fit, Stretch, score
from setpoint_tuner.twin.traffic import Traffic
from setpoint_tuner.twin.worlds import Speed, Twin, World, capacities, resampled_costs, typical, worths

LEAST_GAIN = 1.02  # less is within the twin's own error, which no spread of worlds shows
_JUDGING_WORLDS = 12  # a search tries a hundred settings, and the rule only two
_SIZING_WORLDS = 4
_ROOMY = 64  # times the present knobs
_CHECKS_KEPT = 12


@dataclass(frozen=True)
class Comparison:
    gain: Range
    passes: bool
    capacity: Range  # the candidate's
    from_none: bool  # the present setting has no capacity, so a ratio would mean nothing to a reader


def compare(
    before: Sequence[World], present: Knobs, candidate: Knobs, after: Sequence[World] = ()
) -> Comparison:
    """The rule: it must gain on average, and in the worse worlds. `after` are the same worlds, slowed.

    It needn't gain in most of them: a step back from a cliff costs a little wherever the cliff isn't reached.
    """
    old, new = list(worths(before, present)), list(worths(after or before, candidate))
    gain = Range.of_ratios(new, old)
    passes = min(gain.mean, low_quantile(new) / low_quantile(old)) > LEAST_GAIN
    capacity = Range.of(capacities(after or before, candidate))
    return Comparison(gain, passes, capacity, not all(capacities(before, present)))


@dataclass(frozen=True)
class Question:
    """All that the twin is told. Loads are in output tokens a second, for each replica."""

    config: SchedulerConfig
    policy: Policy
    state: TunerState
    traffic: Traffic
    measurements: Measurements
    now: float
    replicas: int = 1
    tokens_per_request: float = 1
    load: float = 0
    load_to_keep_up_with: float = 0
    is_missed: bool = False
    lessons: Sequence[FinishedTrial] = ()
    last_fit: Fit | None = None
    stretches: Sequence[Stretch] = ()  # that came after that fit

    @cached_property
    def check(self) -> Check | None:
        fit = self.last_fit
        check = score(fit, self.stretches, self.config, self.policy.slo, self.now) if fit else None
        return check and check.model_copy(update={"during_miss": self.is_missed or None})

    @cached_property
    def checks(self) -> list[Check]:
        earlier = self.state.forecast.checks if self.state.forecast else []
        return [*earlier, *filter(None, [self.check])][-_CHECKS_KEPT:]

    @cached_property
    def twin(self) -> Twin:
        measured = self.measurements
        speed = Speed.of([each for each in measured.slices if not self.is_on_trial(each)], self.checks)
        costs = resampled_costs(measured, _JUDGING_WORLDS, self.seed)
        return Twin(self.config, costs, speed, self.traffic, self.replicas, measured.drafting)

    @cached_property
    def hopeful_twin(self) -> Twin:
        """Larger steps than any seen cost no more for each token. Only a trial can show otherwise."""
        costs = resampled_costs(self.measurements, _JUDGING_WORLDS, self.seed, is_hopeful=True)
        return replace(self.twin, costs=costs)

    @property
    def fit(self) -> Fit:
        return Fit(self.now, self.measurements.cost.slowed(self.twin.speed.usual), self.measurements.drafting)

    @property
    def seed(self) -> int:
        return int(self.now) % 2**31

    def is_on_trial(self, piece: Slice) -> bool:
        if not (trial := self.state.trial) or piece.replica != trial.replica or piece.start < trial.started:
            return False
        return not (trial.stage is Stage.CONTROL and piece.start >= trial.stage_since)

    def judging_worlds(self, slo: Slo) -> list[World]:
        """Other ones than a search's, since its winner was partly lucky in those."""
        return self.twin.worlds(_JUDGING_WORLDS, slo, self.seed + 1)


@dataclass(frozen=True)
class Outlook:
    forecast: Forecast
    fit: Fit
    gain: Gain | None = None
    gains: dict[int, Range] = field(default_factory=dict)  # of the trials that make it up


def foresee(question: Question) -> Outlook:
    twin, knobs, policy, last = question.twin, question.state.knobs, question.policy, question.state.forecast
    (lone,) = replace(twin, replicas=1).worlds(1, policy.slo, question.seed)
    hopeless = lone.missed_alone(knobs)
    slo, is_closed = policy.slo.without(hopeless), bool(twin.traffic.clients)
    forecast = Forecast(
        time=question.now,
        requests=len(twin.traffic),
        burstiness=None if is_closed else round(twin.traffic.burstiness, 1),
        clients=twin.traffic.clients,
        replicas=twin.replicas,
        tokens_per_request=rounded(question.tokens_per_request),
        trusted=False,
        step_error=round(question.measurements.error, 3),
        latency_error=latency_error(question.checks),
        offered=rounded(question.load),
        out_of_reach=sorted(hopeless) or None,
        fall_back_at=None if is_closed else _fall_back_at(lone, knobs, policy.start),
        is_beyond_knobs=_is_beyond_knobs(question, lone) or None,
        checks=question.checks,
        explanation=last.explanation if last else None,
    )
    if not forecast.is_scored_well:
        return Outlook(forecast, question.fit)

    worlds, figures = question.judging_worlds(slo), dict[str, object](trusted=True)
    if not is_closed:
        figures["capacity_range"] = predicted = Range.of(capacities(worlds, knobs))
        figures["by_replicas"] = _by_replicas(question, slo, predicted.mean)
        figures["missed_more_without_one"] = _missed_more_without_one(question)
    if policy.is_attached:
        figures["concurrency"] = typical(worlds).concurrency(knobs)
    outlook = Outlook(forecast.model_copy(update=figures), question.fit)
    if knobs == policy.start or hopeless:
        return outlook
    gain = gain_over_spec(worlds, policy, knobs, question.load, twin.replicas, question.now)
    return replace(outlook, gain=gain, gains=gains_on_the_way(worlds, question.state.trials, knobs))


def _by_replicas(question: Question, slo: Slo, capacity: float) -> dict[int, float] | None:
    if not (question.policy.is_autoscaled and capacity):
        return None
    twin, found = question.twin, {}
    for replicas in {1, twin.replicas, 4 * twin.replicas}:
        worlds = replace(twin, replicas=replicas).worlds(_SIZING_WORLDS, slo, question.seed)
        found[replicas] = fmean(worths(worlds, question.state.knobs))
    return {size: rounded(capacity * found[size] / found[twin.replicas]) for size in sorted(found)}


def _missed_more_without_one(question: Question) -> float | None:
    twin, knobs, slo = question.twin, question.state.knobs, question.policy.slo
    if twin.replicas < 2 or not slo.targets:
        return None

    def missed(replicas: int) -> float:
        worlds = replace(twin, replicas=replicas).worlds(_SIZING_WORLDS, slo, question.seed)
        return fmean(each.at(knobs, question.load * twin.replicas / replicas).missed_share for each in worlds)

    return round(max(0, missed(twin.replicas - 1) - missed(twin.replicas)), 5)


def _is_beyond_knobs(question: Question, world: World) -> bool:
    if world.traffic.clients or question.state.settled_at:
        return False
    present = question.state.knobs
    region = region_within(present, question.policy, _ROOMY)
    roomy = question.policy.nearest({knob: region[knob][1] for knob in present})
    return question.load > max(map(world.ceiling, (present, roomy)))


def _fall_back_at(world: World, promoted: Knobs, start: Knobs) -> float | None:
    is_narrower = promoted != start and LEAST_GAIN * world.ceiling(promoted) < world.ceiling(start)
    return rounded(world.ceiling(promoted)) if is_narrower else None


@dataclass(frozen=True)
class Findings:
    """With no `candidate`, nothing is worth a live trial."""

    out_of_reach: list[Target]
    candidate: Knobs | None = None
    prediction: Prediction | None = None
    explanation: Explanation | None = None


def find(question: Question) -> Findings:
    policy, present, load = question.policy, question.state.knobs, question.load_to_keep_up_with
    (world,) = question.twin.worlds(1, policy.slo, question.seed, engines=1)
    hopeless = out_of_reach(world, policy, present)
    findings, problem = _search(question, hopeless)
    # With no target that waiting breaks, nothing is shed. Then no short gap is worth a queue without end.
    ceiling = world.ceiling(findings.candidate or present)
    if policy.slo.targets and not (policy.slo.waits or world.traffic.clients) and ceiling < question.load:
        rescue, _ = _search(question, list(policy.slo.targets))
        if rescue.candidate and world.ceiling(rescue.candidate) > load:
            findings = rescue
    findings = replace(findings, out_of_reach=hopeless)
    if findings.candidate and policy.mode is Mode.APPLY:
        return findings  # there will be another search to explain
    return replace(
        findings, explanation=explain(typical(problem.worlds), policy, findings.candidate or present)
    )


def _search(question: Question, left_out: list[Target]) -> tuple[Findings, Problem]:
    policy, present, slo = question.policy, question.state.knobs, question.policy.slo.without(left_out)
    largest = largest_measured(question.measurements.timings)
    region = trust_region(present, policy, question.lessons, largest)
    # One engine's share of the fleet ranks settings as the fleet would, in a fraction of the time.
    twin = question.hopeful_twin if policy.mode is Mode.APPLY else question.twin
    searched = twin.worlds(WORLDS, slo, question.seed, engines=1)
    problem = Problem(searched, policy, present, region, question.lessons, question.load_to_keep_up_with)
    if (best := search(problem, seed=question.seed)) == present:
        return Findings(left_out), problem
    worlds = question.judging_worlds(slo)
    comparison = compare(worlds, present, best)
    # A trial settles doubt, and faces the rule afterwards. A recommendation is never tried.
    is_worth_trying = comparison.gain.mean > LEAST_GAIN
    if not is_worth_trying and policy.mode is Mode.APPLY and best.max_num_batched_tokens > largest:
        hopeful = question.hopeful_twin.worlds(_JUDGING_WORLDS, slo, question.seed + 1)
        is_worth_trying = compare(hopeful, present, best).passes  # hope and doubt together are too little
        comparison = compare([*hopeful, *worlds], present, best)  # what is predicted allows for both
    if not (is_worth_trying if policy.mode is Mode.APPLY else comparison.passes):
        return Findings(left_out), problem
    prediction = Prediction(
        gain=comparison.gain.mean,
        gain_range=None if comparison.from_none else comparison.gain,
        capacity=comparison.capacity.mean,
        capacity_range=comparison.capacity,
        at_this_load=typical(worlds).figures_at(best, question.load),
        costs=costs_of(typical(worlds), present, best, question.load),
        leaves_out=left_out or None,
        from_none=comparison.from_none or None,
    )
    return Findings(left_out, best, prediction), problem


@dataclass(frozen=True)
class Review:
    comparison: Comparison
    slower_by: float  # than its control, beyond what the shapes of its steps and drift explain
    check: Check | None  # of the twin on its requests, before it was fitted to them
    fit: Fit


def review(question: Question) -> Review:
    """The rule again, now that the worlds have seen a trial's steps."""
    trial, twin, slices = question.state.trial, question.twin, question.measurements.slices
    assert trial
    on_trial = [each.slowness for each in slices if question.is_on_trial(each)]
    latest_control = [each.slowness for each in slices if not question.is_on_trial(each)][-1:]
    slower_by = max(
        1.0, median(on_trial or [0]) / max([*twin.speed.spread(_JUDGING_WORLDS), *latest_control])
    )
    slo = question.policy.slo.without((trial.prediction and trial.prediction.leaves_out) or ())
    slowed = replace(twin, speed=replace(twin.speed, usual=twin.speed.usual * slower_by))
    before, after = (each.worlds(_JUDGING_WORLDS, slo, question.seed) for each in (twin, slowed))
    return Review(
        compare(before, question.state.knobs, trial.knobs, after), slower_by, question.check, question.fit
    )
