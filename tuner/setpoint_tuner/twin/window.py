"""Turns the gateway's outcomes into one replica's workload. Pure."""

import math
from collections import Counter
from collections.abc import Sequence

import numpy as np

from setpoint_tuner.observation import Outcome
from setpoint_tuner.twin.replay import TURNOVERS
from setpoint_tuner.workload import Arrival, Workload

FEWEST_REQUESTS, WINDOW_REQUESTS = 20, 1200
_LULL = 0.4  # of the busy rate
_SHIFT_RATIO, _GREAT_SHIFT_RATIO, _SHIFT_ERRORS = 1.4, 3, 5
_SHARED_BY = 3  # so many hits of one length are taken for a system prompt


def latest_workload(outcomes: Sequence[Outcome], replicas: int, *, is_urgent: bool) -> Workload | None:
    since = since_last_shift(outcomes, WINDOW_REQUESTS, is_urgent=is_urgent)
    return live_workload(outcomes, replicas, since=since, most=WINDOW_REQUESTS)


def since_last_shift(outcomes: Sequence[Outcome], most: int, *, is_urgent: bool = True) -> float:
    """When the latest kind of traffic began to arrive, if that shows within the last `most` requests.

    Unless it `is_urgent`, a modest shift stays in the window, so that the knobs don't chase a passing mix.
    """
    served = sorted((each for each in outcomes if each.output_tokens), key=lambda each: each.arrival)[-most:]
    if len(served) < 2 * FEWEST_REQUESTS:
        return -math.inf
    logs = np.log([(max(1, each.prompt_tokens), each.output_tokens) for each in served])
    before = np.arange(FEWEST_REQUESTS, len(served) - FEWEST_REQUESTS + 1)[:, None]
    sums, after = logs.cumsum(0)[before[:, 0] - 1], len(served) - before
    shift = np.abs((logs.sum(0) - sums) / after - sums / before)
    errors = shift / (logs.std(0) + 1e-9) / np.sqrt(1 / before + 1 / after)
    # Short answers end first, so the newest requests that have ended always look shorter than they are.
    open_since = min((each.arrival for each in outcomes if each.end is None), default=math.inf)
    settled = sum(each.arrival < open_since for each in served)
    errors[before[:, 0] > settled - FEWEST_REQUESTS, 1] = 0
    ratio = _SHIFT_RATIO if is_urgent else _GREAT_SHIFT_RATIO
    strongest = np.where(shift > math.log(ratio), errors, 0).max(1)
    return served[before[strongest.argmax(), 0]].arrival if strongest.max() > _SHIFT_ERRORS else -math.inf


def live_workload(outcomes: Sequence[Outcome], replicas: int, *, since: float, most: int) -> Workload | None:
    """The latest arrivals, with the lengths of the latest requests to end.

    A request that is open or was shed is load all the same, but its own lengths aren't known.
    """
    outcomes = [
        each for each in outcomes if each.ending != "rejected" and (each.counted or not each.was_lost)
    ]
    recent = sorted((each for each in outcomes if each.arrival >= since), key=lambda each: each.arrival)
    times = np.array([each.arrival for each in recent[::-replicas][:most][::-1]])
    ended = sorted(
        (each for each in recent if each.output_tokens and each.prompt_tokens), key=lambda e: e.end or 0
    )
    served = sorted(ended[-len(times) :], key=lambda each: each.arrival)
    # Short answers end first, so the lengths seen are the traffic's only once the batch has turned over.
    streams = sum(each.end is None and each.first_token is not None for each in recent)
    if min(len(served), len(times)) < FEWEST_REQUESTS or len(ended) < min(TURNOVERS * streams, most / 2):
        return None

    hits = Counter(each.cached_tokens for each in served)
    lengths = (served[index * len(served) // len(times)] for index in range(len(times)))
    requests = [
        _arrival(each, arrival, hits)
        for each, arrival in zip(lengths, (times - times[0]).tolist(), strict=True)
        for _ in range(each.choices)
    ]
    clients = _closed_loop_clients(outcomes, times[len(times) // 2], times[-1])
    choices = len(requests) / len(times)
    workload = Workload(requests[-most:], clients and math.ceil(clients * choices / replicas)).without_lulls()
    latest = Workload(requests[-max(FEWEST_REQUESTS, len(workload.requests) // 8) :])
    rate, latest_rate = (len(each.requests) / each.period for each in (workload, latest))
    return workload.at_rate(latest_rate) if latest_rate < _LULL * rate else workload


def _arrival(lengths: Outcome, arrival: float, hits: Counter[int]) -> Arrival:
    prompt, output, cached = lengths.prompt_tokens, lengths.output_tokens, lengths.cached_tokens
    if cached and hits[cached] >= _SHARED_BY:
        return Arrival(arrival, prompt, output, prefix=(cached,), prefix_span=cached, cached_tokens=cached)
    return Arrival(arrival, prompt, output, cached_tokens=cached)


def _closed_loop_clients(outcomes: Sequence[Outcome], start: float, end: float) -> int | None:
    """In a closed loop, the number of open requests hardly leaves its peak."""
    overlapping = [each for each in outcomes if (each.end or end) >= start and each.arrival <= end]
    if end <= start or any(each.was_lost for each in overlapping):  # shedding caps it too
        return None
    arrivals = np.sort([max(start, each.arrival) for each in overlapping])
    ends = np.sort([min(end, each.end or math.inf) for each in overlapping])
    moments = np.linspace(start, end, 200, endpoint=False)
    counts = np.searchsorted(arrivals, moments, "right") - np.searchsorted(ends, moments, "right")
    peak = int(counts.max())
    return peak if peak and peak - counts.mean() <= max(0.15, 0.05 * peak) else None
