"""The tuner's decision, as a pure function: `(state, observation, now) -> (state, actions)`."""

import json
from dataclasses import dataclass
from hashlib import sha256

from setpoint_engine.core.knobs import Knob, Knobs
from setpoint_tuner.diagnosis import Diagnosis, NothingToTry, diagnose
from setpoint_tuner.observation import Observation
from setpoint_tuner.policy import Mode, Policy
from setpoint_tuner.search import CandidateSource, search_nearby
from setpoint_tuner.state import (
    MOST_TRIALS_KEPT,
    ActiveTrial,
    FinishedTrial,
    Goal,
    Phase,
    Rest,
    Result,
    TunerState,
)
from setpoint_tuner.trial import Conclusion, conclude

_FAILURES_BEFORE_REST = 3
_RECOVERY_SECONDS = 90
_FIRST_REST_SECONDS, _LONGEST_REST_SECONDS = 120, 3600


@dataclass(frozen=True)
class SetKnobs:
    url: str
    knobs: Knobs
    lease: str | None = None


def decide(
    state: TunerState | None,
    observation: Observation,
    now: float,
    policy: Policy,
    propose: CandidateSource = search_nearby,
) -> tuple[TunerState, list[SetKnobs]]:
    """The new state is to be saved before the actions are taken, so that no trial runs unrecorded."""
    state = follow_spec(state, policy, now)
    if policy.mode is Mode.DISABLED:
        state = _update(state, phase=Phase.DISABLED, message="Tuning is off. The spec's knobs are in force.")
    elif state.trial is None:
        state = _consider_trial(state, observation, now, policy, propose)
    else:
        state = _watch_trial(state, state.trial, observation, now, policy)
    return state, _actions(state, observation)


def follow_spec(state: TunerState | None, policy: Policy, now: float) -> TunerState:
    """The user's edit wins: it voids any trial, and an edited knob replaces its promoted value."""
    rules = _digest([policy.mode, policy.slo.percentile, policy.slo.targets, *map(policy.bounds, Knob)])
    seen = {"spec_knobs": dict(policy.given), "subject": _digest(policy.subject), "rules": rules}
    if state is None:
        return _update(TunerState(knobs=policy.start), **seen)
    if all(getattr(state, name) == value for name, value in seen.items()):
        return state

    knobs = policy.start
    if policy.mode is Mode.APPLY and state.subject == seen["subject"]:
        edited = [knob for knob in Knob if state.spec_knobs.get(knob) != policy.given.get(knob)]
        knobs = policy.fit(state.knobs, {knob: knobs[knob] for knob in edited})
    state = _finish_trial(state, Conclusion(Result.VOIDED, "the spec changed"), now)
    return _update(state, knobs=knobs, failures=0, rest=None, recommendation=None, **seen)


def pause(state: TunerState, why: str, now: float) -> TunerState:
    """For when the control loop stops running the deployment, so that no trial is blamed for that."""
    state = _finish_trial(state, Conclusion(Result.VOIDED, "tuning was interrupted"), now)
    return _update(state, phase=Phase.WAITING, message=why)


def _consider_trial(
    state: TunerState, observation: Observation, now: float, policy: Policy, propose: CandidateSource
) -> TunerState:
    replicas = [each for each in observation.replicas if each.knobs == state.knobs and each.lease is None]
    if not replicas or observation.outcomes is None:
        return _update(state, phase=Phase.WAITING, message="Waiting for the engines and the gateway.")
    replica = max(replicas, key=lambda each: len(each.steps_at_knobs))
    rest = state.rest if state.rest and now < state.rest.until else None
    diagnosis = diagnose(
        replica, observation.outcomes, policy.slo, now, resting_from=rest.goal if rest else None
    )
    if isinstance(diagnosis, NothingToTry):
        phase = Phase.SETTLED if diagnosis.is_settled else Phase.OBSERVING
        return _update(state, phase=phase, message=diagnosis.reason, recommendation=None)

    if state.trials and _backlog_may_linger(state.trials[-1], now):
        return _update(state, phase=Phase.OBSERVING, message="Letting the last trial's backlog clear.")
    if rest and rest.goal is diagnosis.goal:
        return _resting(state, rest, diagnosis)
    if (knobs := state.recommendation or propose(diagnosis, state, policy, now)) is None:
        reason = "No knobs nearby are left to try, within tuning.bounds and the engine's capacity."
        return _resting(
            state, Rest(until=now + _FIRST_REST_SECONDS, goal=diagnosis.goal, reason=reason), diagnosis
        )
    if policy.mode is Mode.RECOMMEND:
        message = f"Untried, for {diagnosis.goal}: {knobs}"
        return _update(state, phase=Phase.RECOMMENDING, message=message, recommendation=knobs)

    trial = ActiveTrial(
        number=state.trials_run + 1,
        knobs=knobs,
        goal=diagnosis.goal,
        started=now,
        replica=replica.name,
        instance=replica.instance,
        fleet_size=len(observation.members),
        baseline=diagnosis.baseline,
    )
    message = f"Trial {trial.number}, for {trial.goal}: {knobs}"
    return _update(state, phase=Phase.TRIAL, message=message, trial=trial, trials_run=trial.number)


def _backlog_may_linger(last: FinishedTrial, now: float) -> bool:
    """A baseline taken during it would show targets as missed, and the next trial wouldn't guard them."""
    is_recent = now - last.ended < _RECOVERY_SECONDS
    return is_recent and last.goal is Goal.SHORTER_GAPS and last.result is Result.ROLLED_BACK


def _watch_trial(
    state: TunerState, trial: ActiveTrial, observation: Observation, now: float, policy: Policy
) -> TunerState:
    if conclusion := conclude(trial, observation, policy.slo, now):
        return _finish_trial(state, conclusion, now)
    silent_since = None if observation.replica(trial.replica) else trial.silent_since or now
    return _update(state, trial=trial.model_copy(update={"silent_since": silent_since}))


def _finish_trial(state: TunerState, conclusion: Conclusion, now: float) -> TunerState:
    if (trial := state.trial) is None:
        return state
    finished = FinishedTrial(
        number=trial.number,
        knobs=trial.knobs,
        against=trial.baseline.knobs,
        goal=trial.goal,
        started=trial.started,
        ended=now,
        result=conclusion.result,
        reason=conclusion.reason,
        gain=conclusion.gain,
    )
    history = [*state.trials, finished][-MOST_TRIALS_KEPT:]
    state = _update(state, trial=None, trials=history, phase=Phase.OBSERVING, message=describe(finished))
    if conclusion.result is Result.PROMOTED:
        return _update(state, knobs=trial.knobs, failures=0, rest=None)

    if conclusion.result is Result.VOIDED:
        return state

    failures = state.failures + 1
    rests, since_rest = divmod(failures, _FAILURES_BEFORE_REST)
    if since_rest:
        return _update(state, failures=failures)
    seconds = min(_LONGEST_REST_SECONDS, _FIRST_REST_SECONDS * 2 ** (rests - 1))
    reason = f"{failures} trials in a row were not promoted; in the last, {conclusion.reason}."
    return _update(state, failures=failures, rest=Rest(until=now + seconds, goal=trial.goal, reason=reason))


def _resting(state: TunerState, rest: Rest, diagnosis: Diagnosis) -> TunerState:
    if diagnosis.baseline.met:
        return _update(state, rest=rest, phase=Phase.SETTLED, message=rest.reason)
    message = f"{rest.reason} The SLO may need more replicas."
    return _update(state, rest=rest, phase=Phase.BACKING_OFF, message=message)


def _actions(state: TunerState, observation: Observation) -> list[SetKnobs]:
    actions = []
    for replica in observation.replicas:
        if state.trial and state.trial.replica == replica.name:
            actions.append(SetKnobs(replica.url, state.trial.knobs, state.trial.lease))  # renews the lease
        elif replica.knobs != state.knobs or replica.lease:
            actions.append(SetKnobs(replica.url, state.knobs))
    return actions


def describe(trial: FinishedTrial) -> str:
    return f"Trial {trial.number} {trial.result}: {trial.reason}."


def _update(state: TunerState, **changes: object) -> TunerState:
    return state.model_copy(update=changes)


def _digest(value: object) -> str:
    return sha256(json.dumps(value).encode()).hexdigest()[:12]
