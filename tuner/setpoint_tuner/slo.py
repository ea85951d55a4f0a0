"""Judges an SLO as a client would: waiting counts, and so do failures and requests that are overdue."""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import StrEnum

import numpy as np

from setpoint_tuner.evidence import Floats, Samples, Tally
from setpoint_tuner.outcomes import Outcome, Requests

LATEST_SECONDS, OLDEST_SECONDS = 60, 900  # a verdict looks back at least and at most so far
_BACKLOG_SECONDS = 120
_QUEUED_TOGETHER = 5  # one burst leaves several requests waiting, so these are one piece of evidence


class Target(StrEnum):
    LATENCY = "latency"
    FIRST_TOKEN = "timeToFirstToken"
    INTER_TOKEN = "interTokenLatency"


class Verdict(StrEnum):
    MET = "met"
    MISSED = "missed"
    UNKNOWN = "unknown"


@dataclass(frozen=True)
class Slo:
    percentile: float = 95
    targets: Mapping[Target, float] = field(default_factory=dict)  # in seconds

    @property
    def allowance(self) -> float:
        """The share that may miss a target."""
        return (100 - self.percentile) / 100

    @property
    def requests_needed(self) -> int:
        """About so many with no miss show that the percentile holds: 64 for p95."""
        return math.ceil(-3.28 / math.log1p(-self.allowance))

    @property
    def waits(self) -> dict[Target, float]:
        """The targets that time in a queue can break."""
        return {name: limit for name, limit in self.targets.items() if name is not Target.INTER_TOKEN}

    def without(self, targets: Collection[Target]) -> "Slo":
        return Slo(
            self.percentile, {name: limit for name, limit in self.targets.items() if name not in targets}
        )


@dataclass(frozen=True)
class Reading:
    seconds: float | None  # infinite when the percentile falls on requests that were lost
    verdict: Verdict
    since: float = math.inf  # the verdict is of requests that came from then on
    tally: Tally = field(default_factory=Tally)


@dataclass(frozen=True)
class Judgement:
    readings: Mapping[Target, Reading]
    is_falling_behind: bool = False  # a queue grows, and no target would show it

    @property
    def missed(self) -> list[Target]:
        return [target for target, reading in self.readings.items() if reading.verdict is Verdict.MISSED]

    @property
    def verdict(self) -> Verdict:
        if self.missed or self.is_falling_behind:
            return Verdict.MISSED
        all_met = all(reading.verdict is Verdict.MET for reading in self.readings.values())
        return Verdict.MET if all_met else Verdict.UNKNOWN

    def never_met(self) -> "Judgement":
        """For when only some of what clients got is known. A miss stands."""
        met = {name: each for name, each in self.readings.items() if each.verdict is Verdict.MET}
        unknown = {name: replace(each, verdict=Verdict.UNKNOWN) for name, each in met.items()}
        return replace(self, readings={**self.readings, **unknown})


def judge(
    outcomes: Sequence[Outcome] | Requests,
    slo: Slo,
    now: float,
    last: Mapping[Target, Verdict] | None = None,
    promoted_at: float = -math.inf,
) -> Judgement:
    """A verdict in `last` stands for as long as the requests still lean its way."""
    requests = Requests.of(outcomes)
    readings = {
        name: read(requests, name, slo, now, last=(last or {}).get(name), promoted_at=promoted_at)
        for name in slo.targets
    }
    if slo.waits or not slo.targets:
        return Judgement(readings)
    return Judgement(readings, backlog(requests, now - _BACKLOG_SECONDS, now).is_above(slo.allowance))


def read(
    outcomes: Sequence[Outcome] | Requests,
    target: Target,
    slo: Slo,
    now: float,
    *,
    last: Verdict | None = None,
    promoted_at: float = -math.inf,
) -> Reading:
    """Of the requests since the share that miss last changed."""
    requests, limit = Requests.of(outcomes), slo.targets.get(target, math.inf)
    requests = requests[requests.is_judged & (requests.end >= now - OLDEST_SECONDS)]
    history = samples(requests, target, limit, now)
    if not history.total.any():
        return Reading(None, Verdict.UNKNOWN)
    since, tally = history.latest(LATEST_SECONDS, promoted_at)

    leaning = Verdict.MISSED if tally.share > slo.allowance else Verdict.MET
    # Quick answers come first, so those that overtook one that may yet be late show nothing.
    pending = requests.arrival[requests.is_open & (history.total == 0) & (target in slo.waits)]
    counted = history.arrivals[(history.total > 0) & (history.arrivals >= since)]
    settled = Tally(tally.missed, tally.total * float(np.mean(counted <= pending.min(initial=now))))
    is_shown = tally.is_above(slo.allowance) or settled.is_below(slo.allowance)
    verdict = leaning if is_shown or last is leaning else Verdict.UNKNOWN
    # The figure is of the latest requests, unless by chance those would contradict the verdict.
    requests = requests[requests.arrival >= since]
    enough = np.sort(requests.end[~requests.is_open])[-slo.requests_needed :].min(initial=now)
    seconds = percentile(requests[requests.end >= min(enough, now - LATEST_SECONDS)], target, slo, now)
    if seconds is None or (verdict is leaning and (seconds > limit) != (verdict is Verdict.MISSED)):
        seconds = percentile(requests, target, slo, now)
    return Reading(seconds, verdict, since, tally)


def samples(requests: Requests, target: Target, limit: float, now: float) -> Samples:
    if target is not Target.INTER_TOKEN:
        waits = _waits(requests, target, limit, now)
        return Samples.of(requests.arrival, waits > limit, ~np.isnan(waits))
    unfinished = requests.is_lost * _typical_gaps(requests) + (_silences(requests, now) > limit)
    is_served = ~requests.is_lost
    missed, total = is_served * requests.gaps_over(limit), is_served * requests.gaps
    return Samples(requests.arrival, missed + unfinished, 1.0 * total + unfinished)


def percentile(requests: Requests, target: Target, slo: Slo, now: float) -> float | None:
    limit = slo.targets.get(target, math.inf)
    if target is Target.INTER_TOKEN:
        silences, lost = _silences(requests, now), requests.is_lost.sum() * _typical_gaps(requests)
        parts = [requests[~requests.is_lost].all_gaps(), silences[silences > limit], np.full(lost, math.inf)]
        values = np.concatenate(parts)
    else:
        values = (waits := _waits(requests, target, limit, now))[~np.isnan(waits)]
    return float(np.percentile(values, slo.percentile, method="inverted_cdf")) if len(values) else None


def backlog(requests: Requests, since: float, now: float) -> Tally:
    """Of the first half's arrivals, the growth in the queue that outlasts the second half."""
    judged = requests[requests.is_judged & (requests.end >= since)]
    moments = np.array([since, *np.linspace((since + now) / 2, now, 20)])
    arrived = judged.arrival.searchsorted(moments)
    # Both must grow: other knobs also move requests between waiting and running, with no harm.
    leavings = (np.minimum(judged.first_token, judged.end), judged.end)
    queues = [arrived - np.sort(left).searchsorted(moments) for left in leavings]
    growth = max(0, min(queue[1:].min() - queue[0] for queue in queues))
    return Tally(float(growth) / _QUEUED_TOGETHER, float(arrived[1] - arrived[0]) / _QUEUED_TOGETHER)


def _waits(requests: Requests, target: Target, limit: float, now: float) -> Floats:
    """An unfinished request says nothing until it is overdue."""
    elapsed = np.where(requests.is_open, now, requests.end) - requests.arrival
    waits = np.where(elapsed > limit, elapsed, np.nan)
    if target is Target.LATENCY:
        waits[requests.is_ok] = elapsed[requests.is_ok]
    else:
        waits[requests.is_ok] = np.nan  # it had one, but its engine's record may be lost
        is_answered = np.isfinite(requests.first_token)
        waits[is_answered] = (requests.first_token - requests.arrival)[is_answered]
    waits[requests.is_lost] = math.inf
    return waits


def _silences(requests: Requests, now: float) -> Floats:
    return np.where(requests.is_open, now - requests.last_token, 0)


def _typical_gaps(requests: Requests) -> int:
    """What a lost request weighs."""
    streams = requests.gaps[requests.gaps > 0]
    return int(streams.mean()) if len(streams) else 1


def format_seconds(seconds: float) -> str:
    if math.isinf(seconds):
        return "lost"
    if seconds < 0.9995:
        return f"{seconds * 1000:.3g}ms"
    return f"{seconds:.3g}s" if seconds < 100 else f"{seconds:.0f}s"
