"""Judges a running trial.

It must first do well in its own window. Then the gain must survive a control, since the load or the
machine may have changed instead. The control is another replica over the same time, or else this one
back at its last good knobs.
"""

import math
from dataclasses import dataclass, replace

from setpoint_tuner.advice import Advice
from setpoint_tuner.candidates import SMALLEST_GAIN
from setpoint_tuner.diagnosis import breaks_gap_target
from setpoint_tuner.evidence import Evidence
from setpoint_tuner.forecast import Figures
from setpoint_tuner.observation import Observation, Replica
from setpoint_tuner.slo import Slo, format_seconds
from setpoint_tuner.state import ActiveTrial, Estimate, Goal, Result, Showing

LEASE_SECONDS = 30
_LONGEST_SECONDS, _LONGEST_SECONDS_FOR_CAPACITY = 600, 3600
_SILENCE_SECONDS = 10
# Standard errors. High, because the evidence is looked at again on every pass.
_SURE, _SURE_AT_ONE_LOOK = 3.0, 2.0
_UNDECIDED_BUSY_SECONDS = 45
_GAIN_BEYOND_DRIFT = 1.5


@dataclass(frozen=True)
class Conclusion:
    result: Result
    reason: str
    gain: float | None = None
    measured: Figures | None = None


def conclude(
    trial: ActiveTrial, observation: Observation, slo: Slo, now: float, advice: Advice | None = None
) -> Conclusion | Showing | None:
    """A `Showing` moves the trial to its next stage. None while it should go on as it is."""
    replica = observation.replica(trial.replica)
    if disturbance := _disturbance(trial, replica, observation, now):
        return disturbance
    if replica is None or observation.outcomes is None:
        return None

    evidence = Evidence(trial, replica, observation.outcomes, slo, now)
    if not (trial.showing and trial.showing.in_control):
        if evidence.window.peak("out_of_memory"):
            return Conclusion(Result.CRASHED, "a step ran out of memory", measured=evidence.figures)
        if harm := evidence.harm():
            return Conclusion(Result.ROLLED_BACK, harm, measured=evidence.figures)

    peers = [
        each for each in observation.replicas if each is not replica and each.knobs == trial.baseline.knobs
    ]
    news: Conclusion | Showing | None = None
    if trial.showing is None:
        news = _first_window(trial, evidence, slo, now, has_peers=bool(peers))
    elif trial.showing.in_review:
        news = _review(trial, advice)
    elif trial.showing.in_control:
        news = _control(trial, trial.showing, evidence)
    elif peers:
        busiest = max(peers, key=lambda each: len(each.steps_at_knobs))
        news = _control(trial, trial.showing, Evidence(trial, busiest, observation.outcomes, slo, now))
    longest = _LONGEST_SECONDS_FOR_CAPACITY if trial.goal is Goal.CAPACITY else _LONGEST_SECONDS
    if news is None and now - trial.started > longest:
        return Conclusion(Result.VOIDED, "too little traffic came to decide it")
    return replace(news, measured=evidence.figures) if isinstance(news, Conclusion) else news


def _disturbance(
    trial: ActiveTrial, replica: Replica | None, observation: Observation, now: float
) -> Conclusion | None:
    if trial.replica not in observation.members or len(observation.members) != trial.fleet_size:
        return Conclusion(Result.VOIDED, "the replicas changed")
    if replica and replica.instance != trial.instance:
        return Conclusion(Result.CRASHED, "the engine restarted")
    if replica is None:
        is_dead = trial.silent_since is not None and now - trial.silent_since > _SILENCE_SECONDS
        return Conclusion(Result.CRASHED, "the engine stopped answering") if is_dead else None
    if replica.lease != trial.lease or replica.knobs != trial.knobs_in_force:
        return Conclusion(Result.VOIDED, "its lease ended, or the engine refused its knobs")
    if observation.outcomes is None:
        return Conclusion(Result.VOIDED, "the gateway stopped answering, so harm could go unseen")
    return None


def _first_window(
    trial: ActiveTrial, evidence: Evidence, slo: Slo, now: float, *, has_peers: bool
) -> Conclusion | Showing | None:
    if (measure := evidence.measure()) is None:
        return None
    if trial.goal is Goal.CAPACITY and trial.prediction:
        gain = trial.prediction.gain  # below saturation, throughput is the same at any setting
    else:
        gain = _gain(trial.goal, trial.baseline.measure, measure)
        margin = math.exp(_SURE * math.hypot(measure.error, trial.baseline.measure.error))
        change = _describe(trial.goal, trial.baseline.measure, measure)
        if gain < _GAIN_BEYOND_DRIFT and evidence.waits_at_risk() and breaks_gap_target(evidence.window, slo):
            return Conclusion(Result.NO_GAIN, f"{change}, which still misses, and a queue formed", gain)
        if gain * margin < 1:
            return Conclusion(Result.ROLLED_BACK, change, gain)
        if gain < max(SMALLEST_GAIN, margin):
            is_over = gain * margin < SMALLEST_GAIN or evidence.window.busy_seconds >= _UNDECIDED_BUSY_SECONDS
            return Conclusion(Result.NO_GAIN, _with_doubt(change, gain), gain) if is_over else None
    if not evidence.requests_agree():
        return None

    # Going back would cost users more than it could show, and a pool shouldn't be resized back and forth.
    grows_pool = trial.knobs.gpu_memory_utilization > trial.baseline.knobs.gpu_memory_utilization
    follows_load = trial.goal is Goal.SHORTER_WAITS  # the end of a burst would shorten them by any amount
    needs_control = has_peers or follows_load or not (gain >= _GAIN_BEYOND_DRIFT or grows_pool)
    if not needs_control and trial.goal is not Goal.CAPACITY:
        return Conclusion(Result.PROMOTED, change, gain)
    return Showing(
        measure=measure,
        measured=evidence.figures,
        ended=now,
        in_control=needs_control and not has_peers,
        in_review=not needs_control,
    )


def _control(trial: ActiveTrial, showing: Showing, control: Evidence) -> Conclusion | Showing | None:
    if (measure := control.measure()) is None:
        return None
    if trial.goal is Goal.CAPACITY:
        return showing.model_copy(update={"in_review": True})
    # Against whichever did better, the window before the trial or the control.
    best = min(trial.baseline.measure, measure, key=lambda each: _gain(trial.goal, each, showing.measure))
    gain, change = _gain(trial.goal, best, showing.measure), _describe(trial.goal, best, showing.measure)
    if gain >= max(
        SMALLEST_GAIN, math.exp(_SURE_AT_ONE_LOOK * math.hypot(best.error, showing.measure.error))
    ):
        return Conclusion(Result.PROMOTED, change, gain)
    return Conclusion(Result.NO_GAIN, f"against a control, {_with_doubt(change, gain)}", gain)


def _review(trial: ActiveTrial, advice: Advice | None) -> Conclusion | None:
    if advice is None:
        return Conclusion(Result.VOIDED, "the twin stopped answering")
    if not (advice.review and advice.review.trial == trial.number):
        return None
    if (gain := advice.review.gain) is None:
        return Conclusion(Result.VOIDED, "the operator restarted, and its steps were lost")
    result = Result.PROMOTED if gain >= advice.review.least_gain else Result.NO_GAIN
    return Conclusion(result, f"its steps show {gain:.3g} times the capacity", gain)


def _gain(goal: Goal, before: Estimate, after: Estimate) -> float:
    return round(after.value / before.value if goal is Goal.THROUGHPUT else before.value / after.value, 3)


def _with_doubt(change: str, gain: float) -> str:
    return f"{change}, which chance could explain" if gain >= SMALLEST_GAIN else change


def _describe(goal: Goal, before: Estimate, after: Estimate) -> str:
    if goal is Goal.THROUGHPUT:
        return f"tokens a busy second went from {before.value:.0f} to {after.value:.0f}"
    if goal is Goal.SHORTER_GAPS:
        was, now = format_seconds(before.value), format_seconds(after.value)
        return f"the gap between tokens went from {was} to {now}"
    return f"the typical wait went from {before.value:.0%} to {after.value:.0%} of its target"
