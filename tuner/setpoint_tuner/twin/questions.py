"""What the control loop asks of the twin. Each answer is a pure function, and takes seconds."""

import math
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from setpoint_engine.core.config import SchedulerConfig
from setpoint_engine.core.knobs import Knob, Knobs
from setpoint_tuner.candidates import SMALLEST_GAIN, is_servable
from setpoint_tuner.forecast import Explanation, Figures, Prediction
from setpoint_tuner.policy import Mode, Policy
from setpoint_tuner.slo import Slo, Target
from setpoint_tuner.state import FinishedTrial
from setpoint_tuner.twin.capacity import capacity
from setpoint_tuner.twin.cost import CostModel
from setpoint_tuner.twin.fitting import Timing
from setpoint_tuner.twin.replay import Replay, Replayer
from setpoint_tuner.twin.search import Problem, out_of_reach, search
from setpoint_tuner.workload import Workload

_SETTINGS = 50
FEWEST_REPLAYED = 300  # a p95 of fewer is mostly chance
REACH = 8  # times the largest step seen
_SLACK, _MOST_MARGIN = 0.02, 0.25
_LAPS_TO_CONFIRM = 3
_WORTH_CONFIRMING, _PLAIN_GAIN, _MOST_GAIN = 1.015, 1.25, 100.0
_GAIN_PRECISION = 1.006
_DRIFT, _MOST_AT_STAKE = 0.03, 0.95
_LOWEST_BAR = 0.96  # of the present capacity: a margin that costs more shows knobs on the edge of a cliff
_MOST_GIVEN_UP = 0.25
_CURVE = (0.3, 0.65, 0.85, 1.0, 1.1)  # of capacity


@dataclass(frozen=True)
class Assessment:
    """How the present knobs should do."""

    now: Replay  # at the load that really arrives
    capacity: float


@dataclass(frozen=True)
class Findings:
    """A search's result. With no `candidate`, nothing is worth a live trial."""

    present: Assessment
    best_capacity: float
    out_of_reach: Sequence[Target] = ()
    candidate: Knobs | None = None
    prediction: Prediction | None = None
    withheld: Knobs | None = None  # has more capacity, but would do harm at today's load
    explanation: Explanation | None = None


@dataclass(frozen=True)
class Question:
    config: SchedulerConfig
    policy: Policy
    knobs: Knobs
    workload: Workload
    cost: CostModel
    error: float  # of the cost model, as a share
    seed: int
    least_gain: float = SMALLEST_GAIN  # that is worth a change of knobs

    @cached_property
    def replayer(self) -> Replayer:
        is_short = len(self.workload.requests) < FEWEST_REPLAYED
        return self.reshuffled(0) if is_short else Replayer(self.config, self.cost, self.workload)

    def reshuffled(self, index: int, laps: int = 1) -> Replayer:
        workload = self.workload.reshuffled(self.seed + index, at_least=laps * FEWEST_REPLAYED)
        return Replayer(self.config, self.cost, workload)


def assess(question: Question, near: float) -> Assessment:
    replayer, knobs, slo = question.replayer, question.knobs, question.policy.slo
    return Assessment(replayer.replay(knobs, slo), capacity(replayer, knobs, slo, near=near))


def find(question: Question, timings: Sequence[Timing], lessons: Sequence[FinishedTrial]) -> Findings:
    replayer, knobs, policy = question.replayer, question.knobs, question.policy
    problem = Problem(replayer, question.config, policy, knobs, _ceilings(knobs, timings), lessons)
    present = assess(question, near=0)
    is_met_at_some_load = present.now.meets(policy.slo) if replayer.workload.clients else present.capacity
    hopeless = [] if is_met_at_some_load else out_of_reach(problem, policy.slo)
    slo = without(policy.slo, hopeless)
    to_beat = capacity(replayer, knobs, slo) if hopeless else present.capacity

    careful = with_margin(slo, question.error, is_closed_loop=bool(replayer.workload.clients))
    second = question.reshuffled(1, _LAPS_TO_CONFIRM)
    # The margin chooses the candidate. Its gain is then taken like for like, with none on either side.
    bar = max(capacity(replayer, knobs, careful, near=to_beat), _LOWEST_BAR * to_beat)
    best = search(problem, careful, bar, settings=_SETTINGS, seed=question.seed, second_window=second)
    findings = Findings(present, max(best.capacity, to_beat), hopeless)
    near = (to_beat, best.capacity)
    gain = _gain_on(replayer, knobs, best.knobs, slo, near) if best.knobs != knobs else 1.0
    if gain > _WORTH_CONFIRMING:
        gain = _combined([gain, _gain_on(second, knobs, best.knobs, slo, near)])
    if gain >= question.least_gain:
        then = replayer.replay(best.knobs, slo)
        if _does_harm(present.now, then, slo):
            findings = replace(findings, withheld=best.knobs)
        else:
            prediction = Prediction(
                gain=gain,
                capacity=round(best.capacity, 1),
                at_this_load=as_figures(then),
                leaves_out=hopeless or None,
            )
            findings = replace(findings, candidate=best.knobs, prediction=prediction)
    if findings.candidate and policy.mode is Mode.APPLY:
        return findings  # there will be another search
    chosen, worth = (best.knobs, best.capacity) if findings.candidate else (knobs, to_beat)
    return replace(findings, explanation=explain(replayer, question.config, policy, slo, chosen, worth))


def review(question: Question, tried: Knobs, prediction: Prediction) -> float:
    """A trial's gain in capacity, now that the cost model has seen its steps, on newer traffic."""
    near = (prediction.capacity / prediction.gain, prediction.capacity)
    slo = without(question.policy.slo, prediction.leaves_out or ())
    gains = [_gain_on(question.reshuffled(1, _LAPS_TO_CONFIRM), question.knobs, tried, slo, near)]
    if gains[0] < _PLAIN_GAIN:
        gains.append(_gain_on(question.replayer, question.knobs, tried, slo, near))
        if Target.INTER_TOKEN in slo.targets:
            gains += _losses_to_drift(question, tried, slo, near)
    return _combined(gains)


def explain(
    replayer: Replayer, config: SchedulerConfig, policy: Policy, slo: Slo, knobs: Knobs, worth: float
) -> Explanation:
    start = policy.start
    effects = {}
    for knob in Knob:
        back = policy.fit(knobs, {knob: start[knob]})
        if back != knobs and is_servable(back, start, config):
            effects[knob] = _ratio(worth, capacity(replayer, back, slo, near=worth))
    curve = _curve(replayer, knobs, slo, worth)
    start_curve = [] if start == knobs else _curve(replayer, start, slo, capacity(replayer, start, slo))
    return Explanation(knobs=knobs, effects=effects, curve=curve, start_curve=start_curve)


def with_margin(slo: Slo, error: float, *, is_closed_loop: bool = False) -> Slo:
    """Gaps fall off a cliff as steps grow, so a candidate must stay back from it by the twin's error.

    A closed loop runs at its capacity all the time, so it needs that margin on every target.
    """
    if is_closed_loop:
        margins = dict.fromkeys(slo.targets, error + _SLACK)
    else:
        margins = {Target.INTER_TOKEN: max(error - _SLACK, _SLACK / 2)}
    shares = {name: 1 - min(margins.get(name, 0), _MOST_MARGIN) for name in slo.targets}
    return Slo(slo.percentile, {name: limit * shares[name] for name, limit in slo.targets.items()})


def without(slo: Slo, targets: Sequence[Target]) -> Slo:
    return Slo(slo.percentile, {name: limit for name, limit in slo.targets.items() if name not in targets})


def as_figures(replay: Replay) -> Figures:
    return Figures.of(replay.tokens_per_second, replay.seconds)


def _ceilings(knobs: Knobs, timings: Sequence[Timing]) -> Mapping[Knob, float]:
    decodes = max(knobs.max_num_seqs / 2, 2, *(each.shape.decodes for each in timings))
    sizes = (each.shape.prefill_tokens + each.shape.decodes for each in timings)
    tokens = max(knobs.max_num_batched_tokens / 2, 2, *sizes)
    return {Knob.SEQUENCES: REACH * decodes, Knob.BUDGET: REACH * tokens, Knob.CHUNK: REACH * tokens}


def _losses_to_drift(question: Question, tried: Knobs, slo: Slo, near: tuple[float, float]) -> list[float]:
    """On the edge of the gaps' cliff, a small gain may be no more than the machine's speed of the moment."""
    replayer, present = question.replayer, question.knobs
    before = capacity(replayer, present, slo, near=near[0])
    when_slower = capacity(replayer, tried, with_margin(slo, _DRIFT + _SLACK), near=near[1])
    if when_slower < _MOST_AT_STAKE * before:
        return [_ratio(when_slower, before)]
    if tried.max_num_batched_tokens >= present.max_num_batched_tokens:
        return []
    eased = {**slo.targets, Target.INTER_TOKEN: (1 + _DRIFT) * slo.targets[Target.INTER_TOKEN]}
    when_faster = _gain_on(replayer, present, tried, Slo(slo.percentile, eased), near)
    return [when_faster] if when_faster <= 1 else []


def _gain_on(replayer: Replayer, old: Knobs, new: Knobs, slo: Slo, near: tuple[float, float]) -> float:
    before, after = (
        capacity(replayer, knobs, slo, near=guess, precision=_GAIN_PRECISION)
        for knobs, guess in zip((old, new), near, strict=True)
    )
    return _ratio(after, before)


def _combined(gains: Sequence[float]) -> float:
    """A loss on any window rules a gain out."""
    return min(gains) if min(gains) < 1 else round(statistics.geometric_mean(gains), 3)


def _ratio(after: float, before: float) -> float:
    return round(min(_MOST_GAIN, after / before), 3) if before else _MOST_GAIN if after else 1.0


def _does_harm(now: Replay, then: Replay, slo: Slo) -> bool:
    """More capacity at the SLO is no use to a load beyond it, if that load is then served worse."""
    if now.keeps_up:
        return not then.keeps_up or bool(then.missed(slo) - now.missed(slo))
    return then.tokens_per_second < (1 - _MOST_GIVEN_UP) * now.tokens_per_second


def _curve(replayer: Replayer, knobs: Knobs, slo: Slo, worth: float) -> list[Figures]:
    if clients := replayer.workload.clients:
        counts = sorted({math.ceil(share * clients) for share in _CURVE})
        return [as_figures(replayer.replay(knobs, slo, clients=count)) for count in counts]
    top = worth or replayer.replay(knobs, slo, clients=knobs.max_num_seqs).tokens_per_second
    replays = (replayer.replay(knobs, slo, load=share * top) for share in _CURVE if top)
    return [as_figures(replay) for replay in replays if replay.keeps_up]
