"""Finds where a status contradicts itself."""

from setpoint_operator.status import Status
from setpoint_tuner.slo import Verdict


def contradictions(status: Status) -> list[str]:
    if not (status.slo and status.tuning and (forecast := status.tuning.forecast)):
        return []
    verdict, capacity, headroom = status.slo.verdict, forecast.capacity, status.headroom
    is_met = verdict is Verdict.MET and bool(status.slo.targets)
    is_stated = capacity is not None or headroom is not None or status.tuning.gain is not None
    found = {
        "the SLO is met at a load above the capacity": is_met
        and capacity is not None
        and capacity < forecast.offered,
        "the SLO is met, and the load must fall": is_met and (headroom or 0) < 0,
        "the SLO is met, and needs more replicas": is_met and "It needs" in status.tuning.message,
        "the SLO is missed, and more load fits": verdict is Verdict.MISSED and (headroom or 0) > 0,
        "an untrusted twin states a figure": not forecast.trusted and is_stated,
        "the twin is trusted, and far off": forecast.trusted and (forecast.latency_error or 0) > 0.3,
    }
    return [what for what, is_so in found.items() if is_so]
