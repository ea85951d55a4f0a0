"""The twin's side of the tuner's decision: what it has found, and what that calls for. Pure."""

import math
from dataclasses import dataclass

from setpoint_engine.core.knobs import Knob, Knobs
from setpoint_tuner.candidates import SMALLEST_GAIN
from setpoint_tuner.forecast import Forecast
from setpoint_tuner.policy import Policy
from setpoint_tuner.slo import Slo
from setpoint_tuner.twin.questions import Findings

_CLEAR_HEADROOM = 0.15


@dataclass(frozen=True)
class Review:
    trial: int
    gain: float | None  # None if the trial's steps are no longer at hand
    least_gain: float = SMALLEST_GAIN


@dataclass(frozen=True)
class Advice:
    forecast: Forecast | None = None
    findings: Findings | None = None  # only while they hold for these knobs, this spec and this traffic
    review: Review | None = None
    is_searching: bool = False
    is_collecting: bool = False  # too few requests have ended for a search
    misses: int = 0  # of its candidates for this traffic, how many in a row were not promoted
    is_overdue: bool = False  # the search is short of processor time


def expects_to_meet(findings: Findings, forecast: Forecast, slo: Slo) -> bool:
    has_room = forecast.headroom is None or forecast.headroom > _CLEAR_HEADROOM
    return has_room and findings.present.now.meets(slo)


def shortfall(findings: Findings, forecast: Forecast, slo: Slo, replicas: int) -> str | None:
    """What it would take, when no setting meets the SLO at this load."""
    if findings.out_of_reach:
        names = " and ".join(findings.out_of_reach)
        return f"No setting can meet {names}, even for a lone request. Relax it, or use faster hardware."
    if forecast.clients:
        if findings.present.now.meets(slo):
            return None
        return (
            f"No setting meets the SLO with {forecast.clients} clients on a replica. It needs more replicas."
        )
    best = findings.best_capacity if findings.withheld else findings.present.capacity
    if findings.present.capacity >= forecast.offered:
        return None
    if not best:
        return "No setting meets all the targets together, even at a light load. Relax one of them."
    needed = max(replicas + 1, math.ceil(replicas * forecast.offered / best))
    return (
        f"No setting meets the SLO at this load. It needs {needed} replicas: each gives {best:.0f} tokens/s "
        f"within it, and {replicas * forecast.offered:.0f} are asked for."
    )


def as_patch(knobs: Knobs, policy: Policy) -> str:
    """A knob that is set at start is left out, since writing it down would roll the engines."""
    live = (knob for knob in Knob if knob not in policy.set_at_start)
    return "spec:\n  engine:\n" + "".join(f"    {knob}: {knobs[knob]}\n" for knob in live)
