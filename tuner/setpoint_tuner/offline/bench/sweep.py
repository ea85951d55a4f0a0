"""Finds a server's capacity at an SLO: the highest open-loop rate at which the targets hold."""

import math
import random
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from statistics import median

from setpoint_tuner.forecast import rounded
from setpoint_tuner.offline.bench.client import Client, Sample
from setpoint_tuner.offline.bench.run import Summary, send_all, summarise
from setpoint_tuner.offline.bench.waits import is_lost_cause
from setpoint_tuner.slo import Slo
from setpoint_tuner.stored import Stored
from setpoint_tuner.workload import Workload

PRECISION = 1.05  # two runs at one rate differ by as much
_MOST_HALVINGS, _MOST_DOUBLINGS = 5, 12  # fewer down, since each such run takes twice as long
_FEWEST_REQUESTS, _MOST_REQUESTS = 64, 20_000
# A run starts on an empty server, so it must outlast many requests for the load to build up.
_RUN_SECONDS, _RUN_LATENCIES = 20, 5
_MOST_BACKLOG_GROWTH = 0.1  # in seconds of waiting, each second; less can be chance


class Run(Stored):
    requests_per_second: float
    holds: bool
    keeps_up: bool
    summary: Summary


class Sweep(Stored):
    requests_per_second: float  # 0 if the targets held at no rate
    tokens_per_second: float  # output tokens, at that rate
    missed_at: float | None  # the lowest rate that didn't hold
    warnings: list[str]
    runs: list[Run]  # in the order that they ran


def next_rate(held: Mapping[float, bool], start: float) -> float | None:
    """Doubles or halves until one rate holds and another doesn't, then bisects. None ends the search."""
    if not held:
        return start
    low = max((rate for rate in held if held[rate]), default=None)
    high = min((rate for rate in held if not held[rate]), default=None)
    if low and high:
        return math.sqrt(low * high) if high / low > PRECISION else None
    if low:
        return 2 * low if len(held) <= _MOST_DOUBLINGS else None
    return min(held) / 2 if len(held) <= _MOST_HALVINGS else None


def keeps_up(samples: Sequence[Sample]) -> bool:
    """A growing queue would break any target in the end, though a short run or a gap may not show it."""
    good = sorted((each for each in samples if not each.error), key=lambda each: each.sent)
    if not (quarter := len(good) // 4):
        return True
    ends = good[:quarter], good[-quarter:]
    early, late = (median(each.sent for each in end) for end in ends)
    early_wait, late_wait = (median(each.stamps[0] - each.sent for each in end) for end in ends)
    return late_wait - early_wait <= _MOST_BACKLOG_GROWTH * (late - early)


async def sweep(
    client: Client,
    first: Callable[[int], Workload],
    slo: Slo,
    *,
    start: float | None = None,
    requests: int | None = None,
    on_run: Callable[[Run], None] = lambda _: None,
) -> Sweep:
    """`first` gives the traffic's first so many requests, and `requests` fixes how many a run sends."""
    fewest, runs, latency = max(_FEWEST_REQUESTS, slo.requests_needed), dict[float, Run](), 0.0
    if not start:  # how fast a burst is cleared is seldom far from the answer
        burst = first(requests or fewest)
        cleared = summarise(await send_all(client, replace(burst, clients=len(burst.requests))))
        start = max(1, cleared.requests - cleared.failed) / cleared.seconds
    while rate := next_rate({rate: run.holds for rate, run in runs.items()}, start):
        lasting = math.ceil(rate * max(_RUN_SECONDS, _RUN_LATENCIES * latency))
        traffic = first(requests or max(fewest, min(lasting, _MOST_REQUESTS))).at_rate(rate)
        fresh = replace(client, salt=random.random())  # or it would find the last run's prefixes cached
        samples = await send_all(fresh, traffic, give_up=is_lost_cause(traffic, slo))
        summary, is_steady = summarise(samples, slo), keeps_up(samples)
        holds = is_steady and bool(summary.slo and summary.slo.met)
        runs[rate] = Run(requests_per_second=rounded(rate), holds=holds, keeps_up=is_steady, summary=summary)
        on_run(runs[rate])
        if holds:
            latency = median(each.latency for each in samples if not each.error)
    return _concluded(list(runs.values()), latency)


def _concluded(runs: list[Run], latency: float) -> Sweep:
    missed_at = min((run.requests_per_second for run in runs if not run.holds), default=None)
    if not (best := best_of(runs)):
        return Sweep(requests_per_second=0, tokens_per_second=0, missed_at=missed_at, warnings=[], runs=runs)
    rate, summary = best.requests_per_second, best.summary
    return Sweep(
        requests_per_second=rate,
        # Not the run's own figure, which counts the time that the last answers take to drain.
        tokens_per_second=rounded(rate * summary.output_tokens / summary.requests),
        missed_at=missed_at,
        warnings=list(_doubts(best, missed_at, latency)),
        runs=runs,
    )


def best_of(runs: Sequence[Run]) -> Run | None:
    return max((run for run in runs if run.holds), key=lambda run: run.requests_per_second, default=None)


def _doubts(best: Run, missed_at: float | None, latency: float) -> Iterator[str]:
    if missed_at is None:
        yield "No rate missed the targets, so the capacity may be higher."
    # Half, since a run's length was chosen by the latency of a lighter one.
    if best.summary.requests / best.requests_per_second < _RUN_LATENCIES / 2 * latency:
        yield "That run had too few requests for load to build up, so the capacity may be lower."
