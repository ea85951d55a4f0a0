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
    spec, running = next(each for each in results if each.name == SPEC), in_force(results)

    def priced(result: Setting) -> Setting:
        price, capacity, figures = prices.get(result.name), result.range, {}
        if capacity and spec.range and result is not spec:
            figures["gain"] = ratio(capacity, spec.range)
        if capacity and running.range and price is not None and result is not running:
            figures["relative_cost"] = ratio(running.range, capacity).times(price)
        if capacity and hourly_price is not None and price is not None:
            each_token = Range(mean=1 / capacity.mean, low=1 / capacity.high, high=1 / capacity.low)
            figures["cost_per_million_tokens"] = each_token.times(price * hourly_price * 1e6 / 3600)
        return result.model_copy(update=figures)

    def cost(result: Setting) -> tuple[float, bool]:
        price = prices.get(result.name, math.inf)
        return price / result.capacity if result.capacity else math.inf, result.held_at is None

    return sorted(map(priced, results), key=cost)


def in_force(results: Sequence[Setting]) -> Setting:
    """When they were measured."""
    by_name = {each.name: each for each in results}
    return by_name.get(PROMOTED) or by_name[SPEC]


def cheapest_of(results: Sequence[Setting], prices: Mapping[str, float]) -> str | None:
    """Of those that are `ranked`: the first alternative that is shown to be cheaper than what runs."""
    most_now = in_force(results).missed_at or math.inf

    def is_cheaper(result: Setting) -> bool:
        if result.relative_cost:
            return result.relative_cost.high < 1
        return (result.held_at or 0) > most_now * prices.get(result.name, math.inf)

    return next((each.name for each in results if each.patch and is_cheaper(each)), None)


def ratio(one: Range, other: Range) -> Range:
    """Their errors are independent, so the range is narrower than their ends alone would give."""
    mean = one.mean / other.mean
    down = math.hypot(math.log(one.mean / one.low), math.log(other.high / other.mean))
    up = math.hypot(math.log(one.high / one.mean), math.log(other.mean / other.low))
    return Range(mean=rounded(mean), low=rounded(mean / math.exp(down)), high=rounded(mean * math.exp(up)))
