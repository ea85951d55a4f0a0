"""The load on a fleet, from its step records and the gateway's outcomes. Pure."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from setpoint_engine.core.records import StepRecord
from setpoint_tuner.observation import Outcome, Replica

_MANY_STEPS = 1000
_GROWTH_SECONDS, _GROWTH_ERRORS, _MOST_GROWTH = 60, 3, 1.5


@dataclass(frozen=True)
class Load:
    """Of the whole fleet. The first four leave out batch work, and what tenants sent beyond their share."""

    occupancy: float  # in full replicas
    running: float
    tokens_per_second: float
    prompt_tokens_per_second: float
    counted_share: float
    busy: float  # in replicas
    steps_per_second: float


def measure(replicas: Sequence[Replica], outcomes: Sequence[Outcome], since: float, now: float) -> Load:
    occupancies, running, output, prompts, busy, pace = [], 0.0, 0.0, 0.0, 0.0, 0.0
    for replica in replicas:
        steps = [step for step in replica.steps if step.start + step.seconds > since]
        # Of very short steps, less than a window's worth may have been kept.
        is_cut_short = len(steps) == len(replica.steps) > _MANY_STEPS
        seconds = sum(step.seconds for step in steps)
        span = max(now - (steps[0].start if is_cut_short else since), seconds)
        running += sum(step.running * step.seconds for step in steps) / span
        output += sum(step.sampled for step in steps) / span
        prompts += sum(step.prefill_tokens - step.recomputed_tokens for step in steps) / span
        busy, pace = busy + seconds / span, pace + len(steps) / span
        if not replica.lease:
            blocks = replica.config.memory.blocks(replica.knobs)
            full = sum(_fullness(step, replica.knobs.max_num_seqs, blocks) * step.seconds for step in steps)
            occupancies.append(full / span)
    occupancy = sum(occupancies) / max(1, len(occupancies)) * len(replicas)
    share = _counted_share(outcomes, since, now)
    return Load(occupancy * share, running * share, output * share, prompts * share, share, busy, pace)


def growth(outcomes: Sequence[Outcome], now: float) -> float:
    """The last minute's arrivals over those of the minute before, or 1 unless they rose beyond chance."""
    ages = [now - each.arrival for each in outcomes if each.is_judged]
    # Of very fast traffic, or after a gateway's restart, fewer than two minutes are at hand.
    known = max((now - each.end for each in outcomes if each.end), default=0)
    period = min(_GROWTH_SECONDS, known / 2)
    latest, earlier = sum(age < period for age in ages), sum(period <= age < 2 * period for age in ages)
    if latest - earlier <= _GROWTH_ERRORS * math.sqrt(latest + earlier):
        return 1.0
    return min(latest / max(1, earlier), _MOST_GROWTH)


def _fullness(step: StepRecord, max_num_seqs: int, blocks: int) -> float:
    if step.waiting and step.held_by:
        return 1.0
    return min(1.0, max(step.running / max_num_seqs, step.blocks / blocks))


def _counted_share(outcomes: Sequence[Outcome], since: float, now: float) -> float:
    """Of the time that requests spent in engines."""
    seconds = {True: 0.0, False: 0.0}
    for each in outcomes:
        if each.dispatch is not None:
            seconds[each.counted] += max(0, (each.end or now) - max(each.dispatch, since))
    return seconds[True] / sum(seconds.values()) if seconds[False] else 1.0
