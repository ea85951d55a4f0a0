"""What one replica's steps and requests show of the knobs that it runs. Steps rank; requests veto."""

from collections.abc import Sequence

from scipy.special import bdtrc

from setpoint_tuner.diagnosis import WAIT_TARGETS, breaks_gap_target, measure_goal
from setpoint_tuner.forecast import Figures
from setpoint_tuner.observation import Outcome, Replica
from setpoint_tuner.slo import Slo, Target, Verdict, judge
from setpoint_tuner.state import ActiveTrial, Estimate, Goal
from setpoint_tuner.steps import CREEPING, RUNAWAY, StepWindow

_FEWEST_ENDED = 10
_STORM_SHARE = 0.2
_MOST_GIVEN_UP = 0.3
_STRAINED = 0.1  # the share of the time with a queue
_MAY_SHORTEN_STEPS = (Goal.SHORTER_GAPS, Goal.CAPACITY)


class Evidence:
    def __init__(
        self, trial: ActiveTrial, replica: Replica, outcomes: Sequence[Outcome], slo: Slo, now: float
    ) -> None:
        self._goal, self._baseline, self._slo, self._now = trial.goal, trial.baseline, slo, now
        since = max(replica.knobs_since, trial.started)
        self.window = StepWindow([step for step in replica.steps_at_knobs if step.start >= since])
        self._outcomes = outcomes
        here = [each for each in outcomes if each.engine == replica.url and each.is_judged]
        self._ended = [each for each in here if each.end and each.end >= since]
        # Requests from before the trial partly ran under other knobs.
        self._own = [each for each in here if each.arrival >= since]
        # What the gateway shed reached no replica, but may be this one's doing.
        shed = [each for each in outcomes if each.engine is None and each.was_lost and each.is_judged]
        self._ended += [each for each in shed if each.arrival >= since]
        self._judgement = judge(self._own, slo, now)

    @property
    def figures(self) -> Figures:
        readings = self._judgement.readings
        return Figures.of(
            self.window.tokens_per_second, {name: each.seconds for name, each in readings.items()}
        )

    def measure(self) -> Estimate | None:
        """In the unit of the trial's goal, once the window holds enough."""
        baseline, window = self._baseline, self.window
        # A window with no long prompt in it would flatter any knobs.
        lacks_prompts = (
            self._goal is Goal.SHORTER_GAPS and window.prefill_tokens < baseline.prefill_tokens / 2
        )
        if not window.is_enough or lacks_prompts:
            return None
        return measure_goal(self._goal, window, self._own, self._slo, baseline.prefill_per_token, self._now)

    def harm(self) -> str | None:
        baseline, window = self._baseline, self.window
        lost = sum(outcome.was_lost for outcome in self._ended)
        is_shedding_anyway = baseline.overloaded_at and all(each.ending != "failed" for each in self._ended)
        if lost and not is_shedding_anyway and bdtrc(lost - 1, len(self._ended), baseline.lost_share) < 0.05:
            return f"{lost} of {len(self._ended)} requests were lost"
        for target in set(self._judgement.missed) & set(baseline.holding):
            return f"it broke {target}"
        if Target.INTER_TOKEN in baseline.holding and breaks_gap_target(window, self._slo):
            return f"it broke {Target.INTER_TOKEN}"
        if not window.is_enough:
            return None
        if window.recomputed_share > max(_STORM_SHARE, 2 * baseline.recomputed_share):
            return f"preemption made {window.recomputed_share:.0%} of its work a repeat"
        return self._cost_of_shorter_steps() if self._goal in _MAY_SHORTEN_STEPS else None

    def waits_at_risk(self) -> list[Target]:
        """The wait targets that held, if shorter steps have made a queue form."""
        if self._goal not in _MAY_SHORTEN_STEPS or self.window.queued_share <= _STRAINED:
            return []
        return [target for target in WAIT_TARGETS if target in self._baseline.holding]

    def requests_agree(self) -> bool:
        """An SLO that held must be shown to hold still. One that didn't needs only signs of life."""
        if self._baseline.met and self._judgement.verdict is not Verdict.MET:
            return False
        if waits := [target for target in self.waits_at_risk() if target in self._slo.targets]:
            unproven = any(self._judgement.readings[target].verdict is not Verdict.MET for target in waits)
            if unproven or self.window.backlog_growth(self._outcomes) > CREEPING:
                return False
        witnesses = self._own if self._baseline.holding else self._ended
        return sum(outcome.ending == "ok" for outcome in witnesses) >= _FEWEST_ENDED

    def _cost_of_shorter_steps(self) -> str | None:
        """They cost throughput, which shows in the queue well before it shows in any wait."""
        baseline, window = self._baseline, self.window
        if baseline.overloaded_at:
            lost = 1 - window.throughput(baseline.prefill_per_token).value / baseline.overloaded_at
            is_costly = window.queue_stands and lost > _MOST_GIVEN_UP
            return f"it gave up {lost:.0%} of the throughput while a queue stands" if is_costly else None
        waits_matter = any(target in self._slo.targets for target in WAIT_TARGETS)
        is_swamped = waits_matter and window.backlog_growth(self._outcomes) > RUNAWAY
        return "it can't keep up with the load" if is_swamped else None
