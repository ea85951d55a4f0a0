"""Traffic as times and lengths, whether it comes from a trace, a live window or a synthetic mix."""

import math
import random
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate, chain, cycle, islice, pairwise
from statistics import fmean

_RUN, _STRETCH = 10, 100  # in requests


@dataclass(frozen=True, slots=True)
class Arrival:
    arrival: float  # in seconds
    prompt_tokens: int
    output_tokens: int
    # Names for the prompt's first spans of `prefix_span` tokens. Equal names can share KV blocks.
    prefix: tuple[int, ...] = ()
    prefix_span: int = 512
    cached_tokens: int = 0  # known to have been in the cache, from a request that isn't at hand
    prefix_ends: tuple[int, ...] = ()  # in tokens, where spans differ in size. They may run into the answer.

    @property
    def spans(self) -> list[tuple[int, int]]:
        """Each name, with the token at which its span ends."""
        ends = (min(self.prompt_tokens, self.prefix_span * count) for count in range(1, len(self.prefix) + 1))
        return list(zip(self.prefix, self.prefix_ends or ends, strict=True))


@dataclass(frozen=True)
class Workload:
    requests: Sequence[Arrival]  # in order of arrival
    clients: int | None = None  # in a closed loop, so many each send again once they have their answer

    @cached_property
    def period(self) -> float:
        """From the first arrival to where the one after the last would be."""
        count, span = len(self.requests), self.requests[-1].arrival - self.requests[0].arrival
        return span * count / (count - 1) if span > 0 else 1.0

    @cached_property
    def prompt_tokens(self) -> int:
        return sum(request.prompt_tokens for request in self.requests)

    @cached_property
    def output_tokens(self) -> int:
        return sum(request.output_tokens for request in self.requests)

    @property
    def tokens_per_second(self) -> float:
        """The output that it asks for."""
        return self.output_tokens / self.period

    def at_rate(self, requests_per_second: float) -> "Workload":
        stretch = len(self.requests) / self.period / requests_per_second
        return Workload(
            [replace(each, arrival=each.arrival * stretch) for each in self.requests], self.clients
        )

    def reshuffled(self, seed: int, *, at_least: int = 0) -> "Workload":
        """Traffic that could as well have come: the same requests, and short runs of the same pauses,
        in a new order. It is repeated until there are enough."""
        rng, count = random.Random(seed), len(self.requests)
        pauses = [later.arrival - earlier.arrival for earlier, later in pairwise(self.requests)]
        pauses.append(self.period / count)
        runs = [pauses[first : first + _RUN] for first in range(0, count, _RUN)]
        now, requests = 0.0, list[Arrival]()
        for _ in range(max(1, -(-at_least // count))):
            rhythm = chain.from_iterable(rng.sample(runs, len(runs)))
            for what, pause in zip(rng.sample(self.requests, count), rhythm, strict=True):
                requests.append(replace(what, arrival=now))
                now += pause
        return Workload(requests, self.clients)

    def without_lulls(self) -> "Workload":
        """Stretches far quieter than the busy ones take a busy one's rhythm.

        Capacity is a mean rate, so a night or a stray timestamp would otherwise count against it.
        """
        size = min(_STRETCH, (len(self.requests) - 1) // 4)
        if size < 2:
            return self
        pauses = [later.arrival - earlier.arrival for earlier, later in pairwise(self.requests)]
        count = len(pauses) // size
        stretches = [
            pauses[len(pauses) * index // count : len(pauses) * (index + 1) // count]
            for index in range(count)
        ]
        busy = sorted(map(fmean, stretches))[count // 4]
        slowest = busy * (1 + 10 / math.sqrt(size))  # beyond chance, even for bursty traffic
        if not busy or all(fmean(each) <= slowest for each in stretches):
            return self
        spare = cycle(chain.from_iterable(each for each in stretches if fmean(each) <= slowest))
        kept = (each if fmean(each) <= slowest else list(islice(spare, len(each))) for each in stretches)
        times = accumulate(chain.from_iterable(kept), initial=0.0)
        return Workload(
            [replace(each, arrival=time) for each, time in zip(self.requests, times, strict=True)],
            self.clients,
        )

    def excerpt(self, size: int, pieces: int = 4) -> "Workload":
        """A few unbroken runs from across the whole, end to end, so that bursts and prefixes survive."""
        if len(self.requests) <= size:
            return self
        length, now, requests = size // pieces, 0.0, list[Arrival]()
        for piece in range(pieces):
            first = (len(self.requests) - length) * (2 * piece + 1) // (2 * pieces)
            run = Workload(self.requests[first : first + length])
            start = run.requests[0].arrival
            requests += [replace(each, arrival=each.arrival - start + now) for each in run.requests]
            now += run.period
        return Workload(requests, self.clients)
