"""A workload as the compiled twin reads it, and other traffic that could as well have come."""

import math
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Self

import numpy as np
from numpy.typing import NDArray

from setpoint_tuner.twin.sharing import Counts, Spans
from setpoint_tuner.workload import Workload

_COUNTS = "prompt output cached first_span span_count copy is_scored most_open engine"  # native/interface.hpp
ROW = np.dtype([("pause", np.float64), *((name, np.int64) for name in _COUNTS.split())])
_SHORTEST_RUN, _RUNS = 16, 40  # in a resample
_RHYTHM = 10  # requests, over which bursts that come like clockwork count as steady
_LEAST_REUSE = 0.03  # of the prompts' tokens, for which their order is worth more than a bootstrap


@dataclass(frozen=True, eq=False)
class Traffic:
    rows: NDArray[np.void]
    spans: Counts = field(default_factory=lambda: np.zeros((0, 2), np.int64))  # each a name and an end
    clients: int | None = None  # of one replica, in a closed loop

    @classmethod
    def of(cls, workload: Workload) -> Self:
        requests, numbers = workload.requests, dict[int, int]()
        rows = np.zeros(len(requests), ROW)
        times = [each.arrival for each in requests]
        rows["pause"], rows["is_scored"] = np.diff([*times, times[0] + workload.period]), 1
        rows["prompt"], rows["output"], rows["cached"] = np.transpose(
            [(each.prompt_tokens, each.output_tokens, each.cached_tokens) for each in requests]
        )
        spans = [
            (index, numbers.setdefault(name, len(numbers)), end)
            for index, each in enumerate(requests)
            for name, end in each.spans
        ]
        return cls.sharing(rows, Spans(*np.array(spans, np.int64).reshape(-1, 3).T), workload.clients)

    @classmethod
    def sharing(cls, rows: NDArray[np.void], spans: Spans, clients: int | None = None) -> Self:
        """Each lap is new text, or all of it would be cached. Only system prompts stay the same."""
        rows["span_count"] = np.bincount(spans.request, minlength=len(rows))
        rows["first_span"] = rows["span_count"].cumsum() - rows["span_count"]
        is_common = np.bincount(spans.name)[spans.name] >= 3 + len(rows) // 50
        return cls(rows, np.column_stack([np.where(is_common, -1, 1) * (spans.name + 1), spans.end]), clients)

    def __len__(self) -> int:
        return len(self.rows)

    @cached_property
    def output_tokens(self) -> int:
        return int(self.rows["output"].sum())

    @cached_property
    def tokens_per_second(self) -> float:
        return self.output_tokens / (float(self.rows["pause"].sum()) or 1)

    @property
    def burstiness(self) -> float:
        """1 at random, and 0 like clockwork."""
        times = self.rows["pause"].cumsum()
        spans = times[_RHYTHM:] - times[:-_RHYTHM]
        return math.sqrt(_RHYTHM) * float(spans.std() / spans.mean()) if spans.any() else 0.0

    @cached_property
    def has_reuse(self) -> bool:
        """Of prefixes other than system prompts, whose hits depend on how soon they come again."""
        names, ends = self.spans.T
        sizes = np.diff(ends, prepend=0)
        firsts = self.rows["first_span"][self.rows["span_count"] > 0]
        sizes[firsts] = ends[firsts]
        sizes[np.unique(names, return_index=True)[1]] = 0
        return bool(sizes[names > 0].sum() > _LEAST_REUSE * self.rows["prompt"].sum())

    def resampled(self, rng: np.random.Generator, size: int, share: float = 1) -> Self:
        """A block bootstrap: unbroken runs of it, so that bursts survive.

        It is for engines that get this `share` of the arrivals, which a router deals out evenly.
        """
        count, arrivals = len(self), math.ceil(size / share)
        length = min(count, max(_SHORTEST_RUN, min(count, size) // _RUNS))
        starts = rng.integers(count, size=math.ceil(min(count, arrivals) / length))
        runs = (starts[:, None] + np.arange(length)) % count
        laps = [rng.permutation(runs) for _ in range(math.ceil(arrivals / runs.size))]
        drawn = np.concatenate(laps, axis=None)
        # Where it must repeat itself, the same requests meet in new ways.
        chosen = np.concatenate([drawn[: runs.size], rng.permutation(drawn[runs.size :])])[:size]
        if self.has_reuse:  # then only the pauses are drawn
            engines = rng.permutation(np.unique(self.rows["engine"]))
            theirs = np.isin(self.rows["engine"], engines[: max(1, round(share * len(engines)))])
            chosen = np.resize(np.flatnonzero(theirs), size)
        rows = self.rows[chosen]
        times = np.concatenate([[0], self.rows["pause"][drawn].cumsum()])
        rows["pause"] = np.diff(times[(np.arange(size + 1) / share).astype(int)])
        order = chosen.argsort(kind="stable")
        rows["copy"][order] = np.arange(size) - chosen[order].searchsorted(chosen[order])
        return replace(self, rows=rows)
