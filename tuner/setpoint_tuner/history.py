"""What clients have got over time, in few enough points for a status. Pure."""

from setpoint_tuner.forecast import Figures
from setpoint_tuner.outcomes import Requests
from setpoint_tuner.slo import Slo, Target, percentile
from setpoint_tuner.stored import Timestamp

_POINT_SECONDS, _FEWEST_REQUESTS, _MOST_POINTS = 30, 10, 48


class Observed(Figures):
    """Of the requests that had ended in the while before."""

    time: Timestamp
    lost: bool | None = None  # a percentile fell on requests that failed or were shed


def extended(
    history: list[Observed] | None, requests: Requests, slo: Slo, replicas: int, now: float
) -> list[Observed] | None:
    history = history or []
    since = history[-1].time + 1 if history else requests.arrival.min(initial=now)
    if now < since + _POINT_SECONDS:
        return history or None
    latest = requests[requests.is_judged & (requests.end > since) & ~requests.is_open]
    if len(latest) < _FEWEST_REQUESTS:
        return history or None
    seconds = {name: percentile(latest, name, slo, now) for name in slo.targets or [Target.LATENCY]}
    span = max(latest.end.max() - max(since, latest.arrival.min()), 1e-3)
    figures = Figures.of(float(latest.output @ latest.choices / span / max(1, replicas)), seconds)
    is_lost = float("inf") in seconds.values()
    point = Observed(time=min(now, float(latest.end.max())) // 1, lost=is_lost or None, **dict(figures))
    return _thinned([*history, point], slo)


def _thinned(history: list[Observed], slo: Slo) -> list[Observed]:
    """Of the two that are closest for their age, the better goes, so that no miss is forgotten for a calm."""
    if len(history) <= _MOST_POINTS:
        return history

    def crowding(index: int) -> float:
        return (history[index + 1].time - history[index].time) / (history[-1].time - history[index].time + 1)

    def strain(index: int) -> tuple[bool, float]:
        shares = (wait / slo.targets.get(name, 1) for name, wait in history[index].seconds.items())
        return bool(history[index].lost), max(shares, default=0)

    first = min(range(len(history) - 2), key=crowding)
    dropped = min(first, first + 1, key=strain)
    return history[:dropped] + history[dropped + 1 :]
