"""What to ask the twin next, and how its answers come back. Pure."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

from setpoint_tuner.deciding.promotion import Findings, Question, Review, find, review
from setpoint_tuner.forecast import Forecast, cost_of_a_million
from setpoint_tuner.observation import Observation, Outcome
from setpoint_tuner.policy import Mode, Policy
from setpoint_tuner.slo import Target, is_surely_missed
from setpoint_tuner.state import FinishedTrial, Result, TunerState
from setpoint_tuner.twin.calibration import Calibration
from setpoint_tuner.twin.explaining import measured_percentile, renewed
from setpoint_tuner.twin.window import WINDOW_REQUESTS, latest_workload
from setpoint_tuner.twin.worlds import WORLD_REQUESTS

_FORECAST_SECONDS = 60  # as long as a verdict looks back
_MEMORY_SECONDS = 3600  # after which a trial's lesson, and a search's findings, may no longer hold
_FEWEST_TO_SEARCH = 60  # which show a p95. With nothing wrong there is no hurry, and it waits for twice that
_WINDOW_GROWTH = 4  # halves the spread that the traffic gives the worlds
_CHANGE = 1.3  # in capacity or load: more than drift, or chance in a window, accounts for


@dataclass(frozen=True)
class Advice:
    """The twin's answer to one question, or nothing yet."""

    forecast: Forecast | None = None
    findings: Findings | None = None
    review: Review | None = None


Job = Callable[[], Advice]


def next_job(
    state: TunerState, observation: Observation, policy: Policy, now: float, calibration: Calibration
) -> Job | None:
    """It can run in another process."""
    outcomes, trial = observation.outcomes, state.trial
    if not (outcomes and observation.replicas and policy.defaults):
        return None
    needs_forecast = not trial and _needs_forecast(state, outcomes, policy, now)
    needs_review = trial and trial.showing and trial.showing.in_review
    if not (needs_forecast or needs_review or (not trial and needs_search(state, outcomes, policy, now))):
        return None
    replicas = len(observation.replicas)
    is_urgent = bool(trial and not trial.baseline.met) or is_surely_missed(outcomes, policy.slo, now)
    workload = latest_workload(outcomes, replicas, is_urgent=is_urgent)
    if not (workload and (measurements := calibration.measurements(observation.replicas))):
        return None
    config = observation.replicas[0].config
    question = Question(
        config, policy, state.knobs, workload, replicas, measurements, now, lessons_of(state, now), trial
    )
    if needs_forecast:
        measured = measured_percentile(observation, policy.slo, len(workload.requests), now)
        return partial(_forecast, question, state.forecast, measured)
    return partial(_review if trial else _find, question)


def needs_search(state: TunerState, outcomes: Sequence[Outcome], policy: Policy, now: float) -> bool:
    forecast, last, rest = state.forecast, state.last_search, state.rest
    is_missed = bool(rest or not last) and is_surely_missed(outcomes, policy.slo, now)
    is_resting = rest and now < rest.until and not (rest.was_met and is_missed)
    if policy.mode is Mode.DISABLED or is_resting or not forecast:
        return False
    if last is None:
        return forecast.requests >= min(_requests_to_search(forecast, is_missed=is_missed), WORLD_REQUESTS)
    has_grown = (
        forecast.requests >= min(_WINDOW_GROWTH * last.requests, WINDOW_REQUESTS) > _CHANGE * last.requests
    )
    pairs = zip(situation(forecast), last.situation, strict=False)
    has_changed = any(max(pair) > _CHANGE * min(pair) for pair in pairs)
    return has_grown or has_changed or forecast.time > last.time + _MEMORY_SECONDS


def _requests_to_search(forecast: Forecast, *, is_missed: bool) -> float:
    """A burst is one piece of evidence, however many requests it has. An overload shows through that noise,
    and the sooner the greater it is."""
    noise = forecast.burstiness or 1
    if is_missed:
        noise *= min(1, (forecast.capacity or 0) / forecast.offered)
    return _FEWEST_TO_SEARCH * max(1, noise) ** 2 * (1 if is_missed else 2)


def situation(forecast: Forecast) -> list[float]:
    """Other lengths or other hardware change the capacity. The load matters only where it is beyond that."""
    capacity = forecast.capacity or 0
    return [capacity, max(capacity, forecast.offered), forecast.clients or 0]


def lessons_of(state: TunerState, now: float) -> list[FinishedTrial]:
    since = max(now - _MEMORY_SECONDS, state.spec_changed_at or 0)
    return [each for each in state.trials if each.ended > since and each.result is not Result.VOIDED]


def _needs_forecast(state: TunerState, outcomes: Sequence[Outcome], policy: Policy, now: float) -> bool:
    last = state.forecast
    if not last or last.time <= max(
        state.trials[-1].ended if state.trials else 0, state.spec_changed_at or 0
    ):
        return True
    news = sum((each.end or -math.inf) > last.time for each in outcomes)
    # A minute's wait for traffic that is a fifth new, and longer for less.
    is_old = (now - last.time) * min(1, 5 * news / last.requests) >= _FORECAST_SECONDS
    has_doubled = news >= last.requests < WINDOW_REQUESTS
    return (
        is_old
        or has_doubled
        or last.cost_per_million_tokens != cost_of_a_million(policy.hourly_price, last.offered)
    )


def _forecast(question: Question, last: Forecast | None, measured: tuple[Target, float] | None) -> Advice:
    forecast = renewed(
        last,
        question.likeliest_world(),
        question.present,
        requests=len(question.workload.requests),
        step_error=question.measurements.error,
        measured=measured,
        price=question.policy.hourly_price,
        now=question.now,
    )
    return Advice(forecast=forecast)


def _find(question: Question) -> Advice:
    return Advice(findings=find(question))


def _review(question: Question) -> Advice:
    return Advice(review=review(question))
