"""Endless traffic like a workload, to be sent a slice at a time. Pure."""

import random
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import chain, count, islice, pairwise
from typing import TypeVar

from setpoint_engine.core.fingerprints import next_mark
from setpoint_tuner.workload import Arrival, Workload

Item = TypeVar("Item")
_SHORTEST_RUN, _LONGEST_RUN, _RUNS = 16, 60, 40  # of pauses that stay together, so that bursts survive


class Script:
    """Two with one seed give the same requests, in the same rhythm."""

    def __init__(self, workload: Workload, seed: int = 0) -> None:
        self._workload, self._rng = workload, random.Random(seed)
        self._upcoming = chain.from_iterable(map(self._lap, count()))

    def take(self, requests: int, rate: float) -> Workload:
        now, taken = 0.0, []
        for what, pause in islice(self._upcoming, requests):
            taken.append(replace(what, arrival=now))
            now += pause / rate
        return Workload(taken)

    def _lap(self, lap: int) -> Iterator[tuple[Arrival, float]]:
        """Each request once, with pauses that average a second."""
        workload, requests = self._workload, self._workload.requests
        pauses = [later.arrival - earlier.arrival for earlier, later in pairwise(requests)]
        if workload.clients or not any(pauses):  # then its rhythm was the server's, or it had none
            pauses = [self._rng.expovariate(1) for _ in requests]
        else:
            scale = len(requests) / workload.period
            run = min(max(_SHORTEST_RUN, len(requests) // _RUNS), _LONGEST_RUN)
            pauses = self._shuffled([*(scale * each for each in pauses), 1.0], run)
        if any(each.prefix for each in requests):  # hits depend on their order, and each lap is new text
            requests = [replace(e, prefix=tuple(hash((lap, name)) for name in e.prefix)) for e in requests]
        else:
            requests = self._shuffled(requests, 1)
        return zip(requests, pauses, strict=True)

    def _shuffled(self, items: Sequence[Item], run: int) -> list[Item]:
        runs = [items[first : first + run] for first in range(0, len(items), run)]
        return list(chain.from_iterable(self._rng.sample(runs, len(runs))))


def primers(traffic: Workload) -> list[Arrival]:
    """Short requests that cache what this traffic had found there, from requests that came before it."""
    sent, found = set[int](), list[Arrival]()
    for each in traffic.requests:
        shared = max((end for name, end in each.spans if name in sent), default=0)
        if each.prefix and each.cached_tokens >= next_mark(shared):
            found.append(replace(each, prompt_tokens=each.cached_tokens, output_tokens=1))
        sent.update(each.prefix)
    return found
