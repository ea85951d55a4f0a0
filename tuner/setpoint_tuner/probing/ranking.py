"""Sums a probe up: each setting's range, its gain, and what it costs beside the others. Pure."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from statistics import fmean

from setpoint_engine.core.knobs import Knobs
from setpoint_tuner.forecast import Figures, Kind, Range, rounded
from setpoint_tuner.load.search import Search
from setpoint_tuner.load.slices import Slice
from setpoint_tuner.probing.state import PROMOTED, SPEC, Setting

_SAME_LOAD = 1.06  # slices within this of each other are one point of a curve


def result_of(
    name: str, knobs: Knobs, search: Search, tokens_per_request: float, predicted: float | None
) -> Setting:
    held_at, capacity, missed_at = (rounded(rate * tokens_per_request) for rate in search.found)
    return Setting(
        name=name,
        knobs=knobs,
        held_at=held_at,
        capacity=capacity,
        missed_at=missed_at if math.isfinite(missed_at) else None,
        requests=sum(each.requests for each in search.slices),
        curve=_curve(search, tokens_per_request),
        predicted=predicted and rounded(predicted),
    )


def _curve(search: Search, tokens_per_request: float) -> list[Figures]:
    groups = defaultdict[int, list[Slice]](list)
    for each in search.slices:
        groups[round(math.log(each.rate, _SAME_LOAD))].append(each)

    def point(slices: Sequence[Slice]) -> Figures:
        weights = [each.requests for each in slices]
        targets = [
            name for name in search.slo.targets or slices[0].seconds if all(name in e.seconds for e in slices)
        ]
        seconds = {name: fmean([each.seconds[name] for each in slices], weights) for name in targets}
        return Figures.of(
            tokens_per_request * fmean([each.rate for each in slices], weights), seconds, Kind.MEASURED
        )

    return [point(groups[key]) for key in sorted(groups)]


def ranked(
    results: Sequence[Setting], prices: Mapping[str, float], hourly_price: float | None
) -> list[Setting]:
    """Cheapest first. `prices` are each one's replica over the spec's, which costs `hourly_price`."""
    by_name = {each.name: each for each in results}
    spec, in_force = by_name[SPEC], by_name.get(PROMOTED, by_name[SPEC])

    def priced(result: Setting) -> Setting:
        price, capacity, figures = prices.get(result.name), result.range, {}
        if capacity and spec.range and result is not spec:
            figures["gain"] = ratio(capacity, spec.range)
        if capacity and in_force.range and price is not None and result is not in_force:
            figures["relative_cost"] = ratio(in_force.range, capacity).times(price)
        if capacity and hourly_price is not None and price is not None:
            each_token = Range(mean=1 / capacity.mean, low=1 / capacity.high, high=1 / capacity.low)
            figures["cost_per_million_tokens"] = each_token.times(price * hourly_price * 1e6 / 3600)
        return result.model_copy(update=figures)

    def cost(result: Setting) -> tuple[float, bool]:
        price = prices.get(result.name, math.inf)
        return price / result.capacity if result.capacity else math.inf, result.held_at is None

    return sorted(map(priced, results), key=cost)


def cheapest_of(results: Sequence[Setting]) -> str | None:
    """Of those that are `ranked`: an alternative that is shown to be cheaper than what runs."""
    by_name, first = {each.name: each for each in results}, results[0]
    in_force = by_name.get(PROMOTED, by_name[SPEC])
    is_cheaper = first.relative_cost.high < 1 if first.relative_cost else not in_force.held_at
    return first.name if first.patch and first.held_at and is_cheaper else None


def ratio(one: Range, other: Range) -> Range:
    """Their errors are independent, so the range is narrower than their ends alone would give."""
    mean = one.mean / other.mean
    down = math.hypot(math.log(one.mean / one.low), math.log(other.high / other.mean))
    up = math.hypot(math.log(one.high / one.mean), math.log(other.mean / other.low))
    return Range(mean=rounded(mean), low=rounded(mean / math.exp(down)), high=rounded(mean * math.exp(up)))
