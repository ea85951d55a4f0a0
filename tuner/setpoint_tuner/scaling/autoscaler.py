"""How many replicas to run: `(state, assessment) -> state`, by one law.

    replicas = the demand expected one start-up from now / what one replica gives, with a margin

It goes up at once, and down to the most that was wanted over a window. Engines that are starting count.
Device utilisation is never read, because one request keeps a device as busy as a full batch does.
"""

import math
from dataclasses import dataclass

from setpoint_tuner.assessment import Assessment
from setpoint_tuner.forecast import Forecast, Gain
from setpoint_tuner.probing.state import Measurement
from setpoint_tuner.scaling.supply import Proven, proven_by, supply_of
from setpoint_tuner.stored import Stored, Timestamp

_UNMEASURED_START_SECONDS, _LONGEST_START_SECONDS = 300, 900
_STARTS_HELD = 1.5  # a replica that is given up too soon is missed for a start, and paid for through it


@dataclass(frozen=True)
class ScalingPolicy:
    min_replicas: int
    max_replicas: int
    target_occupancy: float = 0.85
    scale_down_seconds: float = 120
    scale_to_zero_seconds: float = 300


class Wanted(Stored):
    replicas: int
    at: Timestamp
    is_expected: bool | None = None  # for a demand that had yet to come, so it is held for only one start


class ScalingState(Stored):
    """It is stored as `status.autoscaling`, so field names are a released format."""

    replicas: int
    reason: str
    changed_at: Timestamp
    serving: int = 0
    serving_since: Timestamp  # what was observed earlier is of another fleet
    starting_since: Timestamp | None = None  # of engines that were added when no others were starting
    start_seconds: float | None = None  # how long the first of them took
    wanted: list[Wanted] | None = None  # within the window, each count with the last time, highest first
    proven: Proven | None = None


def start(replicas: int, now: float) -> ScalingState:
    return ScalingState(replicas=replicas, reason="The starting count.", changed_at=now, serving_since=now)


def within_bounds(state: ScalingState, policy: ScalingPolicy, now: float) -> ScalingState:
    return _resized(state, state.replicas, "The bounds changed.", now, policy)


def scale(
    state: ScalingState,
    seen: Assessment,
    policy: ScalingPolicy,
    forecast: Forecast | None,
    gain: Gain | None = None,
    measurement: Measurement | None = None,
) -> ScalingState:
    observation, now = seen.observation, seen.now
    state = within_bounds(_following_the_fleet(state, seen), policy, now)
    if observation.outcomes is None:
        return _holding(state, state.replicas, now, policy)
    if not state.replicas:
        requests = observation.requests
        is_wanted = requests.is_open | (~requests.is_rejected & (requests.arrival > state.changed_at + 1))
        return _resized(state, 1, "A request arrived.", now, policy) if is_wanted.any() else state
    if not observation.replicas:
        return _holding(state, state.replicas, now, policy)
    # An engine that should answer and doesn't may have work that we can't see.
    is_known = not observation.unread
    if (
        is_known
        and not policy.min_replicas
        and observation.can_hold
        and _last_activity(state, seen) <= now - policy.scale_to_zero_seconds
    ):
        return _resized(state, 0, "No request has come for a while.", now, policy)

    state = state.model_copy(update={"proven": proven_by(seen, state.proven, state.serving_since)})
    supply = supply_of(
        seen, forecast, gain, policy.target_occupancy, state.proven, state.serving_since, measurement
    )
    lead = _UNMEASURED_START_SECONDS if state.start_seconds is None else state.start_seconds
    rate, expected = seen.demand.rate, seen.demand.expected_in(lead)
    needed = supply.replicas_for(max(rate, expected))
    wanted = supply.replicas_for(rate) if is_known else state.replicas
    state = _holding(state, wanted, now, policy, needed if expected > rate else 0, is_ebbing=expected < rate)
    held = (each.replicas for each in state.wanted or ())
    kept = min(state.replicas, max([supply.fewest_for(rate + seen.demand.error), *held]))
    trend = f", and {expected:.3g} are expected in {lead:.0f} s" if expected > rate else ""
    reason = f"{rate:.3g} requests/s arrive{trend}. {supply.account}"
    return _resized(state, max(needed, kept), reason, now, policy, caveat=supply.caveat)


def _following_the_fleet(state: ScalingState, seen: Assessment) -> ScalingState:
    serving, now = len(seen.observation.replicas), seen.now
    changes: dict[str, object] = (
        {} if serving == state.serving else {"serving": serving, "serving_since": now}
    )
    if state.starting_since and serving > state.serving:
        changes["start_seconds"] = min(round(now - state.starting_since), _LONGEST_START_SECONDS)
    if serving > state.serving or serving >= state.replicas:
        changes["starting_since"] = None
    elif state.changed_at == state.serving_since and not serving:  # the first engines
        changes["starting_since"] = state.changed_at
    return state.model_copy(update=changes)


def _holding(
    state: ScalingState,
    replicas: int,
    now: float,
    policy: ScalingPolicy,
    expected: int = 0,
    *,
    is_ebbing: bool = False,
) -> ScalingState:
    """Notes the counts that are wanted now, and forgets those from before the window.

    A slow start lengthens the window, in case the demand comes back. One that is steadily falling won't.
    """
    start = state.start_seconds or min(now - (state.starting_since or now), _UNMEASURED_START_SECONDS)
    start *= not is_ebbing

    def until(each: Wanted) -> float:
        return each.at + max(policy.scale_down_seconds, start * (1 if each.is_expected else _STARTS_HELD))

    earlier = [Wanted(replicas=state.replicas, at=now)] if state.wanted is None else state.wanted
    latest = [
        Wanted(replicas=min(count, policy.max_replicas), at=math.floor(now), is_expected=is_expected)
        for count, is_expected in ((replicas, None), (expected, True))
    ]
    kept = list[Wanted]()
    for each in sorted([*earlier, *latest], key=lambda each: (-each.replicas, -until(each))):
        if each.replicas and until(each) >= math.floor(now) and (not kept or until(each) > until(kept[-1])):
            kept.append(each)
    return state.model_copy(update={"wanted": kept})


def _last_activity(state: ScalingState, seen: Assessment) -> float:
    """Steps count too, because a gateway that has restarted remembers nothing."""
    requests = seen.observation.requests
    steps = (replica.steps[-1].start for replica in seen.observation.replicas if replica.steps)
    ends = requests.end[~requests.is_rejected]
    return max([float(ends.max()) if len(ends) else state.serving_since, *steps])


def _resized(
    state: ScalingState, count: int, reason: str, now: float, policy: ScalingPolicy, caveat: str = ""
) -> ScalingState:
    """The reason is that of the last change, unless there is something new to warn of."""
    count = min(max(count, policy.min_replicas), policy.max_replicas)
    if count == state.replicas:
        return state if caveat in state.reason else state.model_copy(update={"reason": f"{reason} {caveat}"})
    changes = {"replicas": count, "reason": f"{reason} {caveat}".strip(), "changed_at": now}
    if count > state.replicas == state.serving:
        changes["starting_since"] = now
    return state.model_copy(update=changes)
