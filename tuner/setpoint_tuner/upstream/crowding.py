"""Whether requests may be waiting, or being shed, in a router that can't be read.

A router holds requests back while engines are full, or at a limit of its own. A limit shows in the number
that are open: at random, that soon passes any peak that it often reaches.
"""

import math
from collections.abc import Sequence
from functools import cache
from statistics import fmean

import numpy as np

from setpoint_engine.core.knobs import Knob
from setpoint_tuner.observation import Observation, Replica
from setpoint_tuner.outcomes import Requests
from setpoint_tuner.slo import LATEST_SECONDS, Slo

_LONG_QUEUE = 5  # which llm-d takes for saturation
_TURNOVERS = 8  # of the requests that are open, for chance to have passed a peak
_HEAVY = 2  # times the misses that the SLO allows
_SHORTER_LOOKS = tuple(0.8**step for step in range(7))  # down to a quarter of the usual requests
_BLIP = 0.03  # of the time at the count below it. Engines' clocks are known only to a few milliseconds.
_CLOCKWORK, _PINNED = 0.25, 0.9  # the pauses' deviation over their mean, and the share of time at the peak


def why_crowded(observation: Observation, slo: Slo, now: float) -> str | None:
    since = now - LATEST_SECONDS
    if not observation.replicas or (observation.router_read_since or now) <= since:
        return None
    if fmean(_share_full(each, since) for each in observation.replicas) > slo.allowance:
        return "The engines are often full"
    requests = observation.requests[observation.requests.is_load & ~observation.requests.is_lost]
    if _stops_at_a_limit(requests, observation.replicas, slo, now):
        return "The number of open requests stops at a limit"
    return None


def _stops_at_a_limit(requests: Requests, replicas: Sequence[Replica], slo: Slo, now: float) -> bool:
    turnovers = _TURNOVERS * int(requests.is_open.sum())
    enough = 2 * slo.requests_needed + turnovers
    usual = max(enough, int((requests.arrival >= now - LATEST_SECONDS).sum()))
    shorter = {round(enough * share) for share in _SHORTER_LOOKS if enough * share >= turnovers}

    @cache
    def peak_of_last(count: int) -> _Peak:
        return _Peak(requests[-count:], now)

    for count in {usual, enough}:
        if peak_of_last(count).is_pinned or _is_any_pinned(requests[-count:], replicas, now):
            return True
    if peak_of_last(usual).turned_away > slo.allowance * min(usual, len(requests)):
        return True
    # A peak from before the limit was reached hides it. Heavy shedding shows in the few requests since.
    return any(peak_of_last(count).turned_away > _HEAVY * slo.allowance * enough for count in shorter)


def _is_any_pinned(requests: Requests, replicas: Sequence[Replica], now: float) -> bool:
    return any(_Peak(requests[requests.went_to([each.url])], now).is_pinned for each in replicas)


def _share_full(replica: Replica, since: float) -> float:
    seconds = sum(
        step.seconds
        for step in replica.steps_since(since)
        if step.running >= replica.knobs.max_num_seqs
        or step.waiting >= _LONG_QUEUE
        or Knob.MEMORY in step.held_by
    )
    return seconds / LATEST_SECONDS / replica.config.data_parallel_ranks


class _Peak:
    """Of the number of requests that are open. One at a time is taken for a lone client."""

    def __init__(self, requests: Requests, now: float) -> None:
        self.is_pinned, self.turned_away = False, 0.0
        if len(requests) < 2:
            return
        moments = np.concatenate(
            [requests.dispatch, np.maximum(requests.dispatch, np.minimum(requests.end, now))]
        )
        order = moments.argsort(kind="stable")
        is_arrival = order < len(requests)
        counts = np.where(is_arrival, 1, -1).cumsum()
        seconds = np.bincount(counts, np.diff(moments[order], append=moments.max()))
        top = int(np.flatnonzero(seconds[1:] > _BLIP * seconds[:-1]).max(initial=0)) + 1
        if (peak := top - math.isqrt(top) // 4) < 2:
            return
        at_peak, visits = seconds[peak:].sum(), int((is_arrival & (counts == peak)).sum())
        self.is_pinned = bool(at_peak > _PINNED * seconds[1:].sum() and len(requests) > 2 * peak)
        # Arrivals that come like clockwork never pass their peak, with no limit.
        if (pauses := np.diff(np.sort(requests.dispatch))).std() > _CLOCKWORK * pauses.mean():
            # As many would have come at the peak, in a second, as came just below it.
            self.turned_away = visits * min(at_peak / max(seconds[peak - 1], 1e-9), peak)
