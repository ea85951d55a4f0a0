"""Chooses the next trial, or says why there is none. The twin proposes while it can be believed."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from setpoint_engine.core.knobs import Knobs
from setpoint_tuner.advice import Advice, expects_to_meet, shortfall
from setpoint_tuner.diagnosis import Diagnosis, NothingToTry, diagnose
from setpoint_tuner.forecast import Forecast, Prediction
from setpoint_tuner.observation import Observation, Outcome, Replica
from setpoint_tuner.policy import Policy
from setpoint_tuner.search import CandidateSource
from setpoint_tuner.slo import Verdict, is_surely_missed, judge, recent
from setpoint_tuner.state import FinishedTrial, Goal, Phase, Rest, Result, TunerState
from setpoint_tuner.twin.questions import Findings

FIRST_REST_SECONDS = 120
_RECOVERY_SECONDS = 90
_PLAIN_GAIN = 1.25  # in tokens a second at today's load: so much shows directly, while a queue stands
_CLEARING = 0.9
_MOST_MISSES = 6
_COLLECTING = "Collecting requests for the twin."


@dataclass(frozen=True)
class Choice:
    knobs: Knobs
    diagnosis: Diagnosis
    prediction: Prediction | None = None


@dataclass(frozen=True)
class NoTrial:
    phase: Phase
    message: str
    rest: Rest | None = None


def choose(
    state: TunerState,
    observation: Observation,
    now: float,
    policy: Policy,
    propose: CandidateSource,
    advice: Advice | None,
) -> Choice | NoTrial:
    replicas = [each for each in observation.replicas if each.knobs == state.knobs and each.lease is None]
    if not replicas or observation.outcomes is None:
        return NoTrial(Phase.WAITING, "Waiting for the engines and the gateway.")
    replica = max(replicas, key=lambda each: len(each.steps_at_knobs))
    chooser = _Chooser(state, replica, observation.outcomes, len(observation.members), now, policy, propose)
    if advice and advice.is_searching:
        if advice.is_overdue and chooser.is_urgent:
            return chooser.by_live_results(is_twin_coming=True)
        return NoTrial(Phase.OBSERVING, "Searching the twin.")
    if advice and advice.findings and advice.forecast and advice.forecast.trusted:
        return chooser.by_twin(advice.findings, advice.forecast, advice.misses)
    is_twin_coming = bool(advice and advice.is_collecting)
    if is_twin_coming and not chooser.is_urgent:
        return NoTrial(Phase.OBSERVING, _COLLECTING)
    return chooser.by_live_results(is_twin_coming=is_twin_coming)


@dataclass(frozen=True)
class _Chooser:
    state: TunerState
    replica: Replica
    outcomes: Sequence[Outcome]
    fleet_size: int
    now: float
    policy: Policy
    propose: CandidateSource

    @property
    def verdict(self) -> Verdict:
        slo = self.policy.slo
        return judge(recent(self.outcomes, slo, self.now), slo, self.now).verdict

    @property
    def is_urgent(self) -> bool:
        return is_surely_missed(self.outcomes, self.policy.slo, self.now)

    def by_twin(self, findings: Findings, forecast: Forecast, misses: int) -> Choice | NoTrial:
        slo, verdict = self.policy.slo, self.verdict
        if misses >= _MOST_MISSES and verdict is not Verdict.MISSED:
            return NoTrial(
                Phase.SETTLED, f"Live traffic has turned down {misses} of the twin's candidates in a row."
            )
        if findings.candidate and findings.prediction:
            return self._try(findings.candidate, findings.prediction, findings.present.now.tokens_per_second)
        if verdict is Verdict.MISSED and expects_to_meet(findings, forecast, slo):
            if not self.is_urgent:
                return NoTrial(Phase.OBSERVING, "The SLO is missed by no more than chance could explain.")
            return self.by_live_results(is_twin_coming=True)  # it is wrong, or a backlog is still clearing
        need = verdict is not Verdict.MET and shortfall(findings, forecast, slo, self.fleet_size)
        return NoTrial(Phase.SETTLED, need or "The twin finds no setting with clearly more capacity.")

    def by_live_results(self, *, is_twin_coming: bool) -> Choice | NoTrial:
        rest = self._rest
        diagnosis = diagnose(
            self.replica, self.outcomes, self.policy.slo, self.now, resting_from=rest.goal if rest else None
        )
        if isinstance(diagnosis, NothingToTry):
            if diagnosis.is_settled and is_twin_coming:
                return NoTrial(Phase.OBSERVING, _COLLECTING)
            return NoTrial(Phase.SETTLED if diagnosis.is_settled else Phase.OBSERVING, diagnosis.reason)
        if is_twin_coming and diagnosis.backlog_growth < _CLEARING:
            return NoTrial(Phase.OBSERVING, "The backlog is clearing.")
        if pause := self._pause(diagnosis):
            return pause
        if knobs := self.state.recommendation or self.propose(diagnosis, self.state, self.policy, self.now):
            return Choice(knobs, diagnosis)
        reason = "No knobs nearby are left to try, within tuning.bounds and the engine's capacity."
        return _resting(
            Rest(until=self.now + FIRST_REST_SECONDS, goal=diagnosis.goal, reason=reason), diagnosis
        )

    def _try(self, knobs: Knobs, prediction: Prediction, served_now: float) -> Choice | NoTrial:
        is_plain = prediction.at_this_load.tokens_per_second >= _PLAIN_GAIN * served_now
        diagnosis = diagnose(self.replica, self.outcomes, self.policy.slo, self.now, aim=Goal.CAPACITY)
        if isinstance(diagnosis, NothingToTry):
            return NoTrial(Phase.OBSERVING, diagnosis.reason)
        if is_plain and diagnosis.window.queue_stands:
            diagnosis = replace(diagnosis, goal=Goal.THROUGHPUT)  # its baseline is the same
        return self._pause(diagnosis) or Choice(knobs, diagnosis, prediction)

    def _pause(self, diagnosis: Diagnosis) -> NoTrial | None:
        if self.state.trials and _backlog_may_linger(self.state.trials[-1], self.now):
            return NoTrial(Phase.OBSERVING, "Letting the last trial's backlog clear.")
        rest = self._rest
        return _resting(rest, diagnosis) if rest and rest.goal is diagnosis.goal else None

    @property
    def _rest(self) -> Rest | None:
        return self.state.rest if self.state.rest and self.now < self.state.rest.until else None


def _backlog_may_linger(last: FinishedTrial, now: float) -> bool:
    """A baseline taken during it would show targets as missed, and the next trial wouldn't guard them."""
    shortens_steps = last.goal in (Goal.SHORTER_GAPS, Goal.CAPACITY)
    return shortens_steps and last.result is Result.ROLLED_BACK and now - last.ended < _RECOVERY_SECONDS


def _resting(rest: Rest, diagnosis: Diagnosis) -> NoTrial:
    if diagnosis.baseline.met:
        return NoTrial(Phase.SETTLED, rest.reason, rest)
    return NoTrial(Phase.BACKING_OFF, f"{rest.reason} The SLO may need more replicas.", rest)
