"""Reality scores the twin: a fit replays the requests that came after it, before it is fitted to them."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Self

import numpy as np

from setpoint_engine.core.config import SchedulerConfig
from setpoint_engine.core.knobs import Knobs
from setpoint_tuner.evidence import Floats
from setpoint_tuner.forecast import Check, rounded
from setpoint_tuner.observation import Replica
from setpoint_tuner.outcomes import Requests
from setpoint_tuner.slo import Slo, Target, percentile
from setpoint_tuner.twin.cost import CostModel
from setpoint_tuner.twin.drafting import Drafting
from setpoint_tuner.twin.replay import Replay, Replayer
from setpoint_tuner.twin.traffic import Traffic
from setpoint_tuner.twin.window import as_traffic

FEWEST_SCORED, _ENOUGH_SCORED = 12, 600  # requests
_NEAR_TARGET = 0.25  # below this share of its target, a percentile decides nothing
_SHORT_SECONDS = 0.2  # a shorter wait is much of it HTTP and tokenising, which no step shows
_ALLOWANCES = (0.6, 1, 1.5)  # p97, p95 and p92.5, for an SLO at p95
_MOST_SLOWNESS, _HALVINGS = 8.0, 9


@dataclass(frozen=True)
class Fit:
    """What a forecast was made with."""

    time: float
    cost: CostModel
    drafting: Drafting


@dataclass(frozen=True)
class Stretch:
    """What one engine was sent, and how it did. Times are from leaving the gateway's queue."""

    knobs: Knobs
    traffic: Traffic
    seconds: dict[tuple[Target, float], float]  # by percentile
    mean_latency: float
    requests: int

    @classmethod
    def of(
        cls, replica: Replica, requests: Requests, since: float, slo: Slo, now: float, is_closed: bool
    ) -> Self | None:
        is_here = requests.went_to([replica.url]) & (requests.has_lengths | requests.is_open)
        here = requests[is_here].in_engine()
        is_new = (here.arrival >= replica.knobs_since) & (np.minimum(here.first_token, here.end) >= since)
        scored = here[is_new].whole()
        if not len(scored := scored[scored.has_lengths][-_ENOUGH_SCORED:]):
            return None
        # Earlier requests fill the engine, and later ones run beside the last that are scored.
        first, last = scored.arrival[0], scored.arrival[-1]
        start = max(first - 3 * (first - here.arrival[here.end >= first].min()), replica.knobs_since)
        here = here[(here.end >= start) & (here.arrival <= scored.end.max())]
        is_scored = (here.arrival >= first) & (here.arrival <= last) & here.has_lengths
        is_scored &= np.minimum(here.first_token, here.end) >= since
        pauses, most_open = _as_dispatched(here, start, is_closed)
        traffic = as_traffic(_with_lengths(here), pauses, is_scored=is_scored, most_open=most_open)
        seconds = {
            (name, each.percentile): percentile(scored, name, each, now) or 0
            for name in Target
            for each in _around(slo)
        }
        return cls(replica.knobs, traffic, seconds, float((scored.end - scored.arrival).mean()), len(scored))


def _with_lengths(requests: Requests) -> Requests:
    """One that is still open borrows another's lengths, more likely those of a long one."""
    known, rows = np.flatnonzero(requests.has_lengths), np.arange(len(requests))
    chances = (requests.end - requests.arrival)[known] + 1e-9
    rows[requests.is_open] = np.random.default_rng(0).choice(
        known, requests.is_open.sum(), p=chances / chances.sum()
    )
    return requests[rows]


def _as_dispatched(requests: Requests, start: float, is_closed: bool) -> tuple[Floats, Floats]:
    """The pause after each request, and the most that may be open once it is in.

    As the gateway did, the replay holds a request back until there is room for it. Otherwise, near an
    engine's limit, the least error in its speed would build a queue that it never had. In a closed loop
    the clients hold every request back, or the same error would empty a batch that they kept full.
    """
    ends = np.sort(requests.end)
    ended = ends.searchsorted(requests.arrival, "right")
    was_held = is_closed | (ends.searchsorted(requests.sent, "right") < ended)
    # The nearest end made its room, since an engine may tell of that before the answer has been relayed.
    halfway = (np.append(start, ends[:-1]) + ends) / 2
    ended = np.where(was_held, halfway.searchsorted(requests.arrival, "right"), ended)
    most_open = np.maximum(1, np.arange(1, len(requests) + 1) - ended) * requests.choices.max()
    return np.append(np.diff(np.maximum(requests.arrival, start)) * ~was_held[1:], 0), most_open


def stretches_since(
    fit: Fit, replicas: Sequence[Replica], requests: Requests, slo: Slo, now: float, is_closed: bool = False
) -> list[Stretch]:
    """Of as many replicas as it takes, or none if there are too few requests."""
    found = list[Stretch]()
    for replica in replicas:
        if sum(each.requests for each in found) < _ENOUGH_SCORED:
            found += filter(None, [Stretch.of(replica, requests, fit.time, slo, now, is_closed)])
    return found if sum(each.requests for each in found) >= FEWEST_SCORED else []


def score(
    fit: Fit, stretches: Sequence[Stretch], config: SchedulerConfig, slo: Slo, now: float
) -> Check | None:
    def replays(slowness: float, slo: Slo = slo) -> list[Replay]:
        cost = fit.cost.slowed(slowness)
        return [
            Replayer(config, cost, each.traffic, fit.drafting).once(each.knobs, slo) for each in stretches
        ]

    def pooled(values: Sequence[float]) -> float:
        return fmean(values, [each.requests for each in stretches])

    as_fitted = {each.percentile: replays(1, each) for each in _around(slo)}
    if not (stretches and all(each.seconds for each in next(iter(as_fitted.values())))):
        return None
    low, high = 1 / _MOST_SLOWNESS, _MOST_SLOWNESS
    observed = pooled([each.mean_latency for each in stretches])
    for _ in range(_HALVINGS):
        middle = math.sqrt(low * high)
        is_too_fast = pooled([each.mean_seconds[Target.LATENCY] for each in replays(middle)]) < observed
        low, high = (middle, high) if is_too_fast else (low, middle)

    def check_of(name: Target) -> Check | None:
        floor = min(_SHORT_SECONDS, _NEAR_TARGET * slo.targets.get(name, math.inf))
        checks = [
            Check(
                time=now,
                target=name,
                percentile=at,
                predicted=rounded(pooled([each.seconds[name] for each in predictions])),
                measured=measured,
                floor=rounded(floor) if measured < floor else None,
                slowness=rounded(math.sqrt(low * high)),
            )
            for at, predictions in as_fitted.items()
            if (measured := rounded(pooled([each.seconds[name, at] for each in stretches])))
        ]
        return sorted(checks, key=lambda each: each.error)[len(checks) // 2] if checks else None

    # Whole answers always count, since they sum up every step.
    floors = {name: _NEAR_TARGET * slo.targets.get(name, math.inf) for name in Target} | {Target.LATENCY: 0}
    checks = filter(None, map(check_of, Target))
    telling = (each for each in checks if max(each.predicted, each.measured) > floors[each.target])
    return max(telling, key=lambda each: each.error, default=None)


def _around(slo: Slo) -> list[Slo]:
    """The middle error of three percentiles counts. One alone may sit between two kinds of step."""
    return [Slo(round(100 - 100 * slo.allowance * times, 4), slo.targets) for times in _ALLOWANCES]
