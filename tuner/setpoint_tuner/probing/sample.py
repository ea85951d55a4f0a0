"""The copy of recent traffic that a probe sends: lengths, rhythm and shared prefixes. Pure."""

from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Self

import numpy as np

from setpoint_tuner.forecast import rounded
from setpoint_tuner.outcomes import Requests
from setpoint_tuner.probing.state import Lengths
from setpoint_tuner.twin.sharing import Spans
from setpoint_tuner.twin.traffic import Traffic
from setpoint_tuner.twin.window import Window, as_traffic
from setpoint_tuner.workload import Arrival, Workload


@dataclass(frozen=True)
class TrafficSample:
    workload: Workload
    for_twin: Traffic
    lengths: Lengths

    @classmethod
    def of(cls, window: Window) -> Self:
        # Each engine's requests stay together, since that is the order in which its cache saw them.
        requests = window.lengths[window.lengths.engine.argsort(kind="stable")]
        pauses = np.resize(window.pauses[window.is_steady], len(requests))
        if window.clients or not pauses.any():  # the server set that rhythm, or there is none to copy
            pauses = np.random.default_rng(0).exponential(size=len(pauses))
        traffic = as_traffic(requests, pauses)
        traffic.rows["engine"] = 0
        times = np.append(0, pauses.cumsum()[:-1]).tolist()
        arrivals = [
            replace(what, arrival=time)
            for what, time, choices in zip(_arrivals(requests), times, requests.choices.tolist(), strict=True)
            for _ in range(choices)
        ]
        return cls(Workload(arrivals), traffic, lengths_of(requests))


def lengths_of(requests: Requests) -> Lengths:
    prompt, cached, output = (
        rounded(float(np.average(each, weights=requests.choices)))
        for each in (requests.prompt, requests.cached, requests.output)
    )
    lengths = {"prompt_tokens": prompt, "cached_tokens": cached, "output_tokens": output}
    return Lengths(requests=len(requests), choices=rounded(float(requests.choices.mean())), **lengths)


def _arrivals(requests: Requests) -> list[Arrival]:
    spans, found = Spans.of(requests), []
    bounds = spans.request.searchsorted(np.arange(len(requests) + 1)).tolist()
    lengths = np.column_stack([requests.prompt, requests.output, requests.cached]).tolist()
    for index, ((first, last), (prompt, output, cached)) in enumerate(
        zip(pairwise(bounds), lengths, strict=True)
    ):
        names, ends = spans.name[first:last].tolist(), spans.end[first:last].tolist()
        if cached > max(ends, default=0):  # a hit that no other request here shares
            names, ends = [*names, -1 - index], [*ends, cached]
        found.append(Arrival(0, prompt, output, tuple(names), cached_tokens=cached, prefix_ends=tuple(ends)))
    return found
