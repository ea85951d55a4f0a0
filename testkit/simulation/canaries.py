"""The operator's rule for a canary, on simulated requests: ten a second, and a tenth to it.

Latencies are lognormal. Each revision has slow spells of its own, of about ten seconds, so misses come in
bunches. The rule is read every ten seconds, from the first minute on, for up to half an hour.
"""

import math
from statistics import NormalDist

import numpy as np

from setpoint_operator.control.rollout.canary import Arms, compare
from setpoint_tuner.observation import Outcome
from setpoint_tuner.slo import Slo, Target

SLO = Slo(95, {Target.LATENCY: 2.0})
# The shares that the canary and the stable revision miss.
BAD, EQUAL = [(0.15, 0.001), (0.15, 0.04)], [(0.001, 0.001), (0.02, 0.02), (0.04, 0.04)]
_RATES, _PASS_SECONDS, _MIN_DURATION, _LONGEST_SECONDS = (1, 9), 10, 60, 1800
_SPELLS, _NOISE = 0.25, 0.45  # deviations, in the logarithm of a latency


def outcome(shares: tuple[float, float], seed: int, slo: Slo = SLO) -> str:
    rng, arms = np.random.default_rng(seed), ([], [])
    for now in range(_PASS_SECONDS, _LONGEST_SECONDS + 1, _PASS_SECONDS):
        for arm, share, rate in zip(arms, shares, _RATES, strict=True):
            usual = math.log(2.0) + NormalDist().inv_cdf(share) * math.hypot(_SPELLS, _NOISE)
            arrivals = now - rng.uniform(0, _PASS_SECONDS, rng.poisson(rate * _PASS_SECONDS))
            ends = arrivals + rng.lognormal(rng.normal(usual, _SPELLS), _NOISE, len(arrivals))
            arm += [Outcome(arrival, end, "ok") for arrival, end in zip(arrivals, ends, strict=True)]
        seen = ([each if each.end <= now else Outcome(each.arrival) for each in arm] for arm in arms)
        comparison = compare(Arms(*seen), slo, now)
        if comparison.harm:
            return "rolled back"
        if comparison.is_cleared and now >= _MIN_DURATION:
            return "promoted"
    return "undecided"
