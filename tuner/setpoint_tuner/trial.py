"""Judges a running trial. Steps rank; requests veto."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from scipy.special import bdtrc

from setpoint_tuner.diagnosis import WAIT_TARGETS, breaks_gap_target, measure_goal
from setpoint_tuner.observation import Observation, Outcome, Replica
from setpoint_tuner.slo import Slo, Target, Verdict, format_seconds, judge
from setpoint_tuner.state import ActiveTrial, Estimate, Goal, Result
from setpoint_tuner.steps import CREEPING, RUNAWAY, StepWindow

LEASE_SECONDS = 30
_LONGEST_SECONDS = 600
_SILENCE_SECONDS = 10
_SMALLEST_GAIN = 1.05
# Standard errors. High, because the evidence is looked at again on every pass.
_SURE = 3.0
_UNDECIDED_BUSY_SECONDS = 45
_FEWEST_ENDED = 10
_STORM_SHARE = 0.2
_MOST_GIVEN_UP = 0.3
_GAIN_WORTH_A_QUEUE = 1.5
_STRAINED = 0.1  # the share of the time with a queue


@dataclass(frozen=True)
class Conclusion:
    result: Result
    reason: str
    gain: float | None = None


def conclude(trial: ActiveTrial, observation: Observation, slo: Slo, now: float) -> Conclusion | None:
    """None while the trial should go on."""
    replica, age = observation.replica(trial.replica), now - trial.started
    if trial.replica not in observation.members or len(observation.members) != trial.fleet_size:
        return Conclusion(Result.VOIDED, "the replicas changed")
    if replica and replica.instance != trial.instance:
        return Conclusion(Result.CRASHED, "the engine restarted")
    if replica is None:
        is_dead = trial.silent_since is not None and now - trial.silent_since > _SILENCE_SECONDS
        return Conclusion(Result.CRASHED, "the engine stopped answering") if is_dead else None
    if replica.lease != trial.lease or replica.knobs != trial.knobs:
        return Conclusion(Result.VOIDED, "its lease ended")
    if observation.outcomes is None:
        return Conclusion(Result.VOIDED, "the gateway stopped answering, so harm could go unseen")

    evidence = _Evidence(trial, replica, observation.outcomes, slo, now)
    if harm := evidence.harm():
        return Conclusion(Result.ROLLED_BACK, harm)
    if conclusion := evidence.ranking():
        return conclusion
    return (
        Conclusion(Result.VOIDED, "too little traffic came to decide it") if age > _LONGEST_SECONDS else None
    )


class _Evidence:
    def __init__(
        self, trial: ActiveTrial, replica: Replica, outcomes: Sequence[Outcome], slo: Slo, now: float
    ) -> None:
        self._goal, self._baseline, self._slo, self._now = trial.goal, trial.baseline, slo, now
        self._window = StepWindow(replica.steps_at_knobs)
        here = [each for each in outcomes if each.engine == replica.url and each.is_judged]
        self._ended = [each for each in here if each.end and each.end >= replica.knobs_since]
        # Requests from before the trial partly ran under other knobs.
        self._own = [each for each in here if each.arrival >= replica.knobs_since]
        self._judgement = judge(self._own, slo, now)

    def harm(self) -> str | None:
        baseline, window = self._baseline, self._window
        lost = sum(outcome.was_lost for outcome in self._ended)
        if lost and bdtrc(lost - 1, len(self._ended), baseline.lost_share) < 0.05:
            return f"{lost} of {len(self._ended)} requests were lost"
        for target in set(self._judgement.missed) & set(baseline.holding):
            return f"it broke {target}"
        if Target.INTER_TOKEN in baseline.holding and breaks_gap_target(window, self._slo):
            return f"it broke {Target.INTER_TOKEN}"
        if not window.is_enough:
            return None
        if window.recomputed_share > max(_STORM_SHARE, 2 * baseline.recomputed_share):
            return f"preemption made {window.recomputed_share:.0%} of its work a repeat"
        return self._cost_of_shorter_steps() if self._goal is Goal.SHORTER_GAPS else None

    def _cost_of_shorter_steps(self) -> str | None:
        """They cost throughput, which shows in the queue well before it shows in any wait."""
        baseline, window = self._baseline, self._window
        if baseline.overloaded_at:
            lost = 1 - window.throughput(baseline.prefill_per_token).value / baseline.overloaded_at
            return (
                f"it gave up {lost:.0%} of the throughput while a queue stands"
                if lost > _MOST_GIVEN_UP
                else None
            )
        waits_matter = any(target in self._slo.targets for target in WAIT_TARGETS)
        return "it can't keep up with the load" if waits_matter and window.backlog_growth > RUNAWAY else None

    def ranking(self) -> Conclusion | None:
        baseline, window = self._baseline, self._window
        if not window.is_enough:
            return None
        # A window with no long prompt in it would flatter any knobs.
        if self._goal is Goal.SHORTER_GAPS and window.prefill_tokens < baseline.prefill_tokens / 2:
            return None
        measure = measure_goal(
            self._goal, window, self._own, self._slo, baseline.prefill_per_token, self._now
        )
        if measure is None:
            return None

        ratio = measure.value / baseline.measure.value
        gain = ratio if self._goal is Goal.THROUGHPUT else 1 / ratio
        margin = math.exp(_SURE * math.hypot(measure.error, baseline.measure.error))
        change = _describe(self._goal, baseline.measure, measure)
        if gain < _GAIN_WORTH_A_QUEUE and self._waits_at_risk() and breaks_gap_target(window, self._slo):
            return Conclusion(
                Result.NO_GAIN, f"{change}, which still misses, and a queue formed", round(gain, 3)
            )
        if gain >= max(_SMALLEST_GAIN, margin):
            return Conclusion(Result.PROMOTED, change, round(gain, 3)) if self._requests_agree() else None
        if gain * margin < 1:
            return Conclusion(Result.ROLLED_BACK, change, round(gain, 3))
        if gain * margin < _SMALLEST_GAIN or window.busy_seconds >= _UNDECIDED_BUSY_SECONDS:
            return Conclusion(Result.NO_GAIN, change, round(gain, 3))
        return None

    def _waits_at_risk(self) -> list[Target]:
        """The wait targets that held, if shorter steps have made a queue form."""
        if self._goal is not Goal.SHORTER_GAPS or self._window.queued_share <= _STRAINED:
            return []
        return [target for target in WAIT_TARGETS if target in self._baseline.holding]

    def _requests_agree(self) -> bool:
        """An SLO that held must be shown to hold still. One that didn't needs only signs of life."""
        if self._baseline.met and self._judgement.verdict is not Verdict.MET:
            return False
        if waits := self._waits_at_risk():
            unproven = any(self._judgement.readings[target].verdict is not Verdict.MET for target in waits)
            if unproven or self._window.backlog_growth > CREEPING:
                return False
        witnesses = self._own if self._baseline.holding else self._ended
        return sum(outcome.ending == "ok" for outcome in witnesses) >= _FEWEST_ENDED


def _describe(goal: Goal, before: Estimate, after: Estimate) -> str:
    if goal is Goal.THROUGHPUT:
        return f"tokens a busy second went from {before.value:.0f} to {after.value:.0f}"
    if goal is Goal.SHORTER_GAPS:
        was, now = format_seconds(before.value), format_seconds(after.value)
        return f"the gap between tokens went from {was} to {now}"
    return f"the typical wait went from {before.value:.0%} to {after.value:.0%} of its target"
