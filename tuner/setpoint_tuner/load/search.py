"""Which slice to send next, until the capacity is known well enough or the time is up. Pure."""

import math
from dataclasses import dataclass, field
from typing import NamedTuple

from setpoint_tuner.load.bracket import Bracket, bracket
from setpoint_tuner.load.slices import Slice
from setpoint_tuner.slo import Slo

WIDEST = 0.15  # of a bracket that needs no more slices
_FEWEST_SLICES, _MOST_REQUESTS = 8, 20_000
_STRIDES = (1.15, 1.4, 2)
_FURTHEST_DOWN, _FURTHEST_UP = 32, 4096  # in times the start. A slow slice is a long one.
_SLICE_LATENCIES, _GROWTH, _MOST_GROWTHS = 10, 1.25, 30
_SLICES_IN_THE_TIME = 10
_NEAREST, _FURTHEST = 1.04, 1.15  # from the likeliest capacity, on each side in turn
_OVERTIME = 2  # to find any bracket at all


class Order(NamedTuple):
    rate: float
    requests: int


@dataclass
class Search:
    slo: Slo
    start: float  # requests a second
    seconds: float  # that it may take
    requests: int | None = None  # in every slice, in place of as many as it needs
    slices: list[Slice] = field(default_factory=list)
    spent: float = 0
    longest_slice: float = math.inf  # in seconds, where long ones would be interrupted
    found: Bracket = field(default_factory=lambda: Bracket(0, 0, math.inf))

    def add(self, latest: Slice, seconds: float) -> None:
        self.slices.append(latest)
        self.spent += seconds
        self.found = bracket(self.slices, self.slo)

    def next_order(self) -> Order | None:
        if math.isinf(self.found.width):
            rate = self._further_out() if self.spent < _OVERTIME * self.seconds else None
        elif self.spent >= self.seconds or (
            self.found.width <= WIDEST and len(self.slices) >= _FEWEST_SLICES
        ):
            rate = None
        else:
            rate = self._closer_in()
        return Order(rate, self.requests or self._requests_at(rate)) if rate else None

    def _closer_in(self) -> float:
        """Each side in turn, but more often one that is far more in doubt."""
        found, count = self.found, len(self.slices)
        down, up = found.likeliest / found.held_at, found.missed_at / found.likeliest
        is_lopsided = max(down, up) > min(down, up) ** 2
        is_above = up > down if is_lopsided and count % 3 else count % 2
        stride = min(max(_NEAREST, math.pow(up if is_above else down, 0.7)), _FURTHEST)
        return found.likeliest * stride if is_above else found.likeliest / stride

    def _further_out(self) -> float | None:
        if not self.slices:
            return self.start
        last, stride = self.slices[-1], _STRIDES[min(len(self.slices), len(_STRIDES)) - 1]
        if self.found.held_at:
            rate = min(last.rate * stride, self.start * _FURTHEST_UP)
        else:
            served = last.rate * min(1, max(0.25, 1 - last.backlog.share))
            rate = max(served / stride, self.start / _FURTHEST_DOWN)
        return None if rate == last.rate else rate

    def _requests_at(self, rate: float) -> int:
        """Slices grow as the bracket narrows, since longer ones let more of a queue build up."""
        nearest = min(self.slices, key=lambda each: abs(math.log(each.rate / rate)), default=None)
        latency = nearest.latency if nearest else 0
        fewest = self.slo.requests_needed
        longest = min(self.longest_slice, self.seconds / _SLICES_IN_THE_TIME)
        grown = min(fewest * _GROWTH ** min(len(self.slices), _MOST_GROWTHS), rate * longest)
        lasting = rate * min(_SLICE_LATENCIES * latency, self.seconds / 3)
        return math.ceil(min(max(fewest, grown, lasting), _MOST_REQUESTS))
