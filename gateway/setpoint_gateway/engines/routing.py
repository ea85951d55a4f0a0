"""Chooses an engine: the one that has the request's prefix, unless it is much busier than the others."""

import random
from collections.abc import Sequence

from setpoint_gateway.demand import Demand
from setpoint_gateway.engines.backend import Backend

# An engine may have this many times the requests of the least busy one, and this many more.
_MOST_IMBALANCE, _FREE_IMBALANCE = 1.5, 4
_FULL_CACHE = 0.9
# Costs are in prompt tokens to wait for. Work that a hit saves is saved for those behind it too.
_HIT_WORTH = 4
_SEQUENCE_COST = 128


def choose(backends: Sequence[Backend], demand: Demand) -> Backend:
    if len(backends) == 1:
        return backends[0]
    roomy = [each for each in backends if not each.load or each.load.kv_usage < _FULL_CACHE] or backends
    bound = _MOST_IMBALANCE * min(each.work().sequences for each in roomy) + _FREE_IMBALANCE

    def cost(backend: Backend) -> tuple[float, float]:
        work = backend.work()
        ahead = work.prompt_left + _SEQUENCE_COST * work.sequences
        # Ties fall at random, so that a replica on trial gets a fair sample of conversations.
        return ahead - _HIT_WORTH * backend.prefixes.match(demand.blocks), random.random()

    return min((each for each in roomy if each.work().sequences <= bound), key=cost)


def in_order_of_use(backends: Sequence[Backend]) -> list[Sequence[Backend]]:
    """An engine that is lent to a probe comes last, until the others are crowded. A request ends its loan."""
    lent = {
        each: crowd for each in backends if each.load and (crowd := each.load.lent_until_crowd) is not None
    }
    if not lent:
        return [backends]
    serving = [each for each in backends if each not in lent]
    is_crowded = sum(each.work().sequences for each in serving) >= min(lent.values()) * len(serving)
    return [list(lent), serving] if is_crowded else [serving, list(lent)]
