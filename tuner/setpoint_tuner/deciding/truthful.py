"""Holds the twin's forecast to what is observed, on every pass. What requests contradict is not stated."""

import math

from setpoint_tuner.assessment import Assessment
from setpoint_tuner.forecast import Forecast, Range, cost_of_a_million, rounded
from setpoint_tuner.slo import Verdict
from setpoint_tuner.state import LastSearch

_NEW_LOAD = 1.1  # a smaller change isn't worth a write


def held_to_reality(forecast: Forecast, seen: Assessment, price: float | None) -> Forecast:
    if not (forecast.tokens_per_request and seen.observation.replicas) or seen.observation.outcomes is None:
        return forecast if forecast.is_scored_well else forecast.distrusted()
    offered = rounded(seen.offered(forecast.tokens_per_request))
    if forecast.offered / _NEW_LOAD <= offered <= forecast.offered * _NEW_LOAD:
        offered = forecast.offered
    changes = {"offered": offered, "cost_per_million_tokens": cost_of_a_million(price, offered)}
    forecast = forecast.model_copy(update=changes)
    if not (predicted := forecast.capacity_range):
        return forecast

    served = offered if seen.is_served else 0
    if served > predicted.high or (offered < predicted.low and _is_missed_at_this_load(forecast, seen)):
        return forecast.distrusted()
    lifted = Range(mean=max(predicted.mean, served), low=max(predicted.low, served), high=predicted.high)
    # A verdict lags the load by up to a minute or so. Meanwhile, a figure that would gainsay it is left out.
    verdict, fits = seen.judgement.verdict, offered <= lifted.mean
    capacity = None if forecast.out_of_reach or (verdict is Verdict.MET and not fits) else lifted.mean
    has_headroom = capacity is not None and offered and not (verdict is Verdict.MISSED and fits)
    figures = {
        "capacity_range": lifted,
        "capacity": capacity,
        "headroom": round(lifted.mean / offered - 1, 2) if has_headroom else None,
        "cost_at_capacity": cost_of_a_million(price, capacity),
    }
    return forecast.model_copy(update=figures)


def _is_missed_at_this_load(forecast: Forecast, seen: Assessment) -> bool:
    """And not at an earlier one, or with other knobs or fewer replicas."""
    steady_since = max(
        seen.now - seen.demand.lasted, *(each.knobs_since for each in seen.observation.replicas)
    )
    in_reach = (name for name in seen.judgement.missed if name not in (forecast.out_of_reach or ()))
    return any(seen.judgement.readings[name].since >= steady_since for name in in_reach)


def shortfall(search: LastSearch, forecast: Forecast, seen: Assessment) -> str | None:
    """What it would take, when no setting meets the SLO at this load."""
    if seen.judgement.verdict is Verdict.MET and seen.slo.targets:
        return None
    if search.out_of_reach:
        names = " and ".join(search.out_of_reach)
        return f"No setting can meet {names}, even for a lone request. Relax it, or use faster hardware."
    if forecast.clients and seen.is_missed:
        return f"No setting is known to meet the SLO with {forecast.clients} clients on a replica."
    if forecast.capacity is None or forecast.capacity >= forecast.offered:
        return None
    if not forecast.capacity:
        return (
            "No setting meets all the targets and keeps up with this load. Add replicas, or relax a target."
        )
    needed = math.ceil(len(seen.observation.replicas) * forecast.offered / forecast.capacity)
    return f"No setting meets the SLO at this load. It needs {needed} replicas, as predicted."
