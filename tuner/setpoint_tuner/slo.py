"""Judges an SLO as a client would: waiting counts, and so do failures and requests that are overdue."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from enum import StrEnum
from itertools import product

import numpy as np
from numpy.typing import NDArray
from scipy.special import bdtrc

from setpoint_tuner.observation import Outcome

_DOUBT = 0.05
_SURE, _LONG_VIEW = 0.002, 5  # strict, because it is asked again on every pass
# One slow step delays every running request, so gaps come in bunches and each is worth less as evidence.
GAPS_PER_SAMPLE = 5
_FEWEST_REQUESTS_FOR_GAPS = 24
_RECENT_SECONDS, _OLDEST_SECONDS = 60, 900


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
    def requests_needed(self) -> int:
        """So many with no miss show that the percentile holds, at 95% confidence: 59 for p95."""
        return math.ceil(math.log(_DOUBT) / math.log(self.percentile / 100))

    def without(self, targets: Sequence[Target]) -> "Slo":
        return Slo(
            self.percentile, {name: limit for name, limit in self.targets.items() if name not in targets}
        )


@dataclass(frozen=True)
class Reading:
    seconds: float | None  # infinite when the percentile falls on requests that were lost
    verdict: Verdict


@dataclass(frozen=True)
class Judgement:
    readings: Mapping[Target, Reading]

    @property
    def missed(self) -> list[Target]:
        return [target for target, reading in self.readings.items() if reading.verdict is Verdict.MISSED]

    @property
    def verdict(self) -> Verdict:
        if self.missed:
            return Verdict.MISSED
        all_met = all(reading.verdict is Verdict.MET for reading in self.readings.values())
        return Verdict.MET if all_met else Verdict.UNKNOWN


def recent(outcomes: Sequence[Outcome], slo: Slo, now: float) -> list[Outcome]:
    """Those that are open or ended in the last minute, and earlier ones if a verdict needs more."""
    counted = [outcome for outcome in outcomes if outcome.is_judged]
    ends = sorted(outcome.end for outcome in counted if outcome.end and outcome.ending != "abandoned")
    enough_since = ends[-slo.requests_needed] if len(ends) >= slo.requests_needed else -math.inf
    since = max(now - _OLDEST_SECONDS, min(now - _RECENT_SECONDS, enough_since))
    return [outcome for outcome in counted if outcome.end is None or outcome.end >= since]


def judge(outcomes: Sequence[Outcome], slo: Slo, now: float) -> Judgement:
    return Judgement({target: read(outcomes, target, slo, now) for target in slo.targets})


def is_surely_missed(outcomes: Sequence[Outcome], slo: Slo, now: float) -> bool:
    """A percentile of a few dozen requests often strays past a target that holds. This is more than that."""
    latest = recent(outcomes, slo, now)
    if not (missed := judge(latest, slo, now).missed):
        return False
    longer = sorted(outcomes, key=lambda each: each.arrival)[-_LONG_VIEW * slo.requests_needed :]
    for window, target in product((latest, longer), missed):
        count, misses = _tally(samples(window, target, slo.targets[target], now), target, slo.targets[target])
        if misses and bdtrc(misses - 1, count, 1 - slo.percentile / 100) < _SURE:
            return True
    return False


def _tally(values: NDArray[np.float64], target: Target, limit: float) -> tuple[int, int]:
    """Independent samples, and those that missed."""
    weight = GAPS_PER_SAMPLE if target is Target.INTER_TOKEN else 1
    return len(values) // weight, int((values > limit).sum()) // weight


def read(outcomes: Sequence[Outcome], target: Target, slo: Slo, now: float) -> Reading:
    limit = slo.targets.get(target, math.inf)
    values = samples(outcomes, target, limit, now)
    if not len(values):
        return Reading(None, Verdict.UNKNOWN)
    seconds = float(np.percentile(values, slo.percentile, method="inverted_cdf"))
    count, misses = _tally(values, target, limit)
    # Long gaps come with other requests' prompts, so a few long streams may simply not have met one.
    is_varied = target is not Target.INTER_TOKEN or len(outcomes) >= _FEWEST_REQUESTS_FOR_GAPS
    if count >= slo.requests_needed and (is_varied or seconds > limit):
        return Reading(seconds, Verdict.MISSED if seconds > limit else Verdict.MET)
    # Few samples can't show that a target holds, but they can show that it doesn't.
    beyond_chance = misses > 1 and bdtrc(misses - 1, count, 1 - slo.percentile / 100) < _DOUBT
    return Reading(seconds, Verdict.MISSED if beyond_chance else Verdict.UNKNOWN)


def samples(outcomes: Sequence[Outcome], target: Target, limit: float, now: float) -> NDArray[np.float64]:
    counted = [outcome for outcome in outcomes if outcome.is_judged]
    served = [outcome for outcome in counted if not outcome.was_lost]
    lost = len(counted) - len(served)
    if target is not Target.INTER_TOKEN:
        waits = (_wait(outcome, target, limit, now) for outcome in served)
        return np.array([wait for wait in waits if wait is not None] + [math.inf] * lost)

    streams = [outcome.gaps_ms for outcome in served if len(outcome.gaps_ms)]
    gaps = np.concatenate([[], *streams], dtype=np.float64) / 1000
    # A lost request weighs as much as a typical one.
    typical = len(gaps) // max(1, len(streams)) or GAPS_PER_SAMPLE
    silences = (now - outcome.last_token for outcome in served if outcome.last_token and outcome.end is None)
    return np.concatenate(
        [gaps, [each for each in silences if each > limit], np.full(lost * typical, math.inf)]
    )


def _wait(outcome: Outcome, target: Target, limit: float, now: float) -> float | None:
    if target is Target.FIRST_TOKEN:
        if outcome.first_token is not None:
            return outcome.first_token - outcome.arrival
        if outcome.ending == "ok":  # it had one, but its engine's record is lost
            return None
    elapsed = (outcome.end or now) - outcome.arrival
    # An unfinished request says nothing until it is overdue.
    return elapsed if outcome.ending == "ok" or elapsed > limit else None


def format_seconds(seconds: float) -> str:
    if math.isinf(seconds):
        return "lost"
    return (
        f"{seconds * 1000:.3g}ms"
        if seconds < 0.9995
        else f"{seconds:.3g}s"
        if seconds < 100
        else f"{seconds:.0f}s"
    )
