"""What the twin says, as it is stored in status. Field names are a released format."""

import math
from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import Self

from setpoint_engine.core.knobs import Knob
from setpoint_tuner.slo import Target
from setpoint_tuner.stored import Stored, StoredKnobs, Timestamp


class Figures(Stored):
    """Of one replica."""

    tokens_per_second: float
    seconds: dict[Target, float] = {}  # at the SLO's percentile

    @classmethod
    def of(cls, tokens_per_second: float, seconds: Mapping[Target, float | None]) -> Self:
        known = {name: rounded(value) for name, value in seconds.items() if value and math.isfinite(value)}
        return cls(tokens_per_second=rounded(tokens_per_second), seconds=known)


class Prediction(Stored):
    gain: float  # in capacity, over the knobs that it would replace
    capacity: float
    at_this_load: Figures
    leaves_out: list[Target] | None = None  # targets that no setting can meet
    from_none: bool | None = None  # those knobs have no capacity, so `gain` only ranks, and isn't announced

    def __str__(self) -> str:
        if not self.from_none:
            return f"{self.gain:.3g} times the capacity"
        return f"{self.capacity:g} tokens/s within the SLO" if self.capacity else "a smaller miss of the SLO"


class Range(Stored):
    """Over the worlds."""

    mean: float
    low: float
    high: float

    @classmethod
    def of(cls, values: Sequence[float]) -> Self:
        return cls(mean=rounded(fmean(values)), low=rounded(min(values)), high=rounded(max(values)))

    def __str__(self) -> str:
        mean, low, high = (
            f"{each:,.0f}" if each >= 100 else f"{each:.3g}" for each in (self.mean, self.low, self.high)
        )
        return mean if low == high else f"{mean} ({low} to {high})"


class Gain(Stored):
    """What the promoted knobs give over the spec's, by the twin. Only `tokensPerSecond` is always known."""

    time: Timestamp
    tokens_per_second: Range  # on one replica, within the SLO
    capacity: Range | None = None  # in times, unless the spec's knobs have none
    replicas_saved: Range | None = None  # at today's load, in whole replicas
    saved_per_month: Range | None = None

    def __str__(self) -> str:
        if not self.capacity:
            return f"{self.tokens_per_second} tokens/s within the SLO, where the spec's knobs give none"
        parts = [f"{self.capacity} times the capacity of the spec's knobs"]
        parts += [f"{self.replicas_saved} replicas saved at this load"] * bool(self.replicas_saved)
        parts += [f"{self.saved_per_month} a month"] * bool(self.saved_per_month)
        return ", ".join(parts)


class Check(Stored):
    """The twin against a live window that it had not been fitted on."""

    time: Timestamp
    target: Target
    predicted: float
    measured: float


class Explanation(Stored):
    knobs: StoredKnobs
    effects: dict[Knob, float]  # how many times the capacity, against this knob alone at its starting value
    curve: list[Figures]  # as the load rises
    start_curve: list[Figures]


class Forecast(Stored):
    time: Timestamp
    requests: int  # in the window replayed
    burstiness: float | None = None  # how unevenly requests come: 1 at random, and 0 like clockwork
    clients: int | None = None  # for each replica, if the traffic is a closed loop
    trusted: bool
    step_error: float  # the share of the time in recent steps that the cost model got wrong
    latency_error: float | None = None  # the median over `checks`
    offered: float  # output tokens a second for each replica, as is `capacity`
    capacity: float | None = None  # with the SLO met. A closed loop has none, nor any headroom.
    headroom: float | None = None  # 0.4 means that 40% more load fits; below 0, the load is too much
    cost_per_million_tokens: float | None = None  # of output, at today's load
    cost_at_capacity: float | None = None
    checks: list[Check] = []
    explanation: Explanation | None = None

    @property
    def trusted_capacity(self) -> float | None:
        return self.capacity if self.trusted else None


def rounded(value: float) -> float:
    return float(f"{value:.4g}")


def cost_of_a_million(hourly_price: float | None, tokens_per_second: float | None) -> float | None:
    if hourly_price is None or not tokens_per_second:
        return None
    return rounded(hourly_price * 1e6 / (3600 * tokens_per_second))
