"""The tuner's decision, as a pure function: `(state, observation, now) -> (state, actions)`."""

import json
import math
from collections.abc import Callable
from dataclasses import dataclass
from hashlib import sha256
from itertools import takewhile

from setpoint_engine.core.knobs import Knobs
from setpoint_tuner.deciding.agenda import Advice, needs_search, next_job, situation
from setpoint_tuner.deciding.promotion import Findings
from setpoint_tuner.deciding.trial import Conclusion, baseline_of, conclude
from setpoint_tuner.forecast import Forecast, Prediction
from setpoint_tuner.observation import Observation, Replica
from setpoint_tuner.policy import Mode, Policy
from setpoint_tuner.slo import Verdict, judge, recent
from setpoint_tuner.state import (
    MOST_TRIALS_KEPT,
    ActiveTrial,
    FinishedTrial,
    Goal,
    LastSearch,
    Phase,
    Rest,
    Result,
    TunerState,
)
from setpoint_tuner.twin.calibration import Calibration

# Whatever defeats one trial after another would go on doing so.
_FAILURES_BEFORE_REST, FIRST_REST_SECONDS, _LONGEST_REST_SECONDS = 3, 120, 3600

CandidateSource = Callable[[Replica, TunerState, Policy, float], Knobs | None]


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
    propose: CandidateSource | None = None,
    *,
    advice: Advice | None = None,
) -> tuple[TunerState, list[SetKnobs]]:
    """The new state is to be saved before the actions are taken, so that no trial runs unrecorded.

    With no `advice` from an advisor, it asks the twin itself, which takes seconds. Candidates from `propose`
    go ahead of the search's, and are judged alike.
    """
    state = follow_spec(state, policy, now)
    if observation.fixed and not observation.replicas:
        why = next(iter(observation.fixed.values())).why
        state = pause(
            state, f"Tuning is off, because {why}. Engines keep the knobs that they start with.", now
        )
        return _update(state, phase=Phase.DISABLED), []
    if policy.defaults is None:
        return pause(state, "Waiting for an engine to tell its defaults.", now), []

    advice = advice or _ask_the_twin(state, observation, policy, now)
    state = _update(state, forecast=advice.forecast or state.forecast)
    if policy.mode is Mode.DISABLED:
        state = _update(state, phase=Phase.DISABLED, message="Tuning is off. The spec's knobs are in force.")
    elif state.trial is None:
        state = _consider_trial(state, observation, now, policy, propose, advice)
    else:
        state = _watch_trial(state, state.trial, observation, now, policy, advice)
    if state.phase in (Phase.SETTLED, Phase.BACKING_OFF) and not state.settled_at:
        state = _update(state, settled_at=now)
    unsaved = state.recommendation or (state.knobs if state.knobs != policy.start else None)
    state = _update(state, patch=unsaved and policy.as_patch(unsaved), gain=unsaved and state.gain)
    return state, _actions(state, observation)


def follow_spec(state: TunerState | None, policy: Policy, now: float) -> TunerState:
    """The user's edit wins: it voids any trial, and an edited knob replaces its promoted value."""
    rules = _digest(
        [policy.mode, policy.slo.percentile, policy.slo.targets, *map(policy.bounds, policy.knobs)]
    )
    seen = {"spec_knobs": dict(policy.given), "subject": _digest(policy.subject), "rules": rules}
    if state is None:
        return _update(TunerState(knobs=policy.start), **seen)
    if all(getattr(state, name) == value for name, value in seen.items()):
        return state

    knobs = policy.start
    if policy.mode is Mode.APPLY and state.subject == seen["subject"]:
        edited = [knob for knob in policy.knobs if state.spec_knobs.get(knob) != policy.given.get(knob)]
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
        gain=None,
        last_search=None,
        settled_at=None,
        spec_changed_at=now if is_new_problem else state.spec_changed_at,
        **seen,
    )


def pause(state: TunerState, why: str, now: float) -> TunerState:
    """For when the control loop stops running the deployment, so that no trial is blamed for that."""
    state = _finish_trial(state, Conclusion(Result.VOIDED, "tuning was interrupted"), now)
    return _update(state, phase=Phase.WAITING, message=why)


def _ask_the_twin(state: TunerState, observation: Observation, policy: Policy, now: float) -> Advice:
    calibration = Calibration()
    calibration.observe(observation.replicas)
    job = next_job(state, observation, policy, now, calibration)
    return job() if job else Advice()


def _consider_trial(
    state: TunerState,
    observation: Observation,
    now: float,
    policy: Policy,
    propose: CandidateSource | None,
    advice: Advice,
) -> TunerState:
    replicas = [each for each in observation.replicas if each.knobs == state.knobs and each.lease is None]
    if not replicas or observation.outcomes is None:
        return _update(state, phase=Phase.WAITING, message="Waiting for the engines and the gateway.")
    replica = max(replicas, key=lambda each: len(each.steps))
    knobs, prediction = propose and propose(replica, state, policy, now), None
    if not knobs and advice.findings and state.forecast:
        state = _remember(state, state.forecast, advice.findings, now)
        knobs, prediction = advice.findings.candidate, advice.findings.prediction
    if not knobs:
        return _wait(state, observation, policy, now)
    if policy.mode is Mode.RECOMMEND:
        message = f"Untried{_for(prediction)}: {knobs}"
        return _update(state, phase=Phase.RECOMMENDING, message=message, recommendation=knobs)

    trial = ActiveTrial(
        number=state.trials_run + 1,
        knobs=knobs,
        goal=Goal.CAPACITY,
        started=now,
        replica=replica.name,
        instance=replica.instance,
        fleet_size=len(observation.members),
        baseline=baseline_of(replica, list(observation.outcomes), policy.slo, now),
        prediction=prediction,
    )
    message = f"Trial {trial.number}{_for(prediction)}: {knobs}"
    return _update(state, phase=Phase.TRIAL, message=message, trial=trial, trials_run=trial.number)


def _remember(state: TunerState, forecast: Forecast, findings: Findings, now: float) -> TunerState:
    search = LastSearch(
        time=now,
        requests=forecast.requests,
        situation=situation(forecast),
        out_of_reach=findings.out_of_reach,
    )
    forecast = forecast.model_copy(update={"explanation": findings.explanation or forecast.explanation})
    return _update(
        state, last_search=search, forecast=forecast, gain=findings.gain, recommendation=None, rest=None
    )


def _wait(state: TunerState, observation: Observation, policy: Policy, now: float) -> TunerState:
    """Says why there is no trial."""
    outcomes, slo = observation.outcomes or (), policy.slo
    is_met = judge(recent(outcomes, slo, now), slo, now).verdict is Verdict.MET
    if state.recommendation:
        return _update(state, phase=Phase.RECOMMENDING)
    if needs_search(state, outcomes, policy, now):
        return _update(state, phase=Phase.OBSERVING, message="Searching the twin.")
    if state.rest and now < state.rest.until:
        message = state.rest.reason + ("" if is_met else " The SLO may need more replicas.")
        return _update(state, phase=Phase.SETTLED if is_met else Phase.BACKING_OFF, message=message)
    if not (state.last_search and state.forecast):
        return _update(state, phase=Phase.OBSERVING, message="Collecting requests for the twin.")
    need = not is_met and _shortfall(state.last_search, state.forecast, len(observation.members))
    return _update(
        state, phase=Phase.SETTLED, message=need or "The twin finds no setting with clearly more capacity."
    )


def _shortfall(search: LastSearch, forecast: Forecast, replicas: int) -> str | None:
    """What it would take, when no setting meets the SLO at this load."""
    if search.out_of_reach:
        names = " and ".join(search.out_of_reach)
        return f"No setting can meet {names}, even for a lone request. Relax it, or use faster hardware."
    if forecast.capacity is None:
        return f"No setting is known to meet the SLO with {forecast.clients} clients on a replica."
    if not forecast.capacity:
        return "No setting meets all the targets together, even at a light load. Relax one of them."
    if forecast.capacity >= forecast.offered:
        return None
    asked = replicas * forecast.offered
    return (
        f"No setting meets the SLO at this load. It needs {math.ceil(asked / forecast.capacity)} replicas: "
        f"each gives {forecast.capacity:.0f} tokens/s within it, and {asked:.0f} are asked for."
    )


def _for(prediction: Prediction | None) -> str:
    return f", for {prediction}" if prediction else ""


def _watch_trial(
    state: TunerState,
    trial: ActiveTrial,
    observation: Observation,
    now: float,
    policy: Policy,
    advice: Advice,
) -> TunerState:
    news = conclude(trial, observation, policy.slo, now, advice.review)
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
        measured=conclusion.measured or (trial.showing and trial.showing.measured),
    )
    history = [*state.trials, finished][-MOST_TRIALS_KEPT:]
    state = _update(
        state, trial=None, trials=history, last_search=None, phase=Phase.OBSERVING, message=describe(finished)
    )
    if conclusion.result is Result.PROMOTED:
        return _update(state, knobs=trial.knobs, failures=0, rest=None)

    if conclusion.result is Result.VOIDED:
        in_a_row = len(list(takewhile(lambda each: each.result is Result.VOIDED, reversed(history))))
        is_due = in_a_row % _FAILURES_BEFORE_REST == 0 or in_a_row == MOST_TRIALS_KEPT
    else:
        state = _update(state, failures=state.failures + 1)
        in_a_row, is_due = state.failures, state.failures % _FAILURES_BEFORE_REST == 0
    if not is_due:
        return state
    seconds = min(_LONGEST_REST_SECONDS, FIRST_REST_SECONDS * 2 ** (in_a_row // _FAILURES_BEFORE_REST - 1))
    reason = f"{in_a_row} trials in a row were not promoted; in the last, {conclusion.reason}."
    return _update(
        state, rest=Rest(until=now + seconds, goal=trial.goal, reason=reason, was_met=trial.baseline.met)
    )


def _actions(state: TunerState, observation: Observation) -> list[SetKnobs]:
    actions = []
    for replica in observation.replicas:
        if state.trial and state.trial.replica == replica.name:
            actions.append(SetKnobs(replica.url, state.trial.knobs_in_force, state.trial.lease))  # renews it
        elif replica.knobs != (knobs := state.knobs.as_for(replica.knobs)) or replica.lease:
            actions.append(SetKnobs(replica.url, knobs))
    return actions


def describe(trial: FinishedTrial) -> str:
    return f"Trial {trial.number} {trial.result}: {trial.reason}."


def _update(state: TunerState, **changes: object) -> TunerState:
    return state.model_copy(update=changes)


def _digest(value: object) -> str:
    return sha256(json.dumps(value).encode()).hexdigest()[:12]
