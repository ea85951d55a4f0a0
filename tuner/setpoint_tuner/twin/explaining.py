"""What the twin tells people: the forecast, what tuning has gained, and why."""

import math
import statistics
from collections.abc import Sequence

from setpoint_engine.core.knobs import Knobs
from setpoint_tuner.forecast import (
    Check,
    Explanation,
    Figures,
    Forecast,
    Gain,
    Range,
    cost_of_a_million,
    rounded,
)
from setpoint_tuner.observation import Observation
from setpoint_tuner.policy import Policy
from setpoint_tuner.slo import Slo, Target, read
from setpoint_tuner.twin.worlds import World, worths

_HOURS_A_MONTH = 730
_TRUSTED_ERROR = 0.3
_CHECKS_KEPT = 12
_CURVE = (0.3, 0.65, 0.85, 1.0, 1.1)  # of capacity


def gain_over_spec(
    worlds: Sequence[World], policy: Policy, knobs: Knobs, replicas: int, now: float
) -> Gain | None:
    worths(worlds, policy.start)
    before, after = ([world.capacity(each) for world in worlds] for each in (policy.start, knobs))
    if not any(after):
        return None
    gain = Gain(time=now, tokens_per_second=Range.of(after))
    if not all(before + after):
        return None if all(before) else gain
    pairs, workload = list(zip(before, after, strict=True)), worlds[0].workload
    changes: dict[str, Range] = {"capacity": Range.of([new / old for old, new in pairs])}
    if not workload.clients:
        load = replicas * workload.tokens_per_second
        saved = [math.ceil(load / old) - math.ceil(load / new) for old, new in pairs]
        changes["replicas_saved"] = Range.of(saved)
        if policy.hourly_price is not None:
            changes["saved_per_month"] = Range.of(
                [each * policy.hourly_price * _HOURS_A_MONTH for each in saved]
            )
    return gain.model_copy(update=changes)


def explain(world: World, policy: Policy, knobs: Knobs) -> Explanation:
    start, worth = policy.start, world.worth(knobs)
    put_back = {knob: policy.fit(knobs, {knob: start[knob]}) for knob in knobs}
    effects = {
        knob: rounded(worth / world.worth(back, worth)) for knob, back in put_back.items() if back != knobs
    }
    start_curve = [] if start == knobs else _curve(world, start)
    return Explanation(knobs=knobs, effects=effects, curve=_curve(world, knobs), start_curve=start_curve)


def _curve(world: World, knobs: Knobs) -> list[Figures]:
    replay, slo = world.replayer.replay, world.slo
    if clients := world.workload.clients:
        counts = sorted({math.ceil(share * clients) for share in _CURVE})
        replays = [replay(knobs, slo, clients=count) for count in counts]
    else:
        top = world.capacity(knobs) or replay(knobs, slo, clients=knobs.max_num_seqs).tokens_per_second
        replays = [replay(knobs, slo, load=share * top) for share in _CURVE if top]
    return [Figures.of(each.tokens_per_second, each.seconds) for each in replays if each.keeps_up]


def measured_percentile(
    observation: Observation, slo: Slo, requests: int, now: float
) -> tuple[Target, float] | None:
    """The tightest target over the window that the twin replays, if these knobs served nearly all of it."""
    ended = sorted((each for each in observation.outcomes or () if each.end), key=lambda each: each.end or 0)
    window = ended[-requests * len(observation.replicas) :]
    since = max(replica.knobs_since for replica in observation.replicas)
    own = [each for each in window if each.arrival >= since]
    if len(own) < max(slo.requests_needed, 0.5 * len(window)):
        return None
    slo = slo if slo.targets else Slo(slo.percentile, {Target.LATENCY: math.inf})
    readings = {target: read(own, target, slo, now).seconds or 0 for target in slo.targets}
    target = max(readings, key=lambda name: readings[name] / slo.targets[name])
    return (target, rounded(readings[target])) if 0 < readings[target] < math.inf else None


def renewed(
    last: Forecast | None,
    world: World,
    knobs: Knobs,
    *,
    requests: int,
    step_error: float,
    measured: tuple[Target, float] | None,
    price: float | None,
    now: float,
) -> Forecast:
    checks = list(last.checks) if last else []
    if measured:
        target, seconds = measured
        predicted = world.replayer.replay(knobs, world.slo).seconds.get(target, math.inf)
        if math.isfinite(predicted):
            checks.append(Check(time=now, target=target, predicted=rounded(predicted), measured=seconds))
    checks = checks[-_CHECKS_KEPT:]
    errors = [abs(each.predicted / each.measured - 1) for each in checks]
    offered, clients = rounded(world.workload.tokens_per_second), world.workload.clients
    capacity = None if clients else rounded(world.capacity(knobs, (last and last.capacity) or 0))
    return Forecast(
        time=now,
        requests=requests,
        burstiness=None if clients else round(world.workload.burstiness, 1),
        clients=clients,
        trusted=step_error <= _TRUSTED_ERROR,
        step_error=round(step_error, 3),
        latency_error=round(statistics.median(errors), 3) if errors else None,
        offered=offered,
        capacity=capacity,
        headroom=None if capacity is None else round(capacity / offered - 1, 2),
        cost_per_million_tokens=cost_of_a_million(price, offered),
        cost_at_capacity=cost_of_a_million(price, capacity),
        checks=checks,
        explanation=last.explanation if last else None,
    )
