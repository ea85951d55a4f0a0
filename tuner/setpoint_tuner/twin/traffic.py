"""A workload as the compiled twin reads it, and other traffic that could as well have come."""

import math
from collections import Counter
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Self

import numpy as np
from numpy.typing import NDArray

from setpoint_tuner.workload import Workload

_COUNTS = "prompt output cached first_name name_count span copy is_scored most_open"  # native/interface.hpp
ROW = np.dtype([("pause", np.float64), *((name, np.int64) for name in _COUNTS.split())])
_SHORTEST_RUN, _RUNS = 16, 40  # in a resample
_RHYTHM = 10  # requests, over which bursts that come like clockwork count as steady


@dataclass(frozen=True, eq=False)
class Traffic:
    rows: NDArray[np.void]
    names: NDArray[np.int64] = field(default_factory=lambda: np.zeros(0, np.int64))
    clients: int | None = None  # of one replica, in a closed loop

    @classmethod
    def of(cls, workload: Workload) -> Self:
        requests = workload.requests
        uses = Counter(name for each in requests for name in each.prefix)
        # Each lap is new text, or all of it would be cached. Only system prompts stay the same.
        common = 3 + len(requests) // 50
        numbers = {name: -n if count >= common else n for n, (name, count) in enumerate(uses.items(), 1)}
        rows = np.zeros(len(requests), ROW)
        times = [each.arrival for each in requests]
        rows["pause"] = np.diff([*times, times[0] + workload.period])
        rows["prompt"], rows["output"], rows["cached"], rows["name_count"], rows["span"] = np.transpose(
            [
                (e.prompt_tokens, e.output_tokens, e.cached_tokens, len(e.prefix), e.prefix_span)
                for e in requests
            ]
        )
        rows["first_name"], rows["is_scored"] = rows["name_count"].cumsum() - rows["name_count"], 1
        names = np.array([numbers[name] for each in requests for name in each.prefix], np.int64)
        return cls(rows, names, workload.clients)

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

    def resampled(self, rng: np.random.Generator, size: int, share: float = 1) -> Self:
        """A block bootstrap: unbroken runs of it, so that bursts and prefixes survive.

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
        rows = self.rows[chosen]
        times = np.concatenate([[0], self.rows["pause"][drawn].cumsum()])
        rows["pause"] = np.diff(times[(np.arange(size + 1) / share).astype(int)])
        order = chosen.argsort(kind="stable")
        rows["copy"][order] = np.arange(size) - chosen[order].searchsorted(chosen[order])
        return replace(self, rows=rows)
