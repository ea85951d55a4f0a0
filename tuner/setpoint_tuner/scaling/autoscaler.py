"""How many replicas to run: `(state, observation, now) -> state`. Up fast, down slowly.

Device utilisation is never read, because one request keeps a device as busy as a full batch does.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

from setpoint_engine.core.knobs import Knobs
from setpoint_tuner.observation import Observation, Outcome
from setpoint_tuner.scaling.fleet_load import Load, measure
from setpoint_tuner.scaling.sizing import size
from setpoint_tuner.slo import Slo, Target, Verdict, judge
from setpoint_tuner.state import Stored, StoredKnobs, Timestamp

# Requests that suffer are acted on at once. Load alone must last, or each burst would add a replica.
_STRAIN_SECONDS, _SHORTEST_STRAIN_SECONDS = 30, 10
_LOAD_SECONDS = 60
_LONG_WAIT_SHARE, _LONG_WAIT_SECONDS = 0.5, 1.0  # of the tightest target, and without one
_FEWEST_WAITERS = 3
_CROWD = 2  # with fewer requests running than this, another replica would speed none of them up
_LIMIT_KEPT_SECONDS, _LIMIT_MARGIN = 3600, 0.8


@dataclass(frozen=True)
class ScalingPolicy:
    min_replicas: int
    max_replicas: int
    target_occupancy: float = 0.85
    scale_down_seconds: float = 120
    scale_to_zero_seconds: float = 300
    slo: Slo = field(default_factory=Slo)


class Limit(Stored):
    """A load that proved too much for one replica. It says nothing of other knobs."""

    tokens_per_second: int
    prompt_tokens_per_second: int
    knobs: StoredKnobs
    found_at: Timestamp


class Surplus(Stored):
    since: Timestamp
    most_needed: int


class ScalingState(Stored):
    """It is stored as `status.autoscaling`, so field names are a released format."""

    replicas: int
    reason: str
    changed_at: Timestamp
    serving: int = 0
    serving_since: Timestamp  # what was measured earlier is of another fleet
    surplus: Surplus | None = None
    limit: Limit | None = None


def start(replicas: int, now: float) -> ScalingState:
    return ScalingState(replicas=replicas, reason="The starting count.", changed_at=now, serving_since=now)


def scale(
    state: ScalingState,
    observation: Observation,
    now: float,
    policy: ScalingPolicy,
    capacity: float | None = None,
) -> ScalingState:
    """`capacity` is the output tokens a second that one replica gives at the SLO, where that is trusted."""
    if len(observation.replicas) != state.serving:
        state = state.model_copy(update={"serving": len(observation.replicas), "serving_since": now})
    if not policy.min_replicas <= state.replicas <= policy.max_replicas:
        return _resized(state, state.replicas, "The bounds changed.", now, policy)
    if observation.outcomes is None:
        return _without_surplus(state)
    if not state.replicas:
        is_wanted = any(_is_demand(each, since=state.changed_at) for each in observation.outcomes)
        return _resized(state, 1, "A request arrived.", now, policy) if is_wanted else state
    if not observation.replicas or now - state.serving_since < _SHORTEST_STRAIN_SECONDS:
        return _without_surplus(state)
    return _follow_load(state, observation, observation.outcomes, now, policy, capacity)


def _follow_load(
    state: ScalingState,
    observation: Observation,
    outcomes: Sequence[Outcome],
    now: float,
    policy: ScalingPolicy,
    capacity: float | None,
) -> ScalingState:
    since = max(now - _STRAIN_SECONDS, state.serving_since)
    load = measure(observation.replicas, outcomes, since, now)
    arrivals = [each for each in outcomes if each.is_judged and (each.arrival >= since or _is_queued(each))]
    # Knobs on trial may be poor ones, so they say nothing of how many replicas the lasting ones need.
    knobs = next((replica.knobs for replica in observation.replicas if not replica.lease), None)

    if strain := _strain(arrivals, load, state.serving, now, policy.slo):
        is_steady = all(not each.lease and each.knobs_since < since for each in observation.replicas)
        if knobs and is_steady and state.replicas == state.serving < policy.max_replicas:
            state = state.model_copy(update={"limit": _as_limit(load, state.serving, knobs, now)})
        served = sum(each.dispatch is not None and not each.was_lost for each in arrivals)
        overload = min(len(arrivals) / max(1, served), 3)
        needed = max(state.serving + 1, math.ceil(state.serving * overload))
        return _resized(_without_surplus(state), max(needed, state.replicas), strain, now, policy)
    if not policy.min_replicas and _is_idle(state, observation, now - policy.scale_to_zero_seconds):
        return _resized(state, 0, "No request has come for a while.", now, policy)
    if not knobs or now - state.serving_since < min(_LOAD_SECONDS, policy.scale_down_seconds):
        return state

    window = min(_LOAD_SECONDS, max(_SHORTEST_STRAIN_SECONDS, policy.scale_down_seconds))
    load = measure(observation.replicas, outcomes, now - window, now)
    need = size(
        load,
        observation.replicas,
        outcomes,
        now,
        slo=policy.slo,
        target_occupancy=policy.target_occupancy,
        capacity=capacity,
    )
    if need.least > state.replicas:
        return _resized(_without_surplus(state), math.ceil(need.least), need.reason, now, policy)
    if not _is_whole(state, observation):
        return _without_surplus(state)  # a silent replica's load is unknown
    ample = max(need.ample, _need_by_limit(state.limit, load, knobs, now) / _LIMIT_MARGIN)
    needed = math.ceil(min(ample, state.replicas))
    return _shrink(state, max(1, policy.min_replicas, needed), need.reason, now, policy)


def _shrink(state: ScalingState, needed: int, reason: str, now: float, policy: ScalingPolicy) -> ScalingState:
    """Goes down to the most that was needed, once fewer would have done for long enough."""
    if needed >= state.replicas:
        return _without_surplus(state)
    last = state.surplus or Surplus(since=now, most_needed=needed)
    surplus = Surplus(since=last.since, most_needed=max(needed, last.most_needed))
    if now - surplus.since >= policy.scale_down_seconds:
        return _resized(state, surplus.most_needed, reason, now, policy)
    return state.model_copy(update={"surplus": surplus})


def _strain(arrivals: Sequence[Outcome], load: Load, serving: int, now: float, slo: Slo) -> str | None:
    """Why the replicas are too few for these requests, if they are."""
    targets = [seconds for target, seconds in slo.targets.items() if target is not Target.INTER_TOKEN]
    long_wait = _LONG_WAIT_SHARE * min(targets) if targets else _LONG_WAIT_SECONDS
    waiters = sum(
        each.ending == "shed" or (each.dispatch or each.end or now) - each.arrival > long_wait
        for each in arrivals
    )
    if waiters >= max(_FEWEST_WAITERS, len(arrivals) * (1 - slo.percentile / 100)):
        return f"{waiters} of {len(arrivals)} requests waited long or were shed."
    if load.running >= _CROWD * serving and judge(arrivals, slo, now).verdict is Verdict.MISSED:
        # Unless some requests do meet it, the SLO is out of reach with any number of replicas.
        lenient = Slo(100 - slo.percentile, slo.targets)
        if not judge(arrivals, lenient, now).missed:
            return "The SLO is missed under load."
    return None


def _as_limit(load: Load, replicas: int, knobs: Knobs, now: float) -> Limit:
    return Limit(
        tokens_per_second=max(1, round(load.tokens_per_second / replicas)),
        prompt_tokens_per_second=max(1, round(load.prompt_tokens_per_second / replicas)),
        knobs=knobs,
        found_at=now,
    )


def _need_by_limit(limit: Limit | None, load: Load, knobs: Knobs, now: float) -> float:
    if not limit or limit.knobs != knobs or now - limit.found_at > _LIMIT_KEPT_SECONDS:
        return 0
    # Which of the two kinds of token was too much isn't known.
    output = load.tokens_per_second / limit.tokens_per_second
    return (output + load.prompt_tokens_per_second / limit.prompt_tokens_per_second) / 2


def _is_queued(outcome: Outcome) -> bool:
    return outcome.dispatch is None and outcome.end is None


def _is_demand(outcome: Outcome, since: float) -> bool:
    return outcome.end is None or (outcome.arrival > since + 1 and outcome.ending != "rejected")


def _is_whole(state: ScalingState, observation: Observation) -> bool:
    return state.serving >= max(state.replicas, len(observation.members))


def _is_idle(state: ScalingState, observation: Observation, since: float) -> bool:
    """Steps count too, because a gateway that has restarted remembers nothing."""
    ends = (each.end or math.inf for each in observation.outcomes or () if each.ending != "rejected")
    steps = (replica.steps[-1].start for replica in observation.replicas if replica.steps)
    return _is_whole(state, observation) and max([state.serving_since, *ends, *steps]) <= since


def _without_surplus(state: ScalingState) -> ScalingState:
    return state.model_copy(update={"surplus": None})


def _resized(state: ScalingState, count: int, reason: str, now: float, policy: ScalingPolicy) -> ScalingState:
    count = min(max(count, policy.min_replicas), policy.max_replicas)
    if count == state.replicas:
        return state
    return state.model_copy(update={"replicas": count, "reason": reason, "changed_at": now, "surplus": None})
