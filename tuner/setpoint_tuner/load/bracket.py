"""Where capacity lies, given the slices so far. Pure.

Near its capacity a server holds in one slice and misses in the next, so no single slice decides. By chance,
each acts like a load a little above or below its own, and the share that misses a target rises as some power
of that load. Bayes' rule over the capacity, the power and the size of that chance gives a range for each
target, and one for the rate at which a backlog grows. The capacity is the lowest of them.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy.special import logsumexp, ndtr

from setpoint_tuner.evidence import Floats
from setpoint_tuner.load.slices import Slice
from setpoint_tuner.slo import Slo, Target

DOUBT = 0.025  # on each side
# Loads are logarithms. The axes are the capacity, the power, the chance and the slices.
_OFFSETS = np.linspace(-1.2, 1.2, 321)  # of the capacity from a guess
_POWERS = np.geomspace(1, 60, 8)[:, None, None]  # from in proportion to the load, to a cliff
_CHANCES = np.geomspace(0.3, 6, 7)[:, None]  # the deviation that a slice of one request would have
_CHANCE_PRIOR = -0.5 * (np.log(_CHANCES[:, 0] / 1.2) / 0.7) ** 2
_DRIFT = 0.02  # in a machine's speed, which no length of slice averages out
_BEND = 0.2  # of a slice's distance from the capacity, since the power isn't the same everywhere
TELLING = 6  # a share this many times above or below the allowance says only that it is far off
_STALLS = 0.02  # of the slices, which show nothing of the load
_BRIEF_BIAS = 0.1
_TAILS = 6  # degrees of freedom, for a backlog


class Bracket(NamedTuple):
    """In requests a second."""

    held_at: float  # 0 if no rate has held
    likeliest: float
    missed_at: float  # infinite if none has missed

    @property
    def width(self) -> float:
        return self.missed_at / self.held_at - 1 if self.held_at else math.inf


def bracket(slices: Sequence[Slice], slo: Slo) -> Bracket:
    highest_held = max((each.rate for each in slices if each.holds(slo)), default=0)
    lowest_missed = min((each.rate for each in slices if not each.holds(slo)), default=math.inf)
    if not highest_held or math.isinf(lowest_missed):
        return Bracket(highest_held, highest_held, lowest_missed)
    guess = math.sqrt(highest_held * lowest_missed)
    for _ in range(2):
        low, guess, high = (guess * np.exp(_quantiles(slices, slo, guess))).tolist()
    # Neither end is claimed past a rate that was really sent.
    return Bracket(min(low, highest_held), guess, max(high, lowest_missed))


def _quantiles(slices: Sequence[Slice], slo: Slo, guess: float) -> Floats:
    loads = np.log([each.arrival_rate / guess for each in slices])
    logs = [_of_keeping_up(slices, loads), *(_of_a_target(slices, loads, each, slo) for each in slo.targets)]
    likelihoods = [np.exp(each - each.max()) for each in logs]
    # Each limit may lie far above, but the slices have shown that one of them doesn't.
    beyond = [each[::-1].cumsum()[::-1] + len(each) * each[-1] for each in likelihoods]
    holds = np.prod([each / each[0] for each in beyond], axis=0)
    return np.interp([DOUBT, 0.5, 1 - DOUBT], (1 - holds) / max(1 - holds[-1], 1e-12), _OFFSETS)


def _of_a_target(slices: Sequence[Slice], loads: Floats, target: Target, slo: Slo) -> Floats:
    shares, requests, is_brief, luck = np.transpose(
        [(e.missed[target], e.requests, e.is_brief, math.log(e.arrival_rate / e.rate)) for e in slices]
    )
    variance = _CHANCES**2 / requests + _DRIFT**2
    # A few bad slices have most of the misses, so at the capacity a typical one has fewer than is allowed.
    in_all = variance + np.mean(luck**2 * requests) / requests
    typical = np.minimum(_POWERS * in_all / 2, np.sqrt(in_all)) + _BRIEF_BIAS * is_brief
    deviation = np.sqrt(variance + (_BEND * loads) ** 2 + (_BRIEF_BIAS * is_brief) ** 2)

    least = np.maximum(slo.allowance / TELLING, (target is not Target.INTER_TOKEN) * 0.99 / requests)
    most = min(slo.allowance * TELLING, 0.9)
    acted_like = np.log(shares.clip(least, most) / slo.allowance) / _POWERS
    errors = (acted_like + typical - loads + _OFFSETS[:, None, None, None]) / deviation
    density = np.exp(-(errors**2) / 2) / (math.sqrt(2 * math.pi) * deviation * _POWERS)
    chances = np.where(shares <= least, ndtr(errors), np.where(shares >= most, ndtr(-errors), density))
    logs = np.log(chances + _STALLS / 2).sum(axis=-1) + _CHANCE_PRIOR
    return np.asarray(logsumexp(logs, axis=(1, 2)))


def _of_keeping_up(slices: Sequence[Slice], loads: Floats) -> Floats:
    """Past the most that a server can do, the rest of what it is sent stays open."""
    shares, chance = np.transpose([each.backlog for each in slices])
    errors = (shares - np.maximum(0, 1 - np.exp(_OFFSETS[:, None] - loads))) / chance
    return np.asarray(-(_TAILS + 1) / 2 * np.log1p(errors**2 / _TAILS).sum(axis=1))
