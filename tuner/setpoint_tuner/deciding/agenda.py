"""What to ask the twin next, and what it is told. Pure."""

from collections.abc import Callable
from dataclasses import dataclass
from enum import StrEnum

from setpoint_tuner.assessment import Assessment
from setpoint_tuner.deciding.promotion import Findings, Outlook, Question, Review, find, foresee, review
from setpoint_tuner.deciding.trial import STAGE_SECONDS
from setpoint_tuner.forecast import CHECKS_TRUSTED, Forecast
from setpoint_tuner.policy import Mode, Policy
from setpoint_tuner.state import FinishedTrial, Result, Stage, TunerState
from setpoint_tuner.stored import format_age
from setpoint_tuner.twin.calibration import Measurements
from setpoint_tuner.twin.scoring import FEWEST_SCORED, Fit, stretches_since
from setpoint_tuner.twin.window import FEWEST_REQUESTS, WINDOW_REQUESTS, latest_traffic

_FORECAST_SECONDS, _URGENT_FORECAST_SECONDS = 60, 15
_NEWS = 120  # requests, or a fifth of the window. With fewer, the wait for a forecast is longer.
_MEMORY_SECONDS = 3600  # after which a trial's lesson, and a search's findings, may no longer hold
_FEWEST_TO_SEARCH = 120  # with nothing wrong there is no hurry
_WINDOW_GROWTH = 4  # halves the spread that the traffic gives the worlds
_CHANGE = 1.3  # in capacity or load: more than drift, or chance in a window, accounts for

Advice = Outlook | Findings | Review


class Topic(StrEnum):
    FORECAST = "forecast"
    SEARCH = "search"
    REVIEW = "review"


ANSWERS: dict[Topic, Callable[[Question], Advice]] = {
    Topic.FORECAST: foresee,
    Topic.SEARCH: find,
    Topic.REVIEW: review,
}


@dataclass(frozen=True)
class Ask:
    """A question for the twin. It is asked on every pass until it has been answered."""

    topic: Topic
    is_urgent: bool  # requests are missing the SLO meanwhile


def next_topic(state: TunerState, seen: Assessment, policy: Policy) -> Topic | None:
    if not (seen.observation.outcomes and seen.observation.replicas):
        return None
    if trial := state.trial:
        has_control = trial.stage is Stage.CONTROL and seen.now - trial.stage_since >= STAGE_SECONDS
        return Topic.REVIEW if trial.stage is Stage.REVIEW or has_control else None
    if not (forecast := state.forecast) or is_outdated(forecast, state):
        return Topic.FORECAST
    if needs_search(state, forecast, seen, policy):
        return Topic.SEARCH
    return Topic.FORECAST if _is_due(forecast, seen) else None


def question_for(
    state: TunerState, seen: Assessment, policy: Policy, measurements: Measurements, last_fit: Fit | None
) -> Question | None:
    """None until enough requests have ended."""
    observation, now, trial = seen.observation, seen.now, state.trial
    replicas, requests = observation.replicas, observation.requests
    is_urgent = seen.is_missed or bool(trial and not trial.baseline.met)
    if not (traffic := latest_traffic(requests, len(replicas), is_urgent=is_urgent)):
        return None
    latest = requests[requests.has_lengths][-len(traffic) :]
    tokens_per_request = traffic.output_tokens / len(traffic) * float(latest.choices.mean())
    load = seen.offered(tokens_per_request)
    fallback = state.fallback
    peak = fallback.load if fallback and now < fallback.time + _MEMORY_SECONDS else 0
    scored = [each for each in replicas if not trial or each.name == trial.replica]
    is_closed = bool(traffic.clients)
    return Question(
        config=replicas[0].config,
        policy=policy,
        state=state,
        traffic=traffic,
        measurements=measurements,
        now=now,
        replicas=len(replicas),
        tokens_per_request=tokens_per_request,
        load=load,
        load_to_keep_up_with=max(load, peak),
        is_missed=seen.is_missed,
        lessons=_lessons(state, now),
        last_fit=last_fit,
        stretches=stretches_since(last_fit, scored, requests, policy.slo, now, is_closed) if last_fit else (),
    )


def is_outdated(forecast: Forecast, state: TunerState) -> bool:
    """It is of other knobs, or of another spec."""
    changes = (
        state.trials and state.trials[-1].ended,
        state.spec_changed_at,
        state.fallback and state.fallback.time,
    )
    return not forecast.tokens_per_request or forecast.time < max(each or 0 for each in changes)


def needs_search(state: TunerState, forecast: Forecast, seen: Assessment, policy: Policy) -> bool:
    last, rest = state.last_search, state.rest
    is_resting = rest and seen.now < rest.until and not (rest.was_met and seen.is_missed)
    if policy.mode is Mode.DISABLED or is_resting or not may_propose(forecast, seen, policy):
        return False
    if last is None:
        return forecast.requests >= (FEWEST_REQUESTS if seen.is_missed else _FEWEST_TO_SEARCH)
    has_grown = (
        forecast.requests >= min(_WINDOW_GROWTH * last.requests, WINDOW_REQUESTS) > _CHANGE * last.requests
    )
    pairs = zip(situation(forecast), last.situation, strict=False)
    has_changed = any(max(pair) > _CHANGE * min(pair) > 0 for pair in pairs)
    return has_grown or has_changed or forecast.time > last.time + _MEMORY_SECONDS


def progress_to_first_search(last_message: str, seen: Assessment) -> str:
    """In whole sixths, so that status isn't written anew for each request."""
    requests, stride = seen.observation.requests, _FEWEST_TO_SEARCH // 6
    arrivals = requests.arrival[requests.has_lengths]
    if len(arrivals) >= _FEWEST_TO_SEARCH:
        return "Checking the simulator against new requests."
    so_far = f"Collecting requests: {len(arrivals) // stride * stride} of about {_FEWEST_TO_SEARCH}."
    if len(arrivals) < stride:
        return f"Collecting requests. Tuning starts after about {_FEWEST_TO_SEARCH}."
    seconds = (seen.now - float(arrivals.min())) * (_FEWEST_TO_SEARCH / len(arrivals) - 1)
    return last_message if last_message.startswith(so_far) else f"{so_far} About {format_age(seconds)} to go."


def may_propose(forecast: Forecast, seen: Assessment, policy: Policy) -> bool:
    """A miss may be a slow spell that will pass, so the twin must have been scored on it.

    If the miss lasts, even an untrusted twin may guess at a way out, since requests then judge the trial.
    """
    if not seen.is_missed:
        return forecast.trusted
    during_miss = [each.during_miss for each in forecast.checks[-CHECKS_TRUSTED:]]
    if not (during_miss and during_miss[-1]):
        return False
    has_lasted = during_miss.count(True) == CHECKS_TRUSTED
    return forecast.trusted or (policy.mode is Mode.APPLY and (forecast.is_scored_well or has_lasted))


def situation(forecast: Forecast) -> list[float]:
    """Other lengths or other hardware change the capacity. The load matters only where it is beyond that."""
    capacity = forecast.capacity_range.mean if forecast.capacity_range else 0
    return [capacity, max(capacity, forecast.offered), forecast.clients or 0]


def _lessons(state: TunerState, now: float) -> list[FinishedTrial]:
    since = max(now - _MEMORY_SECONDS, state.spec_changed_at or 0)
    return [each for each in state.trials if each.ended > since and each.result is not Result.VOIDED]


def _is_due(last: Forecast, seen: Assessment) -> bool:
    requests = seen.observation.requests
    news = int(((requests.end > last.time) & requests.has_lengths).sum())
    is_urgent = seen.is_missed or not last.trusted or last.replicas != len(seen.observation.replicas)
    seconds = (seen.now - last.time) * min(1, news / min(_NEWS, last.requests / 5))
    return news >= FEWEST_SCORED and seconds >= (_URGENT_FORECAST_SECONDS if is_urgent else _FORECAST_SECONDS)
