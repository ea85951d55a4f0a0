"""Turns the metrics of llm-d's endpoint picker into time in its queue, and requests that it shed."""

import math
from bisect import bisect_left
from collections import Counter, defaultdict, deque
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
from prometheus_client.parser import text_string_to_metric_families

from setpoint_tuner.evidence import Floats
from setpoint_tuner.outcomes import Outcome

# Each has had several prefixes, and one picker may export it under two.
_QUEUE, _ERRORS = "_flow_control_request_queue_duration_seconds", "_request_error_total"
_NOT_SHEDDING = ("BadRequest", "Unauthorized", "Forbidden", "NotFound", "ModelServer")  # how codes start
_READINGS_KEPT, _MOST_SHED, _QUANTILES = 1024, 4096, 256
_GOLDEN = (math.sqrt(5) - 1) / 2


class Counts(NamedTuple):
    """Since the router started."""

    waits: Mapping[float, float]  # of requests that it sent on: how many waited at most so long
    waited_seconds: float
    shed: float


def counts_in(exposition: str) -> Counts:
    """Raises ValueError."""
    lines = [line for line in exposition.splitlines() if _QUEUE in line or _ERRORS in line]
    sums = defaultdict[str, Counter[float]](Counter)
    for family in text_string_to_metric_families("\n".join(line for line in lines if line[0] != "#")):
        for name, labels, value, *_ in family.samples:
            is_dispatch = labels.get("outcome", "Dispatched") == "Dispatched"
            if (
                is_dispatch
                and math.isfinite(value)
                and not labels.get("error_code", "").startswith(_NOT_SHEDDING)
            ):
                sums[name][float(labels.get("le", 0))] += round(value * 1000)

    def of(ending: str) -> dict[float, float]:
        series = (each for name, each in sorted(sums.items()) if name.endswith(ending))
        return {limit: value / 1000 for limit, value in next(series, Counter()).items()}

    return Counts(of(f"{_QUEUE}_bucket"), of(f"{_QUEUE}_sum").get(0, 0), of(_ERRORS).get(0, 0))


class RouterLog:
    def __init__(self) -> None:
        self.read_since: float | None = None  # the queue of every router, without a break
        self._last: dict[str, Counts] = {}
        self._times = deque[float](maxlen=_READINGS_KEPT)
        self._waits = deque[Floats](maxlen=_READINGS_KEPT)  # of those that were sent on up to each time

    def add(self, counts: Mapping[str, Counts | None], now: float) -> list[Outcome]:
        """By router, or None where it didn't answer. Returns the requests that were shed."""
        answered = {url: each for url, each in counts.items() if each}
        news = [_since(self._last[url], each) for url, each in answered.items() if url in self._last]
        is_whole = len(answered) == len(counts) and any(each.waits for each in answered.values())
        self.read_since = (self.read_since or now) if is_whole else None
        self._last = {url: each for url, each in (self._last | answered).items() if url in counts}
        start = self._times[-1] if self._times else now
        self._times.append(now)
        waits = np.concatenate([[], *map(_waits_of, news)])
        self._waits.append(
            np.quantile(waits, np.linspace(0, 1, min(len(waits), _QUANTILES))) if len(waits) else waits
        )
        shed = min(round(sum(each.shed for each in news)), _MOST_SHED)
        return [
            Outcome(each, each, "shed") for each in np.linspace(now, start, shed, endpoint=False).tolist()
        ]

    def wait_at(self, moment: float) -> float:
        """One of the waits of that time, since a histogram doesn't say whose each was."""
        index = bisect_left(self._times, moment)
        waits = self._waits[index] if index < len(self._waits) else ()
        return float(waits[int(1000 * moment * _GOLDEN % 1 * len(waits))]) if len(waits) else 0.0


def _since(before: Counts, now: Counts) -> Counts:
    waits = {limit: count - before.waits.get(limit, 0) for limit, count in now.waits.items()}
    news = Counts(waits, now.waited_seconds - before.waited_seconds, now.shed - before.shed)
    has_restarted = min([news.shed, *waits.values()]) < 0
    return now if has_restarted else news


def _waits_of(news: Counts) -> Floats:
    """Each is equally far through its bucket, so that they add up to the histogram's sum."""
    tops = np.array(sorted(news.waits), float)
    counts = np.diff([0, *map(news.waits.get, tops)]).clip(0, 1 << 16).astype(int)
    bottoms = np.append(0, tops)[:-1]
    widths = np.where(np.isinf(tops), news.waited_seconds, tops - bottoms)
    share = (news.waited_seconds - counts @ bottoms) / max(counts @ widths, 1e-9)
    return np.repeat(bottoms + widths * min(max(share, 0), 1), counts)
