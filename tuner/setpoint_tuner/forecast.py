"""What was observed and what the twin predicts, as stored in status. Field names are a released format."""

import math
from collections.abc import Mapping, Sequence
from enum import StrEnum
from statistics import fmean, median, stdev
from typing import Self

from pydantic import Field

from setpoint_engine.core.knobs import Knob
from setpoint_tuner.slo import Target, format_seconds
from setpoint_tuner.stored import Stored, StoredKnobs, Timestamp

TRUSTED_ERROR = 0.3
CHECKS_TRUSTED = 3  # the latest so many decide, so that a slow spell is soon forgotten
_DEVIATIONS = 2.3  # that hold one more world 95 times in 100, as a dozen of them show it
_LEAST_DEVIATION = 0.03  # of the mean, for what all the worlds get wrong together


class Kind(StrEnum):
    OBSERVED = "Observed"  # what clients got, at the load that came
    PREDICTED = "Predicted"  # by the twin
    MEASURED = "Measured"  # by a probe


class Figures(Stored):
    """Of one replica."""

    kind: Kind | None = None
    tokens_per_second: float
    seconds: dict[Target, float] = {}  # at the SLO's percentile

    @classmethod
    def of(
        cls, tokens_per_second: float, seconds: Mapping[Target, float | None], kind: Kind | None = None
    ) -> Self:
        known = {name: rounded(value) for name, value in seconds.items() if value and math.isfinite(value)}
        return cls(kind=kind, tokens_per_second=rounded(tokens_per_second), seconds=known)

    def slower_than(self, other: "Figures") -> list["Cost"]:
        pairs = ((name, before, self.seconds.get(name, 0)) for name, before in other.seconds.items())
        return [
            Cost(target=name, before=before, after=after)
            for name, before, after in pairs
            if after > 1.1 * before
        ]


class Cost(Stored):
    """A percentile that other knobs make longer, at today's load."""

    target: Target
    before: float
    after: float

    def __str__(self) -> str:
        return f"{self.target} from {format_seconds(self.before)} to {format_seconds(self.after)}"


class Range(Stored):
    """It holds the true value 95 times in 100."""

    mean: float
    low: float
    high: float

    @classmethod
    def of(cls, values: Sequence[float], least: float = 0) -> Self:
        mean = fmean(values)
        reach = _DEVIATIONS * math.hypot(_deviation(values), _LEAST_DEVIATION * mean)
        return cls(mean=rounded(mean), low=rounded(max(least, mean - reach)), high=rounded(mean + reach))

    @classmethod
    def of_ratios(cls, after: Sequence[float], before: Sequence[float]) -> Self:
        """By their logarithms, so that the means of successive gains multiply to that of the whole."""
        logs = [math.log(new / old) for new, old in zip(after, before, strict=True)]
        mean, reach = fmean(logs), _DEVIATIONS * math.hypot(_deviation(logs), _LEAST_DEVIATION)
        middle, low, high = (rounded(math.exp(each)) for each in (mean, mean - reach, mean + reach))
        return cls(mean=middle, low=low, high=high)

    def times(self, factor: float) -> "Range":
        return Range(**{end: rounded(value * factor) for end, value in self})

    def __str__(self) -> str:
        mean, low, high = (
            f"{each:,.0f}" if each >= 100 else f"{each:.3g}" for each in (self.mean, self.low, self.high)
        )
        return mean if low == high else f"{mean} ({low} to {high})"


class Prediction(Stored):
    """Of a candidate, before it is tried."""

    gain: float  # in capacity, over the knobs that it would replace
    gain_range: Range | None = None
    capacity: float
    capacity_range: Range | None = None
    at_this_load: Figures
    costs: list[Cost] | None = None
    leaves_out: list[Target] | None = None  # targets that no setting can meet while it keeps up
    from_none: bool | None = None  # those knobs have no capacity, so `gain` only ranks, and isn't announced

    def __str__(self) -> str:
        if not self.from_none:
            gain = f"{self.gain_range or f'{self.gain:.3g}'} times the capacity"
        elif self.capacity:
            gain = f"{self.capacity_range or f'{self.capacity:g}'} tokens/s within the SLO"
        else:
            gain = "a smaller miss of the SLO"
        return gain + _at_a_cost(self.costs)


class Gain(Stored):
    """What the promoted knobs give over the spec's. Only `tokensPerSecond` is always known."""

    kind: Kind | None = None
    time: Timestamp
    tokens_per_second: Range = Field(description="On one replica, within the SLO.")
    capacity: Range | None = Field(None, description="In times, unless the spec's knobs have none.")
    replicas_saved: Range | None = Field(None, description="At today's load, in whole replicas.")
    saved_per_month: Range | None = Field(None, description="With pricePerHour.")
    costs: list[Cost] | None = Field(None, description="Percentiles that those knobs make longer.")

    def __str__(self) -> str:
        if not self.capacity:
            parts = [f"{self.tokens_per_second} tokens/s within the SLO, where the spec's knobs give none"]
        else:
            parts = [f"{self.capacity} times the capacity of the spec's knobs"]
        if self.replicas_saved and self.replicas_saved.high:
            replicas = "1 replica" if str(self.replicas_saved) == "1" else f"{self.replicas_saved} replicas"
            parts.append(f"which saves {replicas} at this load")
        if self.saved_per_month:
            parts.append(f"worth {self.saved_per_month} a month")
        return ", ".join(parts) + _at_a_cost(self.costs)


class Check(Stored):
    """The twin against requests that came after its fit, at the target that it got most wrong."""

    time: Timestamp
    target: Target
    percentile: float | None = None  # the SLO's, or one beside it
    predicted: float
    measured: float  # observed
    slowness: float | None = None  # its steps would have had to take so many times as long to be right
    floor: float | None = None  # where less than this was observed, the error is a share of this
    during_miss: bool | None = None  # the SLO was missed at the time

    @property
    def error(self) -> float:
        return abs(self.predicted - self.measured) / max(self.measured, self.floor or 0)

    def __str__(self) -> str:
        predicted, observed = format_seconds(self.predicted), format_seconds(self.measured)
        return f"{self.target} was {observed}, against a predicted {predicted}"


class Explanation(Stored):
    knobs: StoredKnobs
    effects: dict[Knob, float]  # how many times the capacity, against this knob alone at its starting value
    curve: list[Figures]  # as the load rises
    start_curve: list[Figures]


class Forecast(Stored):
    """Capacities are predicted, in output tokens a second for each replica, and only while it is trusted."""

    time: Timestamp
    requests: int  # in the window replayed
    burstiness: float | None = Field(
        None, description="How unevenly requests come: 1 at random, 0 like clockwork."
    )
    clients: int | None = None  # for each replica, if the traffic is a closed loop
    replicas: int | None = None
    tokens_per_request: float | None = None
    trusted: bool = Field(description="Capacity and headroom are absent while this is false.")
    step_error: float = Field(description="The share of recent steps' time that it got wrong.")
    latency_error: float | None = Field(None, description="Its error on requests that came after its fit.")
    offered: float = Field(
        description="Observed: output tokens a second asked of a replica, with those shed."
    )
    capacity: float | None = Field(
        None, description="A replica's tokens a second within the SLO. None in a closed loop."
    )
    capacity_range: Range | None = Field(None, description="Its range, at the targets that are in reach.")
    correction: float | None = Field(None, description="It was multiplied by this, to agree with a probe.")
    by_replicas: dict[int, float] | None = None  # the same in fleets of other sizes, which share their bursts
    missed_more_without_one: float | None = None  # the share that one replica fewer would add to the misses
    concurrency: int | None = None  # the most requests that a replica can keep open within the SLO
    out_of_reach: list[Target] | None = Field(None, description="Targets that even a lone request misses.")
    fall_back_at: float | None = None  # a load that these knobs can't keep up with, and the spec's do better
    is_beyond_knobs: bool | None = None  # before the tuner has settled: no knobs would keep up with the load
    headroom: float | None = Field(None, description="0.4 is 40% more load. Below 0, the load is too much.")
    cost_per_million_tokens: float | None = None  # of output, at today's load
    cost_at_capacity: float | None = None
    checks: list[Check] = []
    explanation: Explanation | None = None

    @property
    def is_scored_well(self) -> bool:
        return self.latency_error is not None and self.latency_error <= TRUSTED_ERROR

    @property
    def stays_wrong(self) -> bool:
        return sum(each.error > TRUSTED_ERROR for each in self.checks[-CHECKS_TRUSTED:]) == CHECKS_TRUSTED

    def distrusted(self) -> "Forecast":
        figures = ("capacity", "capacity_range", "correction", "by_replicas", "headroom", "cost_at_capacity")
        return self.model_copy(
            update=dict.fromkeys([*figures, "concurrency", "missed_more_without_one"]) | {"trusted": False}
        )


def latency_error(checks: Sequence[Check]) -> float | None:
    """The last check's or, if that was luckier than those before, their median."""
    errors = [each.error for each in checks[-CHECKS_TRUSTED:]]
    return round(max(errors[-1], median(errors)), 3) if errors else None


def rounded(value: float) -> float:
    return float(f"{value:.4g}")


def cost_of_a_million(hourly_price: float | None, tokens_per_second: float | None) -> float | None:
    if hourly_price is None or not tokens_per_second:
        return None
    return rounded(hourly_price * 1e6 / (3600 * tokens_per_second))


def _deviation(values: Sequence[float]) -> float:
    return stdev(values) if len(values) > 1 else 0


def _at_a_cost(costs: Sequence[Cost] | None) -> str:
    return f", at the cost of {' and '.join(map(str, costs))}" if costs else ""
