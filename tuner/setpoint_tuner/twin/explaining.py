"""What the twin tells people: what tuning has gained, what that costs, and which knob mattered."""

import math
from collections.abc import Sequence
from statistics import fmean

from setpoint_engine.core.knobs import Knobs
from setpoint_tuner.forecast import Cost, Explanation, Figures, Gain, Kind, Range, rounded
from setpoint_tuner.policy import Policy
from setpoint_tuner.state import FinishedTrial, Result
from setpoint_tuner.twin.worlds import World, capacities, typical

_HOURS_A_MONTH = 730
_CURVE = (0.3, 0.65, 0.85, 1.0, 1.1)  # of capacity


def gain_over_spec(
    worlds: Sequence[World], policy: Policy, knobs: Knobs, load: float, replicas: int, now: float
) -> Gain | None:
    """`load` is for each replica."""
    before, after = (capacities(worlds, each) for each in (policy.start, knobs))
    if not all(after) or (any(before) and not all(before)):  # worlds that disagree so far give no figure
        return None
    costs = costs_of(typical(worlds), policy.start, knobs, load)
    gain = Gain(kind=Kind.PREDICTED, time=now, tokens_per_second=Range.of(after), costs=costs)
    if not any(before):
        return gain
    changes = {"capacity": Range.of_ratios(after, before)}
    if not worlds[0].traffic.clients:
        asked = replicas * load
        saved = [
            math.ceil(asked / old) - math.ceil(asked / new) for old, new in zip(before, after, strict=True)
        ]
        changes["replicas_saved"] = _extent(saved)
        if policy.hourly_price is not None:
            changes["saved_per_month"] = _extent(
                [each * policy.hourly_price * _HOURS_A_MONTH for each in saved]
            )
    return gain.model_copy(update=changes)


def costs_of(world: World, before: Knobs, after: Knobs, load: float) -> list[Cost] | None:
    return world.figures_at(after, load).slower_than(world.figures_at(before, load)) or None


def gains_on_the_way(
    worlds: Sequence[World], trials: Sequence[FinishedTrial], knobs: Knobs
) -> dict[int, Range]:
    """By number, of the promotions that led to these knobs. In the same worlds they multiply to the whole."""
    gains = {}
    for trial in reversed(trials):
        if trial.result is Result.PROMOTED and trial.knobs == knobs:
            before, after = (capacities(worlds, each) for each in (trial.against, knobs))
            if all(before + after):
                gains[trial.number] = Range.of_ratios(after, before)
            knobs = trial.against
    return gains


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
    if clients := world.traffic.clients:
        counts = sorted({math.ceil(share * clients) for share in _CURVE})
        replays = [replay(knobs, slo, clients=count) for count in counts]
    else:
        top = world.capacity(knobs) or world.ceiling(knobs)
        replays = [replay(knobs, slo, load=share * top) for share in _CURVE if top]
    return [Figures.of(each.tokens_per_second, each.seconds) for each in replays if each.keeps_up]


def _extent(values: Sequence[float]) -> Range:
    """Of whole replicas, which a bell curve would give fractions of."""
    return Range(mean=rounded(fmean(values)), low=rounded(min(values)), high=rounded(max(values)))
