"""Turns the requests that came into traffic for the twin. Pure."""

import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from setpoint_tuner.demand import Demand
from setpoint_tuner.evidence import Floats, Mask
from setpoint_tuner.outcomes import Requests
from setpoint_tuner.twin.sharing import Spans
from setpoint_tuner.twin.traffic import ROW, Traffic

FEWEST_REQUESTS, WINDOW_REQUESTS = 20, 2400
_TURNOVERS = 4  # of the batch
_SHIFT_RATIO, _GREAT_SHIFT_RATIO, _SHIFT_ERRORS = 1.4, 3, 5
_LULL_SECONDS = 300  # a longer pause is cut to this, or a night would hide how the rate moves by day


def since_last_shift(requests: Requests, most: int, *, is_urgent: bool = True) -> float:
    """When the latest kind of traffic began to arrive, if that shows within the last `most` requests.

    Unless it `is_urgent`, a modest shift stays in the window, so that the knobs don't chase a passing mix.
    """
    served = requests[requests.has_lengths][-most:]
    if len(served) < 2 * FEWEST_REQUESTS:
        return -math.inf
    logs = np.log([served.prompt, served.output]).T
    before = np.arange(FEWEST_REQUESTS, len(served) - FEWEST_REQUESTS + 1)[:, None]
    sums, after = logs.cumsum(0)[before[:, 0] - 1], len(served) - before
    shift = np.abs((logs.sum(0) - sums) / after - sums / before)
    errors = shift / (logs.std(0) + 1e-9) / np.sqrt(1 / before + 1 / after)
    # Short answers end first, so the newest requests that have ended always look shorter than they are.
    settled = (served.arrival < requests.arrival[requests.is_open].min(initial=math.inf)).sum()
    errors[before[:, 0] > settled - FEWEST_REQUESTS, 1] = 0
    ratio = _SHIFT_RATIO if is_urgent else _GREAT_SHIFT_RATIO
    strongest = np.where(shift > math.log(ratio), errors, 0).max(1)
    return (
        float(served.arrival[before[strongest.argmax(), 0]]) if strongest.max() > _SHIFT_ERRORS else -math.inf
    )


class Window(NamedTuple):
    lengths: Requests
    pauses: Floats  # after each
    clients: int | None  # of the whole fleet, in a closed loop
    is_steady: Mask  # for each pause: the rate didn't step around it


def latest_traffic(requests: Requests, replicas: int, *, is_urgent: bool = True) -> Traffic | None:
    if not (window := latest_window(requests, replicas, is_urgent=is_urgent)):
        return None
    traffic, clients = as_traffic(window.lengths, window.pauses), window.clients
    choices = len(traffic) / len(window.pauses)
    return replace(traffic, clients=clients and math.ceil(clients * choices / replicas))


def latest_window(requests: Requests, replicas: int, *, is_urgent: bool = True) -> Window | None:
    """The rhythm of the latest arrivals, with the lengths of the latest requests to end.

    A request that is open or was shed is load all the same, but its own lengths aren't known. How the rate
    rose and fell is taken out, since capacity is for a steady one.
    """
    load, most = requests[requests.is_load], WINDOW_REQUESTS * replicas
    recent = load[load.arrival >= since_last_shift(load, most, is_urgent=is_urgent)]
    served = recent[recent.has_lengths][-most:]
    # Short answers end first, so the lengths seen are the traffic's only once the batch has turned over.
    streams = (recent.is_open & np.isfinite(recent.first_token)).sum()
    if len(served) < max(FEWEST_REQUESTS, min(_TURNOVERS * streams, WINDOW_REQUESTS / 4)):
        return None
    times = recent.arrival[-most:]
    busy = np.minimum(np.diff(times, prepend=times[0]), _LULL_SECONDS).cumsum()
    demand = Demand.of(busy, busy[-1])
    pauses, clients = (
        np.diff(demand.evened(busy)),
        _closed_loop_clients(load, times[len(times) // 2], times[-1]),
    )
    lengths = served[np.arange(len(times)) * len(served) // len(times)]
    return Window(lengths, np.append(pauses, 1), clients, ~demand.is_beside_a_step(busy))


def as_traffic(lengths: Requests, pauses: Floats, **columns: ArrayLike) -> Traffic:
    """Each choice of a request is a row of its own. The twin's own cache gives the hits that it can."""
    rows, spans = np.zeros(len(lengths), ROW), Spans.of(lengths)
    rows["prompt"], rows["output"], rows["engine"] = lengths.prompt, lengths.output, lengths.engine
    rows["cached"], rows["is_scored"] = spans.unexplained(lengths.cached), 1
    for name, values in columns.items():
        rows[name] = values
    traffic = Traffic.sharing(rows, spans)
    rows = traffic.rows.repeat(lengths.choices)
    rows["pause"][lengths.choices.cumsum() - 1] = pauses
    return replace(traffic, rows=rows)


def _closed_loop_clients(requests: Requests, start: float, end: float) -> int | None:
    """In a closed loop, the number of open requests hardly leaves its peak."""
    overlapping = requests[(requests.end >= start) & (requests.arrival <= end)]
    if end <= start or overlapping.is_lost.any():  # shedding caps it too
        return None
    moments = np.linspace(start, end, 200, endpoint=False)
    arrived, ended = (
        np.sort(each).searchsorted(moments, "right") for each in (overlapping.arrival, overlapping.end)
    )
    peak = int((arrived - ended).max())
    return peak if peak and peak - (arrived - ended).mean() <= max(0.15, 0.05 * peak) else None
