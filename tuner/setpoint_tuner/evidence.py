"""The one statistic: a confidence sequence on the share of samples that miss.

The evidence against a share is a likelihood ratio, mixed over a few other shares. By Ville's inequality it
seldom grows large by chance, however often it is read. Misses that come in a bunch count as one.
"""

import math
from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

Floats = NDArray[np.float64]
Mask = NDArray[np.bool_]


class _Side(NamedTuple):
    doubt: float  # the chance of ever concluding this wrongly
    odds_ratios: tuple[float, ...]  # of the other shares
    weights: tuple[float, ...]


# Most of the weight is on no misses at all, so that a healthy service is shown to be so soonest.
_BELOW = _Side(0.05, (1e-9, 0.3, 0.6, 0.8), (0.7, 0.1, 0.1, 0.1))
_ABOVE = _Side(0.01, (1.25, 1.7, 3, 8, 40), (0.2,) * 5)
_SHARES = 1 / (1 + np.exp(-np.linspace(-9, 9, 361)))
_BLOCK_SECONDS, _BLOCK_REQUESTS = 30, 10  # a bunch is looked for in blocks of at least so many
_FEWEST_BLOCKS, _BLOCKS_APART = 6, 2  # neighbours may share a bunch
_CUTS = 90  # places in a history where the share may have changed
_CHANGE = 24  # in the deviance, which chance passes about once in a thousand histories
_HICCUP_SECONDS = 2  # any service may have one, so it is the least bunch that a change must stand out from


class Tally(NamedTuple):
    """In independent samples, so it needn't be whole."""

    missed: float = 0
    total: float = 0

    @property
    def share(self) -> float:
        return self.missed / self.total if self.total else 0.0

    def is_below(self, share: float) -> bool:
        return share >= 1 or bool(self._rules_out(share, _BELOW))

    def is_above(self, share: float) -> bool:
        return share < 1 and bool(self._rules_out(share, _ABOVE))

    @property
    def low(self) -> float:
        """The true share is at least this."""
        return float(_SHARES[self._rules_out(_SHARES, _ABOVE)].max(initial=0))

    @property
    def high(self) -> float:
        return float(_SHARES[self._rules_out(_SHARES, _BELOW)].min(initial=1))

    def _rules_out(self, shares: ArrayLike, side: _Side) -> Mask:
        ratios = np.array(side.odds_ratios)
        logs = self.missed * np.log(ratios) - self.total * np.log1p(np.multiply.outer(shares, ratios - 1))
        evidence: Floats = np.exp(np.minimum(logs, 100)) @ side.weights
        return evidence >= 1 / side.doubt


class Samples(NamedTuple):
    """For each request, in order of arrival. A request is one sample of a wait, or many of the gaps."""

    arrivals: Floats
    missed: Floats
    total: Floats

    @classmethod
    def of(cls, arrivals: Floats, is_missed: Mask, is_known: Mask | bool = True) -> "Samples":
        """One for each request."""
        return cls(arrivals, is_missed.astype(float), np.ones(len(arrivals)) * is_known)

    def part(self, chosen: Mask | slice) -> "Samples":
        return Samples(*(column[chosen] for column in self))

    def tally(self, least_bunch: float = 1) -> Tally:
        bunch = max(least_bunch, _bunch([self.part(self.total > 0)]))
        return Tally(float(self.missed.sum()) / bunch, float(self.total.sum()) / bunch)

    def latest(self, shortest_seconds: float, promoted_at: float = -math.inf) -> tuple[float, Tally]:
        """When the share that miss last changed beyond chance, and the tally since.

        A quiet stretch may be only the gap between two bunches, unless knobs were promoted after them.
        """
        known = self.part(self.total > 0)
        cuts = np.unique(np.linspace(0, len(known.total), _CUTS).astype(int))
        missed, total = (np.concatenate([[0], each.cumsum()])[cuts] for each in (known.missed, known.total))
        # Each stretch, from a row's cut to a column's, against all that came after it.
        before = (missed - missed[:, None])[:-1, :-1], (total - total[:, None])[:-1, :-1]
        after = (missed[-1] - missed)[:-1], (total[-1] - total)[:-1]
        deviances = 2 * np.triu(_fit(*before) + _fit(*after) - _fit(*after)[:, None], 1)
        deviances[:, known.arrivals[cuts[:-1]] > known.arrivals[-1] - shortest_seconds] = 0
        earlier, later = (each[0] / np.maximum(each[1], 1e-12) for each in (before, after))
        rate = total[-1] / max(np.ptp(known.arrivals), shortest_seconds)
        # Of a bad stretch that has ended, it is known how many missed in a moment.
        hiccups = _HICCUP_SECONDS * rate * np.where(earlier > later, earlier, 1)

        edges, bunch = [0], 1.0
        while (left := deviances[edges[-1] :]).max() > _CHANGE:
            start, cut = np.unravel_index(left.argmax(), left.shape)
            more = [*edges, edges[-1] + int(start), int(cut)]
            # The cut before or after an edge may be a little off, so the requests beside it are left out.
            pieces = [slice(cuts[a + bool(a)], cuts[b - 1]) for a, b in pairwise([*more, len(cuts)]) if b]
            within = _bunch([each.part(each.arrivals >= promoted_at) for each in map(known.part, pieces)])
            if left.max() < _CHANGE * max(within, hiccups[more[-2], cut]):
                break
            edges, bunch = more, within
        since = known.part(slice(cuts[min(edges[-1] + bool(edges[-1]), len(cuts) - 2)], None))
        return float(since.arrivals[0]), since.tally(bunch)


def _bunch(pieces: Sequence[Samples]) -> float:
    """How many samples are worth one: the variance between blocks of time, over what chance would give.

    Blocks are compared with near ones, so that a slow drift isn't taken for bunching.
    """
    requests = sum(len(each.total) for each in pieces)
    # Until misses show otherwise, a request's gaps go together.
    by_chance = max(1.0, sum(float(each.total.sum()) for each in pieces) / max(1, requests))
    spread = by_chance**2
    for arrivals, missed, total in (each for each in pieces if len(each.total)):
        blocks = int(
            min(len(total) / _BLOCK_REQUESTS, max(_FEWEST_BLOCKS, np.ptp(arrivals) / _BLOCK_SECONDS))
        )
        by_chance += missed.sum() * max(0.5, 1 - missed.sum() / total.sum())
        if blocks > _BLOCKS_APART:
            firsts = np.arange(blocks) * len(total) // blocks
            shares = np.add.reduceat(missed, firsts) / np.add.reduceat(total, firsts)
            variance = np.mean((shares[_BLOCKS_APART:] - shares[:-_BLOCKS_APART]) ** 2) / 2
            spread += total.sum() ** 2 / blocks * variance
    return max(1.0, float(spread / by_chance))


def _fit(missed: Floats, total: Floats) -> Floats:
    """The log likelihood of the share that they show."""
    shares = np.clip(missed / np.maximum(total, 1e-12), 1e-12, 1 - 1e-12)
    fit: Floats = missed * np.log(shares) + (total - missed) * np.log1p(-shares)
    return fit
