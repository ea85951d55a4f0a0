"""The rate at which requests arrive, as the fewest level or sloping stretches that account for them. Pure.

Shed requests arrived too. A step shows within seconds, and isn't taken for the start of a ramp.
"""

import math
from dataclasses import dataclass
from typing import Self

import numpy as np

from setpoint_tuner.evidence import Floats, Mask

_BINS, _SHORTEST_BIN_SECONDS = 90, 2
# What a new stretch, and a slope, must add to the deviance explained. Chance seldom adds so much.
_STRETCH_COST, _SLOPE_COST = 14, 6
_SHORTEST_LAST = 2  # in bins
_SHORTEST_SLOPE_SECONDS = 200  # a quicker rise is the edge of a step
_LEAST_STEP = 0.2  # of the rate, from one bin to the next
_TREND_REACH = 2  # a trend is expected to go on for at most so many times as long as it has lasted


@dataclass(frozen=True, eq=False)
class Demand:
    rate: float  # requests a second, now
    error: float  # the standard error of that
    slope: float
    lasted: float  # seconds, since the rate began to do what it does now
    edges: Floats
    rates: Floats  # between those

    @classmethod
    def of(cls, arrivals: Floats, now: float) -> Self:
        span = max(now - arrivals.min(initial=now), _SHORTEST_LAST * _SHORTEST_BIN_SECONDS)
        bins = min(_BINS, int(span / _SHORTEST_BIN_SECONDS))
        counts, edges = np.histogram(arrivals, bins, (now - span, now), weights=np.ones(len(arrivals)))
        width, fitted = span / bins, np.zeros(bins)
        noise = _dispersion(counts)
        for first, end, slope in _stretches(counts, noise, max(3, _SHORTEST_SLOPE_SECONDS / width)):
            size = end - first
            fitted[first:end] = counts[first:end].mean() + slope * (np.arange(size) - (size - 1) / 2)
        rate = max(0.0, (fitted[-1] + slope / 2) / width)
        error = math.sqrt(noise * counts[first:].sum()) / (size * width) * (2 if slope else 1)
        return cls(rate, error, slope / width**2, size * width, edges, np.maximum(fitted, 0) / width)

    def expected_in(self, seconds: float) -> float:
        return max(0.0, self.rate + self.slope * min(seconds, _TREND_REACH * self.lasted))

    def evened(self, times: Floats) -> Floats:
        """On a clock that runs with the rate, so that only the short-term rhythm is left: one a second."""
        return np.asarray(np.interp(times, self.edges, [0, *(self.rates * np.diff(self.edges)).cumsum()]))

    def is_beside_a_step(self, times: Floats) -> Mask:
        """A step falls somewhere inside a bin, so there `evened` leaves a clump and a lull."""
        is_step = np.abs(np.diff(self.rates)) > _LEAST_STEP * np.maximum(self.rates[1:], self.rates[:-1])
        is_beside = np.append(is_step, False) | np.append(False, is_step)
        return np.asarray(is_beside[self.edges[1:-1].searchsorted(times)])


def _stretches(counts: Floats, noise: float, shortest_slope: float) -> list[tuple[int, int, float]]:
    """The best partition, by dynamic programming. Each has its first bin, its end and its slope."""
    bins = len(counts)
    places = np.arange(bins + 1)
    sums, moments = (np.concatenate([[0], each.cumsum()]) for each in (counts, counts * places[:-1]))
    # For each first bin, by row, and each end.
    sizes = np.maximum(places - places[:, None], 1)
    totals = np.maximum(sums - sums[:, None], 1e-9)
    squares = np.maximum(sizes * (sizes**2 - 1) / 12, 1)
    slopes = (moments - moments[:, None] - totals * (places + places[:, None] - 1) / 2) / squares
    slope_gains = (sizes >= shortest_slope) * (slopes**2 * squares * sizes / totals / noise - _SLOPE_COST)
    gains = 2 * totals * np.log(totals / sizes) / noise + np.maximum(slope_gains, 0) - _STRETCH_COST
    gains[bins - _SHORTEST_LAST + 1 :, bins] = -np.inf

    best, firsts = np.zeros(bins + 1), [0]
    for end in range(1, bins + 1):
        choices = best[:end] + gains[:end, end]
        firsts.append(int(choices.argmax()))
        best[end] = choices[firsts[end]]
    found, end = [], bins
    while end:
        first = firsts[end]
        found.append((first, end, float(slopes[first, end]) if slope_gains[first, end] > 0 else 0.0))
        end = first
    return found[::-1]


def _dispersion(counts: Floats) -> float:
    """How much neighbouring bins differ, in times what they would at random, but for a few real steps."""
    pairs = counts[1:] + counts[:-1]
    squares = np.sort(np.diff(counts)[pairs > 0] ** 2 / pairs[pairs > 0])
    kept = squares[: len(squares) - len(squares) // 16]
    return max(1.0, 1.35 * float(kept.mean())) if len(kept) else 1.0  # the factor makes up for the trimming
