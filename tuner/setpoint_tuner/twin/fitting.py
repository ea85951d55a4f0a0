"""Fits a cost model to step records."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, zip_longest
from statistics import median_low

import numpy as np
from scipy.optimize import nnls

from setpoint_engine.core.config import SchedulerConfig
from setpoint_engine.core.records import StepRecord
from setpoint_tuner.evidence import Floats
from setpoint_tuner.twin.cost import CostModel, Shape

Kind = tuple[int, ...]  # a shape, to the nearest powers of two

_BENDS = tuple(2**power for power in range(2, 14))
TILES = (1, 8, 16, 32, 64, 128)
# What a bend that no step shows may add to a token's cost, as a share of the mean cost there. Measured GPU
# profiles have 0 to 0.8 from a few hundred tokens on, and next to none before. One step outweighs a guess.
_USUAL_BEND, FIRST_USUAL_BEND, _WEIGHT_OF_GUESS = 0.25, 256, 0.1
# Prompt steps of one size can't show whether they pay by the token or by the step. On six measured kinds of
# hardware, a prompt adds 0.1 to 0.8 of a step's fixed cost, whatever its length.
_USUAL_PREFILL_STEP, _WEIGHT_OF_PREFILL_STEP = 0.3, 0.5
# A request's own cost is a few percent of a step's, which noise between batches of one and two would hide.
_WEIGHT_OF_CHEAP_REQUESTS = 5
_WEIGHT_OF_CHEAP_POSITIONS = 300  # and it takes thousands of positions to cost as much as a step
# Batches of one size can't show what a request adds to a step. On measured GPUs it is 0.2 to 1% of one.
_USUAL_DECODE = 0.005
_MANY_STEPS = 15
_STEPS_REMEMBERED, _STEPS_FOR_FULL_WEIGHT = 400, 60  # of each kind
_HALF_LIFE_SECONDS, _LEAST_WEIGHT = 300, 0.1
_LONGEST_PAUSE_SECONDS = 0.05
_STALL = 4  # a step counts as at most this many times the usual for its kind
# Where the records can't tell two costs apart, these push the time to the step as a whole, and then to its
# tokens past the first few. That expects batching to pay, which is what a trial can then put right.
_SHRINK_FIRST_BEND, _SHRINK_OTHERS = 0.002, 0.02


@dataclass(frozen=True, slots=True)
class Timing:
    """The mean of steps of about one shape."""

    shape: Shape
    seconds: float
    count: int = 1
    seen: float = 0.0
    padding: tuple[float, ...] = (0.0,) * len(TILES)  # the tokens that each of the tiles would add


class Timings:
    """A bounded digest of step records. Rare shapes, such as an earlier trial's, aren't crowded out."""

    def __init__(self, steps: Sequence[StepRecord] = ()) -> None:
        groups: dict[Kind, list[tuple[float, ...]]] = defaultdict(list)
        for step, shape, seconds in timed(steps):
            tokens = step.prefill_tokens + (decodes := int(shape.decodes))
            # Squaring halves the classes' width. Wider ones would blend a trial's steps with those before it.
            size = tokens**2 if step.prefill_tokens else tokens
            sizes = (size - 1, decodes**2, step.context // tokens // 256, bool(step.prefill_tokens))
            padding = (-tokens % tile if step.prefill_tokens else 0 for tile in TILES)
            lookahead = len(step.drafts.offered) if step.drafts else 0  # or its effect would pass for drift
            groups[(*map(int.bit_length, sizes), lookahead)].append((seconds, step.start, *shape, *padding))
        self._by_kind = {kind: _mean(rows) for kind, rows in groups.items()}

    def __iter__(self) -> Iterator[Timing]:
        return iter(self._by_kind.values())

    @property
    def steps(self) -> int:
        return sum(each.count for each in self)

    def paired_with(self, older: "Timings") -> list[tuple[Timing, Timing]]:
        """Of the kinds that both have."""
        return [
            (ours, older._by_kind[kind]) for kind, ours in self._by_kind.items() if kind in older._by_kind
        ]

    def merge(self, newer: "Timings", slowness: float = 1.0) -> None:
        """The newer steps ran on a machine that was so many times slower."""
        for kind, new in newer._by_kind.items():
            new = replace(new, seconds=new.seconds / slowness)
            if old := self._by_kind.get(kind):
                share = new.count / (new.count + min(old.count, _STEPS_REMEMBERED))
                shape = Shape(*_blend(old.shape, new.shape, share))
                padding = _blend(old.padding, new.padding, share)
                seconds = old.seconds + share * (min(new.seconds, _STALL * old.seconds) - old.seconds)
                new = Timing(shape, seconds, old.count + new.count, new.seen, padding)
            self._by_kind[kind] = new


def _blend(old: Sequence[float], new: Sequence[float], share: float) -> tuple[float, ...]:
    return tuple(was + share * (now - was) for was, now in zip(old, new, strict=True))


def _mean(rows: Sequence[tuple[float, ...]]) -> Timing:
    seconds, starts, *columns = zip(*rows, strict=True)
    longest = _STALL * median_low(seconds)
    mean = sum(min(each, longest) for each in seconds) / len(rows)
    means = [sum(column) / len(rows) for column in columns]
    return Timing(Shape(*means[: -len(TILES)]), mean, len(rows), starts[-1], tuple(means[-len(TILES) :]))


def timed(steps: Sequence[StepRecord]) -> Iterator[tuple[StepRecord, Shape, float]]:
    """A step's time runs to the start of the next, unless the engine went idle between them."""
    for step, following in zip_longest(steps, steps[1:]):
        if step.prefill_tokens + step.decodes > 0 and not (step.out_of_memory or step.is_paced):
            goes_on = following and following.decodes and not step.overlaps
            pause = following.start - step.start - step.seconds if following and goes_on else 0.0
            contexts = (step.context - step.decode_context, step.decode_context)
            decodes, sampled, seconds = step.decodes, step.sampled, step.seconds
            if drafts := step.drafts:  # each is a row like a decode's, and making them is priced apart
                decodes, seconds = decodes + sum(drafts.drafted), seconds - drafts.seconds
                sampled += sum(drafts.drafted) - sum(drafts.accepted)
            shape = Shape(step.prefill_tokens, decodes, sampled, *contexts)
            yield step, shape, seconds + (pause if 0 < pause < _LONGEST_PAUSE_SECONDS else 0.0)


def fit(
    timings: Iterable[Timing],
    *,
    outlier: float = 0.1,
    expert_share: float = 0,
    tile: int = 1,
    resample: np.random.Generator | None = None,
    is_hopeful: bool = False,
) -> CostModel:
    """Non-negative least squares on relative error, so that small steps count as much as large ones.

    An error beyond `outlier` counts in proportion, not squared, or a few slow steps would invent a cost.
    A bend that no step shows is none or, in a `resample` that isn't hopeful, a guess.
    """
    rows = list(timings)
    seconds, weights = np.array([row.seconds for row in rows]), _weights(rows)
    features, bends = _features(rows, tile, expert_share)
    first_bend = features.shape[1] - len(bends)
    shrinkage = np.array([0, *[_SHRINK_OTHERS] * (features.shape[1] - 1)])
    preferred = first_bend if _BENDS[0] in bends else 1
    shrinkage[[preferred, first_bend - 1]] = _SHRINK_FIRST_BEND  # and the experts, which are most weights
    shrinkage[2] = 0  # it has a guess of its own
    guesses, prompt_guess, decode_guess = np.zeros(len(bends)), 0.0, 0.0
    if resample:  # the Bayesian bootstrap
        weights *= resample.exponential(size=len(rows))
        guesses = resample.exponential([_USUAL_BEND * (start >= FIRST_USUAL_BEND) for start in bends])
        guesses *= not is_hopeful
        prompt_guess = resample.exponential(_USUAL_PREFILL_STEP)
        decode_guess = resample.exponential(_USUAL_DECODE)
    cheapness = [_WEIGHT_OF_CHEAP_REQUESTS] * 2 + [_WEIGHT_OF_CHEAP_POSITIONS] * 2
    cheap = np.eye(features.shape[1])[3:7] * np.array(cheapness)[:, None] / seconds.min()
    by_prompt = np.eye(features.shape[1])[2] * _WEIGHT_OF_PREFILL_STEP / seconds.min()

    expected, at_bends, step = seconds, np.full(len(bends), seconds.max()), 0.0
    for _ in range(3):  # weighting by the measured time alone would favour steps that ran fast by chance
        scale = np.sqrt(weights / np.maximum(1, np.abs(seconds / expected - 1) / outlier)) / expected
        design = features * scale[:, None]
        shrunk = np.vstack([np.diag(shrinkage * np.linalg.norm(design, axis=0)), cheap])
        prior = np.eye(features.shape[1])[first_bend:] * (bends / at_bends)[:, None]
        guessed = [
            *(_WEIGHT_OF_GUESS * guesses),
            _WEIGHT_OF_PREFILL_STEP * prompt_guess * step / seconds.min(),
        ]
        goal = np.concatenate([seconds * scale, shrunk[:, 3] * decode_guess * step, guessed])
        costs = _solve(np.vstack([design, shrunk, _WEIGHT_OF_GUESS * prior, by_prompt]), goal)
        expected = np.maximum(features @ costs, seconds / _STALL)
        step, token, prefill_step, decode, sample, *positions, experts = costs[:first_bend].tolist()
        bent = tuple(each for each in zip(bends, costs[first_bend:].tolist(), strict=True) if each[1])
        cost = CostModel(max(step, 1e-6), token, bent, prefill_step, decode, sample, *positions)
        cost = replace(cost, experts=experts, expert_share=expert_share, tile=tile)
        at_bends = np.array([max(seconds.min(), cost.seconds(start, 0, 0, 0, 0)) for start in bends])
    return cost


def _features(rows: Sequence[Timing], tile: int, expert_share: float) -> tuple[Floats, list[int]]:
    """A column for each term of the cost model, and then one for each of the bends."""
    prefill, decodes, sampled, prefill_context, decode_context = np.array([row.shape for row in rows]).T
    tokens = prefill + decodes + [row.padding[TILES.index(tile)] for row in rows]
    bends = [start for start in _BENDS if tokens.min() < start]
    terms = [np.ones(len(rows)), tokens, prefill > 0, decodes, sampled, prefill_context, decode_context]
    terms.append(1 - (1 - expert_share) ** tokens)
    return np.column_stack([*terms, *(np.maximum(0, tokens - start) for start in bends)]), bends


def _weights(rows: Sequence[Timing]) -> Floats:
    ages = max(row.seen for row in rows) - np.array([row.seen for row in rows])
    weights: Floats = np.sqrt([min(row.count, _STEPS_FOR_FULL_WEIGHT) for row in rows])
    weights *= np.maximum(_LEAST_WEIGHT, 0.5 ** (ages / _HALF_LIFE_SECONDS))
    return weights


def _solve(design: Floats, goal: Floats) -> Floats:
    norms = np.maximum(np.linalg.norm(design, axis=0), 1e-30)
    costs: Floats = nnls(design / norms, goal, maxiter=1000)[0] / norms
    return costs


def tile_chances(timings: Sequence[Timing], steps: Sequence[Timing], expert_share: float) -> Floats:
    """Of each of the tiles. Means hide the stairs that a tile makes, so it is judged on single `steps`."""
    costs = (fit(timings, expert_share=expert_share, tile=tile) for tile in TILES)
    errors = np.log([[each.seconds / cost.seconds(*each.shape) for each in steps] for cost in costs])
    squares = 1e-9 + (np.minimum(errors, math.log(_STALL)) ** 2).sum(axis=1)
    likelihoods: Floats = (squares.min() / squares) ** (len(steps) / 2)
    return likelihoods / float(likelihoods.sum())


def expert_share_of(config: SchedulerConfig) -> float:
    return config.experts_per_token / config.experts if config.experts else 0.0


def largest_measured(timings: Iterable[Timing]) -> int:
    """In tokens. A few larger steps don't count, since they are too few to show a bend."""
    rows = sorted(
        ((each.shape.prefill_tokens + each.shape.decodes, each.count) for each in timings), reverse=True
    )
    counts = accumulate(count for _, count in rows)
    return math.ceil(
        next((row for row, count in zip(rows, counts, strict=True) if count >= _MANY_STEPS), rows[0])[0]
    )


def with_noise(cost: CostModel, steps: Sequence[StepRecord]) -> CostModel:
    """From the upper half of the misfits, since it is slow steps that break a target."""
    misfits = [math.log(seconds / cost.seconds(*shape)) for _, shape, seconds in timed(steps)]
    if not misfits:
        return cost
    middle, one_deviation_up = np.percentile(misfits, [50, 84])
    return replace(cost, noise=round(float(one_deviation_up - middle), 4))


def slowness(cost: CostModel, timings: Iterable[Timing]) -> float:
    """The time that these steps took, over the time that the model gives them."""
    pairs = [(each.count * each.seconds, each.count * cost.seconds(*each.shape)) for each in timings]
    return sum(took for took, _ in pairs) / sum(expected for _, expected in pairs)


def misfit(cost: CostModel, timings: Iterable[Timing]) -> float:
    """The share of the time that the model gets wrong. Errors in different shapes don't cancel."""
    rows = list(timings)
    wrong = sum(each.count * abs(each.seconds - cost.seconds(*each.shape)) for each in rows)
    return wrong / sum(each.count * each.seconds for each in rows)
