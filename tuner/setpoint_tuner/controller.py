"""The tuner's decision, as a pure function: `(state, observation, now) -> (state, actions)`."""

import json
from dataclasses import dataclass
from hashlib import sha256
from itertools import takewhile

from setpoint_engine.core.knobs import Knobs
from setpoint_tuner.assessment import Assessment
from setpoint_tuner.deciding.agenda import (
    Advice,
    Ask,
    Topic,
    may_propose,
    next_topic,
    progress_to_first_search,
    situation,
)
from setpoint_tuner.deciding.promotion import Findings, Outlook, Review
from setpoint_tuner.deciding.trial import Conclusion, advance, baseline_of
from setpoint_tuner.deciding.truthful import held_to_reality, shortfall
from setpoint_tuner.forecast import Forecast, rounded
from setpoint_tuner.history import extended
from setpoint_tuner.observation import Observation
from setpoint_tuner.policy import Mode, Policy
from setpoint_tuner.probing.consequences import corrected, shown_loss
from setpoint_tuner.state import (
    MOST_TRIALS_KEPT,
    ActiveTrial,
    Fallback,
    FinishedTrial,
    LastSearch,
    Phase,
    Rest,
    Result,
    TunerState,
)

# Whatever defeats one trial after another would go on doing so.
_FAILURES_BEFORE_REST, FIRST_REST_SECONDS, _LONGEST_REST_SECONDS = 3, 120, 3600
_REST_AFTER_A_LOSS_SECONDS = 86400  # or the twin would make the same mistake again at once
_ERRORS_OF_CHANCE = 2  # standard errors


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
    *,
    advice: Advice | None = None,
    assessment: Assessment | None = None,
) -> tuple[TunerState, list[SetKnobs | Ask]]:
    """The new state is to be saved before the actions are taken, so that no trial runs unrecorded.

    `advice` is the twin's answer to an earlier `Ask`. A caller that has an `assessment` passes it.
    """
    seen = assessment or Assessment.of(state, observation, policy.slo, now)
    state = follow_spec(state, policy, now)
    if observation.fixed and not observation.replicas:
        why = next(iter(observation.fixed.values())).why
        state = pause(
            state, f"Tuning is off, because {why}. Engines keep the knobs that they start with.", now
        )
        return state.updated(phase=Phase.DISABLED), []
    if policy.defaults is None:
        return pause(state, "Waiting for an engine to tell its defaults.", now), []

    state = with_figures(state, seen, policy, advice if isinstance(advice, Outlook) else None)
    if policy.mode is Mode.DISABLED:
        state = state.updated(phase=Phase.DISABLED, message="Tuning is off. The spec's knobs are in force.")
    elif fallback := _fallback(state, seen):
        state = _finish_trial(state, Conclusion(Result.VOIDED, "the promoted knobs couldn't keep up"), now)
        state = _with_knobs(state, policy.start).updated(
            fallback=fallback, phase=Phase.OBSERVING, message=str(fallback)
        )
    elif state.knobs != policy.start and (loss := shown_loss(state)):
        state = _finish_trial(
            state, Conclusion(Result.VOIDED, "the promoted knobs were measured as a loss"), now
        )
        rest = Rest(until=now + _REST_AFTER_A_LOSS_SECONDS, reason=loss, was_met=not seen.is_missed)
        state = _with_knobs(state, policy.start).updated(rest=rest, phase=Phase.SETTLED, message=loss)
    elif state.trial is None:
        state = _consider_trial(state, seen, policy, advice if isinstance(advice, Findings) else None)
    elif isinstance(
        news := advance(state.trial, seen, advice if isinstance(advice, Review) else None), Conclusion
    ):
        state = _finish_trial(state, news, now)
    else:
        state = state.updated(trial=news)
    if state.phase in (Phase.SETTLED, Phase.BACKING_OFF) and not state.settled_at:
        state = state.updated(settled_at=now)
    unsaved = state.recommendation or (state.knobs if state.knobs != policy.start else None)
    state = state.updated(patch=unsaved and policy.as_patch(unsaved), gain=unsaved and state.gain)
    asks = [Ask(topic, seen.is_missed)] if (topic := next_topic(state, seen, policy)) else []
    return state, [*_knobs_to_set(state, observation), *asks]


def follow_spec(state: TunerState | None, policy: Policy, now: float) -> TunerState:
    """The user's edit wins: it voids any trial, and an edited knob replaces its promoted value."""
    rules = _digest(
        [policy.mode, policy.slo.percentile, policy.slo.targets, *map(policy.bounds, policy.knobs)]
    )
    seen = {"spec_knobs": dict(policy.given), "subject": _digest(policy.subject), "rules": rules}
    if state is None:
        return TunerState(knobs=policy.start).updated(**seen)
    if all(getattr(state, name) == value for name, value in seen.items()):
        return state

    knobs = policy.start
    if policy.mode is Mode.APPLY and state.subject == seen["subject"]:
        edited = [knob for knob in policy.knobs if state.spec_knobs.get(knob) != policy.given.get(knob)]
        knobs = policy.fit(state.knobs, {knob: knobs[knob] for knob in edited})
    is_new_problem = (state.subject, state.rules) != (seen["subject"], rules)
    if not is_new_problem and policy.start == state.knobs == knobs:  # it has saved what was promoted
        forecast = state.forecast and state.forecast.model_copy(update={"fall_back_at": None})
        return state.updated(forecast=forecast, **seen)
    state = _with_knobs(_finish_trial(state, Conclusion(Result.VOIDED, "the spec changed"), now), knobs)
    return state.updated(
        failures=0,
        rest=None,
        recommendation=None,
        patch=None,
        forecast=state.forecast if state.subject == seen["subject"] else None,
        fallback=None,
        settled_at=None,
        spec_changed_at=now if is_new_problem else state.spec_changed_at,
        **seen,
    )


def pause(state: TunerState, why: str, now: float) -> TunerState:
    """For when the control loop stops running the deployment, so that no trial is blamed for that."""
    state = _finish_trial(state, Conclusion(Result.VOIDED, "tuning was interrupted"), now)
    return state.updated(phase=Phase.WAITING, message=why)


def with_figures(
    state: TunerState, seen: Assessment, policy: Policy, outlook: Outlook | None = None
) -> TunerState:
    """The latest forecast, and the gain that rests on it, as far as what is observed bears them out."""
    if outlook:
        trials = [
            each.model_copy(update={"gain": part.mean, "gain_range": part})
            if (part := outlook.gains.get(each.number))
            else each
            for each in state.trials
        ]
        state = state.updated(forecast=outlook.forecast, gain=outlook.gain, trials=trials)
    replicas, requests = seen.observation.replicas, seen.observation.requests
    state = state.updated(history=extended(state.history, requests, seen.slo, len(replicas), seen.now))
    if not state.forecast:
        return state
    forecast = held_to_reality(corrected(state.forecast, state.measured), seen, policy.hourly_price)
    gain = state.gain if forecast.trusted else None
    if gain and forecast.capacity_range:
        gain = gain.model_copy(update={"tokens_per_second": forecast.capacity_range})
    return state.updated(forecast=forecast, gain=gain)


def _with_knobs(state: TunerState, knobs: Knobs) -> TunerState:
    """What was predicted for other knobs, or another SLO, no longer holds."""
    stale = dict.fromkeys(("tokens_per_request", "out_of_reach", "fall_back_at"))
    forecast = state.forecast and state.forecast.distrusted().model_copy(update=stale)
    return state.updated(knobs=knobs, forecast=forecast, gain=None, last_search=None)


def _fallback(state: TunerState, seen: Assessment) -> Fallback | None:
    """Promoted knobs must never leave users worse off than the spec's would, so this waits for no trial."""
    forecast = state.forecast
    if not (forecast and forecast.fall_back_at and forecast.tokens_per_request and seen.observation.replicas):
        return None
    load = seen.offered(forecast.tokens_per_request)
    # A burst that passes is no reason, unless requests are suffering from it.
    doubt = 0 if seen.is_missed else _ERRORS_OF_CHANCE * seen.demand.error / max(seen.demand.rate, 1e-9)
    if load * (1 - doubt) > forecast.fall_back_at or seen.is_shedding:
        return Fallback(time=seen.now, knobs=state.knobs, load=rounded(load))
    return None


def _consider_trial(
    state: TunerState, seen: Assessment, policy: Policy, findings: Findings | None
) -> TunerState:
    observation, now = seen.observation, seen.now
    replicas = [each for each in observation.replicas if each.knobs == state.knobs and each.lease is None]
    if not replicas or observation.outcomes is None:
        return state.updated(phase=Phase.WAITING, message="Waiting for the engines and the gateway.")
    if not (findings and state.forecast and may_propose(state.forecast, seen, policy)):
        return _wait(state, seen, policy)
    state = _remember(state, state.forecast, findings, now)
    knobs, prediction = findings.candidate, findings.prediction
    if not knobs:
        return _wait(state, seen, policy)
    is_trusted = state.forecast and state.forecast.trusted
    aim = f", predicted to give {prediction}" if prediction and is_trusted else ""
    if policy.mode is Mode.RECOMMEND:
        return state.updated(phase=Phase.RECOMMENDING, message=f"Untried{aim}: {knobs}", recommendation=knobs)

    replica = max(replicas, key=lambda each: len(each.steps))
    trial = ActiveTrial(
        number=state.trials_run + 1,
        knobs=knobs,
        started=now,
        replica=replica.name,
        instance=replica.instance,
        baseline=baseline_of(replica, seen, policy.slo.without((prediction and prediction.leaves_out) or ())),
        prediction=prediction,
        stage_since=now,
    )
    message = f"Trial {trial.number}{aim}: {knobs}"
    return state.updated(phase=Phase.TRIAL, message=message, trial=trial, trials_run=trial.number)


def _remember(state: TunerState, forecast: Forecast, findings: Findings, now: float) -> TunerState:
    search = LastSearch(
        time=now,
        requests=forecast.requests,
        situation=situation(forecast),
        out_of_reach=findings.out_of_reach,
    )
    forecast = forecast.model_copy(update={"explanation": findings.explanation or forecast.explanation})
    return state.updated(last_search=search, forecast=forecast, recommendation=None, rest=None)


def _wait(state: TunerState, seen: Assessment, policy: Policy) -> TunerState:
    """Says why there is no trial."""
    forecast, search = state.forecast, state.last_search
    if state.recommendation:
        return state.updated(phase=Phase.RECOMMENDING)
    if next_topic(state, seen, policy) is Topic.SEARCH:
        return state.updated(phase=Phase.OBSERVING, message="Searching for better knobs.")
    if state.rest and seen.now < state.rest.until:
        message = state.rest.reason + " The SLO may need more replicas." * seen.is_missed
        return state.updated(phase=Phase.BACKING_OFF if seen.is_missed else Phase.SETTLED, message=message)
    if forecast and forecast.checks and forecast.tokens_per_request and not forecast.trusted:
        message = "The simulator's predictions don't match what requests get, so it isn't trusted for now."
        # A twin that stays wrong must not keep the gateway waiting for a first search.
        is_stuck = search or forecast.stays_wrong
        return state.updated(phase=Phase.SETTLED if is_stuck else Phase.OBSERVING, message=message)
    if not (search and forecast):
        return state.updated(phase=Phase.OBSERVING, message=progress_to_first_search(state.message, seen))
    message = (
        shortfall(search, forecast, seen) or "The simulator finds no setting with clearly more capacity."
    )
    return state.updated(phase=Phase.SETTLED, message=message)


def _finish_trial(state: TunerState, conclusion: Conclusion, now: float) -> TunerState:
    if (trial := state.trial) is None:
        return state
    finished = FinishedTrial(
        number=trial.number,
        knobs=trial.knobs,
        against=trial.baseline.knobs,
        started=trial.started,
        ended=now,
        result=conclusion.result,
        reason=conclusion.reason,
        gain=conclusion.gain and conclusion.gain.mean,
        gain_range=conclusion.gain,
        prediction=trial.prediction,
        measured=conclusion.measured or trial.measured,
        before=trial.baseline.observed,
    )
    history = [*state.trials, finished][-MOST_TRIALS_KEPT:]
    state = state.updated(
        trial=None, trials=history, last_search=None, phase=Phase.OBSERVING, message=describe(finished)
    )
    if conclusion.result is Result.PROMOTED:
        return _with_knobs(state, trial.knobs).updated(failures=0, rest=None)

    if conclusion.result is Result.VOIDED:
        in_a_row = len(list(takewhile(lambda each: each.result is Result.VOIDED, reversed(history))))
        is_due = in_a_row % _FAILURES_BEFORE_REST == 0 or in_a_row == MOST_TRIALS_KEPT
    else:
        state = state.updated(failures=state.failures + 1)
        in_a_row, is_due = state.failures, state.failures % _FAILURES_BEFORE_REST == 0
    if not is_due:
        return state
    seconds = min(_LONGEST_REST_SECONDS, FIRST_REST_SECONDS * 2 ** (in_a_row // _FAILURES_BEFORE_REST - 1))
    reason = f"{in_a_row} trials in a row were not promoted; in the last, {conclusion.reason}."
    return state.updated(rest=Rest(until=now + seconds, reason=reason, was_met=trial.baseline.met))


def _knobs_to_set(state: TunerState, observation: Observation) -> list[SetKnobs]:
    actions = []
    for replica in observation.replicas:
        if state.trial and state.trial.replica == replica.name:
            actions.append(SetKnobs(replica.url, state.trial.knobs_in_force, state.trial.lease))  # renews it
        elif replica.knobs != (knobs := state.knobs.as_for(replica.knobs)) or replica.lease:
            actions.append(SetKnobs(replica.url, knobs))
    return actions


def describe(trial: FinishedTrial) -> str:
    return f"Trial {trial.number} {trial.result}: {trial.reason}."


def _digest(value: object) -> str:
    return sha256(json.dumps(value).encode()).hexdigest()[:12]
