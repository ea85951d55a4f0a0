"""How many replicas a load calls for. Pure.

A step has a fixed cost, such as reading the weights, and `work` that grows with its batch. Sharing the work
among fewer replicas leaves each less time for steps, so requests slow down by 1 / (1 - work / replicas),
and slower requests fill the batches further.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Self

from setpoint_tuner.observation import Outcome, Replica
from setpoint_tuner.scaling.fleet_load import Load, growth
from setpoint_tuner.slo import Slo, Verdict, judge, recent
from setpoint_tuner.twin.fitting import Timings, fit

_STEPS_FITTED, _REPLICAS_FITTED = 300, 4
_MOST_WORK, _MOST_WORK_TO_SHRINK = 0.95, 0.8  # of a replica's time
_DOWN_MARGIN = 0.9  # of the target occupancy, and of each latency target
# While the SLO holds on a steady load, occupancy may pass its target by so much. Batch slots must stay free
# for bursts, which grow as the square root of the requests running.
_MOST_OVER_TARGET = 1.15
_FREE_TO_STAY, _FREE_TO_SHRINK = 0.3, 0.45
# The twin replays one replica alone, so it misses what a fleet gains by sharing its bursts. While the SLO
# holds, it only has a say in whether to go down to that one.
_SMALLEST_FLEET = 2


@dataclass(frozen=True)
class Need:
    """In replicas. A fleet between the two is left as it is."""

    least: float  # with fewer, the fleet must grow
    ample: float  # it may shrink as far as this
    reason: str


@dataclass(frozen=True)
class _Projection:
    occupancy: float  # in full replicas
    work: float  # in replicas kept busy
    speed: float  # of steps now, against those of a replica with next to no work

    @classmethod
    def of(cls, load: Load, replicas: Sequence[Replica]) -> Self:
        fixed = _fixed_seconds(replicas)
        work = 0 if fixed is None else max(0, load.busy - fixed * load.steps_per_second)
        work = min(work, _MOST_WORK * len(replicas))
        return cls(load.occupancy, work * load.counted_share, 1 - work / len(replicas))

    def replicas_for_occupancy(self, occupancy: float) -> float:
        return self.work + self.occupancy * self.speed / occupancy

    def replicas_for_latency(self, share: float) -> float:
        """For a latency that is now this share of its target to stay short of it."""
        unloaded = share * self.speed
        if unloaded >= 1:  # an idle replica would miss it too, so keeping more of them is no help
            return 0
        return self.work / (1 - unloaded / max(_DOWN_MARGIN, (1 + unloaded) / 2))


def size(
    load: Load,
    replicas: Sequence[Replica],
    outcomes: Sequence[Outcome],
    now: float,
    *,
    slo: Slo,
    target_occupancy: float,
    capacity: float | None,
) -> Need:
    projection, rise = _Projection.of(load, replicas), growth(outcomes, now)
    judgement = judge(recent(outcomes, slo, now), slo, now)
    is_met = bool(slo.targets) and judgement.verdict is Verdict.MET
    is_expected_to_hold = is_met or bool(capacity and judgement.verdict is not Verdict.MISSED)

    to_stay, to_shrink = target_occupancy, _DOWN_MARGIN * target_occupancy
    if slo.targets and is_expected_to_hold and rise == 1:
        most, burst = _MOST_OVER_TARGET * target_occupancy, 1 / math.sqrt(max(1, load.running))
        to_stay = max(to_stay, min(most, 1 - _FREE_TO_STAY * burst))
        to_shrink = max(to_shrink, to_stay - (_FREE_TO_SHRINK - _FREE_TO_STAY) * burst)
    least = projection.replicas_for_occupancy(to_stay)
    shares = ((each.seconds or 0) / slo.targets[target] for target, each in judgement.readings.items())
    ample = rise * max(
        projection.replicas_for_occupancy(to_shrink),
        projection.work / _MOST_WORK_TO_SHRINK,
        *map(projection.replicas_for_latency, shares),
    )
    reason = f"Batches are {load.occupancy / len(replicas):.0%} full."
    if rise > 1 and least > len(replicas):  # a new replica takes a while, so it is for the load to come
        least, reason = rise * least, f"{reason[:-1]}, and the load is rising."

    if capacity:
        by_twin = load.tokens_per_second / capacity
        ample = max(ample, min(by_twin, _SMALLEST_FLEET) if is_met else by_twin / _DOWN_MARGIN)
        if not is_met and by_twin > least:  # requests that meet the SLO outrank a forecast that they won't
            least = by_twin
            reason = f"Demand is {load.tokens_per_second:.0f} tokens/s, and a replica gives {capacity:.0f}."
    return Need(least, ample, reason)


def _fixed_seconds(replicas: Sequence[Replica]) -> float | None:
    """Where the line through a typical step, and one with twice its batch, meets an empty one."""
    timings = Timings()
    for replica in replicas[:_REPLICAS_FITTED]:
        timings.merge(Timings(replica.steps[-_STEPS_FITTED:]))
    if not timings.steps:
        return None
    cost, counts = fit(timings), [each.count for each in timings]
    decodes = fmean([each.shape.decodes for each in timings], counts)
    context = fmean([each.shape.decode_context for each in timings], counts)
    typical, doubled = (cost.seconds(0, n * decodes, n * decodes, 0, n * context) for n in (1, 2))
    return max(0, 2 * typical - doubled)
