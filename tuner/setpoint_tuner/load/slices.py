"""One stretch of a load test at a steady rate, and what it shows. Pure."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import NamedTuple, Self

import numpy as np

from setpoint_tuner.load.client import Sample
from setpoint_tuner.load.waits import percentile, waits
from setpoint_tuner.slo import Slo, Target

# A slice starts on an empty server, which flatters it until the batch and the queue have built up.
_WARM_UP_LATENCIES, _LEAST_WARM_UP, _MOST_WARM_UP = 2.5, 0.15, 0.4  # the last two are shares of the slice
_BRIEF_LATENCIES = 4
_MOMENTS = 64


class Backlog(NamedTuple):
    """A queue that keeps growing would break any target in the end, though a slice may not show it."""

    share: float  # of the requests that came, those that only added to the number open
    error: float

    @classmethod
    def of(cls, served: Sequence[Sample], start: float, end: float, latency: float) -> Self:
        moments = np.linspace(start, end, _MOMENTS)
        sent, ended = (
            np.sort(times).searchsorted(moments, "right")
            for times in ([each.sent for each in served], [each.ended or 0 for each in served])
        )
        if (count := int(sent[-1] - sent[0])) < 2:
            return cls(0, 1)
        # A burst raises the number open for a while, but only an overload raises its lows.
        quarters = (sent - ended).reshape(4, -1)
        growth = (quarters[-1].min() - quarters[0].min()) * 4 / 3
        swings = np.diff(quarters.mean(axis=1)).var() + quarters.min(axis=1).mean() ** 0.5
        still_filling = math.exp(-(start - served[0].sent) / latency) * (sent - ended).mean()
        error = math.sqrt((2 * swings + 4 * still_filling**2) / count**2 + 0.1 / count + 0.01**2)
        return cls(float(growth) / count, error)

    @property
    def is_growing(self) -> bool:
        return self.share > 2.5 * self.error


@dataclass(frozen=True)
class Slice:
    """Its figures are of the time from the end of its warm-up to its last arrival."""

    rate: float  # requests a second
    arrival_rate: float  # as it happened to be
    requests: int
    missed: Mapping[Target, float]  # the share of requests, or of gaps
    seconds: Mapping[Target, float]  # at the SLO's percentile
    backlog: Backlog
    latency: float  # on average, but for time in a queue
    duration: float  # with its warm-up

    @classmethod
    def of(cls, samples: Sequence[Sample], rate: float, slo: Slo) -> Self:
        first, last = samples[0].sent, samples[-1].sent
        served, duration = [each for each in samples if not each.error], last - first
        latency = _unqueued_latency(served)
        start = first + min(
            max(_WARM_UP_LATENCIES * latency, _LEAST_WARM_UP * duration), _MOST_WARM_UP * duration
        )
        sent = [each for each in samples if each.sent >= start]
        ended = [each for each in samples if start <= (each.ended or math.inf) <= last]
        # What comes after the last arrival is of an emptying server, unless it had to wait that long.
        values = waits(sent, until=last)
        if len(ended) > len(sent) / 2:
            values[Target.LATENCY] = waits(ended)[Target.LATENCY]
        return cls(
            rate=rate,
            arrival_rate=len(sent) / (last - start + 1 / rate),
            requests=len(sent),
            missed={
                target: fmean([each > limit for each in values[target]] or [0])
                for target, limit in slo.targets.items()
            },
            seconds={name: percentile(each, slo.percentile) for name, each in values.items() if each},
            backlog=Backlog.of(served, start, last, latency),
            latency=latency,
            duration=duration,
        )

    @property
    def is_brief(self) -> bool:
        """Too short for its load to build up."""
        return self.duration < _BRIEF_LATENCIES * self.latency

    def holds(self, slo: Slo) -> bool:
        return not self.backlog.is_growing and all(share <= slo.allowance for share in self.missed.values())


def _unqueued_latency(served: Sequence[Sample]) -> float:
    if not served:
        return 0
    first_tokens = [each.stamps[0] - each.sent for each in served]
    # In an overload nearly all of them queue, but not the first few.
    unqueued = min(percentile(first_tokens, 25), fmean(first_tokens[:4]))
    return fmean(each.latency for each in served) - fmean(first_tokens) + unqueued + 1e-9
