"""The tuner's decision, as a pure function: `(state, observation, now) -> (state, actions)`."""

import json
from dataclasses import dataclass
from hashlib import sha256
from itertools import takewhile

from setpoint_engine.core.knobs import Knob, Knobs
from setpoint_tuner.advice import Advice, as_patch
from setpoint_tuner.choice import FIRST_REST_SECONDS, NoTrial, choose
from setpoint_tuner.observation import Observation
from setpoint_tuner.policy import Mode, Policy
from setpoint_tuner.search import CandidateSource, search_nearby
from setpoint_tuner.state import (
    MOST_TRIALS_KEPT,
    ActiveTrial,
    FinishedTrial,
    Phase,
    Rest,
    Result,
    TunerState,
)
from setpoint_tuner.trial import Conclusion, conclude

_FAILURES_BEFORE_REST = 3
_LONGEST_REST_SECONDS = 3600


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
    *,
    advice: Advice | None = None,
) -> tuple[TunerState, list[SetKnobs]]:
    """The new state is to be saved before the actions are taken, so that no trial runs unrecorded.

    Candidates come from the twin's `advice` while that can be believed, and otherwise from `propose`.
    """
    state = follow_spec(state, policy, now)
    if advice and advice.forecast:
        state = _update(state, forecast=advice.forecast)
    if observation.fixed and not observation.replicas:
        why = next(iter(observation.fixed.values())).why
        state = pause(
            state, f"Tuning is off, because {why}. Engines keep the knobs that they start with.", now
        )
        return _update(state, phase=Phase.DISABLED), []
    if policy.defaults is None:
        return pause(state, "Waiting for an engine to tell its defaults.", now), []
    if policy.mode is Mode.DISABLED:
        state = _update(state, phase=Phase.DISABLED, message="Tuning is off. The spec's knobs are in force.")
    elif state.trial is None:
        state = _consider_trial(state, observation, now, policy, propose, advice)
    else:
        state = _watch_trial(state, state.trial, observation, now, policy, advice)
    if state.phase in (Phase.SETTLED, Phase.BACKING_OFF) and not state.settled_at:
        state = _update(state, settled_at=now)
    if policy.mode is Mode.APPLY:
        state = _update(state, patch=as_patch(state.knobs, policy) if state.knobs != policy.start else None)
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
    is_new_problem = (state.subject, state.rules) != (seen["subject"], rules)
    if not is_new_problem and policy.start == state.knobs == knobs:  # it has saved what was promoted
        return _update(state, **seen)
    state = _finish_trial(state, Conclusion(Result.VOIDED, "the spec changed"), now)
    forecast = state.forecast if state.subject == seen["subject"] else None
    return _update(
        state,
        knobs=knobs,
        failures=0,
        rest=None,
        recommendation=None,
        patch=None,
        forecast=forecast,
        settled_at=None,
        spec_changed_at=now if is_new_problem else state.spec_changed_at,
        **seen,
    )


def pause(state: TunerState, why: str, now: float) -> TunerState:
    """For when the control loop stops running the deployment, so that no trial is blamed for that."""
    state = _finish_trial(state, Conclusion(Result.VOIDED, "tuning was interrupted"), now)
    return _update(state, phase=Phase.WAITING, message=why)


def _consider_trial(
    state: TunerState,
    observation: Observation,
    now: float,
    policy: Policy,
    propose: CandidateSource,
    advice: Advice | None,
) -> TunerState:
    choice = choose(state, observation, now, policy, propose, advice)
    if isinstance(choice, NoTrial):
        state = _update(state, phase=choice.phase, message=choice.message, rest=choice.rest or state.rest)
        return _update(state, recommendation=None, patch=None) if choice.phase is Phase.SETTLED else state
    knobs, diagnosis = choice.knobs, choice.diagnosis
    why = f"{choice.prediction.gain:.3g} times the capacity" if choice.prediction else diagnosis.goal
    if policy.mode is Mode.RECOMMEND:
        message = f"Untried, for {why}: {knobs}"
        return _update(
            state,
            phase=Phase.RECOMMENDING,
            message=message,
            recommendation=knobs,
            patch=as_patch(knobs, policy),
        )

    trial = ActiveTrial(
        number=state.trials_run + 1,
        knobs=knobs,
        goal=diagnosis.goal,
        started=now,
        replica=diagnosis.replica.name,
        instance=diagnosis.replica.instance,
        fleet_size=len(observation.members),
        baseline=diagnosis.baseline,
        prediction=choice.prediction,
    )
    message = f"Trial {trial.number}, for {why}: {knobs}"
    return _update(state, phase=Phase.TRIAL, message=message, trial=trial, trials_run=trial.number)


def _watch_trial(
    state: TunerState,
    trial: ActiveTrial,
    observation: Observation,
    now: float,
    policy: Policy,
    advice: Advice | None,
) -> TunerState:
    news = conclude(trial, observation, policy.slo, now, advice)
    if isinstance(news, Conclusion):
        return _finish_trial(state, news, now)
    silent_since = None if observation.replica(trial.replica) else trial.silent_since or now
    changes = {"silent_since": silent_since, "showing": news or trial.showing}
    return _update(state, trial=trial.model_copy(update=changes))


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
        prediction=trial.prediction,
        measured=trial.showing.measured if trial.showing else conclusion.measured,
    )
    history = [*state.trials, finished][-MOST_TRIALS_KEPT:]
    state = _update(state, trial=None, trials=history, phase=Phase.OBSERVING, message=describe(finished))
    if conclusion.result is Result.PROMOTED:
        return _update(state, knobs=trial.knobs, failures=0, rest=None)

    if conclusion.result is Result.VOIDED:
        # They aren't failures, but whatever voids one after another would go on doing so.
        in_a_row = len(list(takewhile(lambda each: each.result is Result.VOIDED, reversed(history))))
        is_due = in_a_row % _FAILURES_BEFORE_REST == 0 or in_a_row == MOST_TRIALS_KEPT
    else:
        state = _update(state, failures=state.failures + 1)
        in_a_row, is_due = state.failures, state.failures % _FAILURES_BEFORE_REST == 0
    if not is_due:
        return state
    seconds = min(_LONGEST_REST_SECONDS, FIRST_REST_SECONDS * 2 ** (in_a_row // _FAILURES_BEFORE_REST - 1))
    reason = f"{in_a_row} trials in a row were not promoted; in the last, {conclusion.reason}."
    return _update(state, rest=Rest(until=now + seconds, goal=trial.goal, reason=reason))


def _actions(state: TunerState, observation: Observation) -> list[SetKnobs]:
    actions = []
    for replica in observation.replicas:
        if state.trial and state.trial.replica == replica.name:
            actions.append(SetKnobs(replica.url, state.trial.knobs_in_force, state.trial.lease))  # renews it
        elif replica.knobs != state.knobs or replica.lease:
            actions.append(SetKnobs(replica.url, state.knobs))
    return actions


def describe(trial: FinishedTrial) -> str:
    return f"Trial {trial.number} {trial.result}: {trial.reason}."


def _update(state: TunerState, **changes: object) -> TunerState:
    return state.model_copy(update=changes)


def _digest(value: object) -> str:
    return sha256(json.dumps(value).encode()).hexdigest()[:12]
