"""Whether users can do without a replica. Pure."""

import math
from typing import NamedTuple

import numpy as np

from setpoint_tuner.assessment import Assessment
from setpoint_tuner.outcomes import Requests
from setpoint_tuner.slo import LATEST_SECONDS
from setpoint_tuner.state import TunerState

# The load on the other replicas, as a share of the least that they are known to give.
_SPARED_AT, _NEEDED_AT = 0.5, 0.75
_UNNOTICED = 0.01  # of the SLO's allowance. Well within its capacity, a busier replica still misses more.
_PEAK_SECONDS, _BUSY_SHARE = 300, 0.1


class Spare(NamedTuple):
    replica: str
    crowd: float


def spare_replica(state: TunerState, seen: Assessment, idle_seconds: float) -> Spare | None:
    observation, requests = seen.observation, seen.observation.requests
    if not (replicas := observation.replicas) or len(replicas) < len(observation.members):
        return None
    name, strain = max(each.name for each in replicas), _strain_without_one(state, seen)
    added_misses = (state.forecast and state.forecast.missed_more_without_one) or 0
    if strain > _SPARED_AT or added_misses > _UNNOTICED * seen.slo.allowance:
        return Spare(name, 1) if is_idle_since(seen, seen.now - idle_seconds) else None
    crowd = _peak_open(requests[requests.arrival > seen.now - _PEAK_SECONDS], _NEEDED_AT / max(strain, 0.1))
    return Spare(name, round(crowd / (len(replicas) - 1), 2))


def _peak_open(requests: Requests, times_the_load: float) -> float:
    """The most that would be open at once. Bursts grow more slowly than the load does."""
    if not len(requests):
        return 1
    counts = np.arange(1, len(requests) + 1) - np.sort(requests.end).searchsorted(requests.arrival)
    return float(times_the_load * counts.mean() + math.sqrt(times_the_load) * (counts.max() - counts.mean()))


def is_needed_back(state: TunerState, seen: Assessment, lent_since: float) -> bool:
    return not is_idle_since(seen, lent_since) and _strain_without_one(state, seen) > _NEEDED_AT


def is_idle_since(seen: Assessment, moment: float) -> bool:
    requests = seen.observation.requests
    return not (~requests.is_rejected & (requests.end > moment)).any()


def is_busy_since(seen: Assessment, moment: float) -> bool:
    """Enough to spoil the figures of an engine beside them."""
    since = max(moment, seen.now - LATEST_SECONDS)
    seconds = sum(step.seconds for each in seen.observation.replicas for step in each.steps_since(since))
    return seconds > _BUSY_SHARE * LATEST_SECONDS


def _strain_without_one(state: TunerState, seen: Assessment) -> float:
    forecast, count = state.forecast, len(seen.observation.replicas)
    measured = state.measured
    known = (
        measured.held_at if measured else forecast and forecast.capacity_range and forecast.capacity_range.low
    )
    if count < 2 or seen.is_missed or not (known and forecast and forecast.tokens_per_request):
        return math.inf
    return seen.offered(forecast.tokens_per_request) * count / (count - 1) / known
