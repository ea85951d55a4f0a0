"""Separates what steps cost from how fast the machine happened to be when they ran."""

import math
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from statistics import median

import numpy as np

from setpoint_engine.core.records import StepRecord
from setpoint_tuner.observation import Replica
from setpoint_tuner.twin.cost import CostModel
from setpoint_tuner.twin.drafting import UNMEASURED, Drafting, DraftSample
from setpoint_tuner.twin.fitting import Timing, Timings, expert_share_of, fit, misfit, timed, with_noise
from setpoint_tuner.twin.prior import Prior

SLICE_SECONDS = 5  # short enough for one speed, and long enough for many steps
_SLICES_KEPT = 120  # ten minutes of one engine, which also forgets other hardware
_REPLICAS_READ = 3  # all have the same hardware, so these speak for the rest
_ERROR_SLICES = 24
_CHANCE = 3  # times their noise, by which two equal steps seldom differ
_DRAFT_SECONDS_KEPT = 3600  # with the knob at 0, nothing else would show that the traffic now suits drafts
_SINGLE_STEPS = 1000  # for what means hide: the noise, and the tile


@dataclass(frozen=True)
class Slice:
    """A few seconds of one engine, under one setting."""

    replica: str
    start: float
    slowness: float  # against the first steps seen
    error: float  # the share of its time that the last fit got wrong, at the speed of the slice before


@dataclass(frozen=True)
class Measurements:
    timings: Sequence[Timing]  # with each slice's slowness taken out
    cost: CostModel  # fitted to those
    slices: Sequence[Slice]
    prompt_steps: Sequence[Timing]  # the latest, one by one, and also without slowness
    drafting: Drafting = UNMEASURED
    prior: Prior = field(default_factory=Prior)

    @property
    def error(self) -> float:
        return median(each.error for each in self.slices[-_ERROR_SLICES:])


class Calibration:
    def __init__(self) -> None:
        self._timings = Timings()
        self._cost: CostModel | None = None
        self._steps_fitted = 0
        self._slices: deque[Slice] = deque(maxlen=_SLICES_KEPT)
        self._prompt_steps: deque[Timing] = deque(maxlen=_SINGLE_STEPS)
        self._drafts: deque[DraftSample] = deque(maxlen=_SLICES_KEPT)
        self._read_up_to: dict[str, float] = {}

    def observe(self, replicas: Sequence[Replica]) -> None:
        replicas = sorted(replicas, key=lambda each: (not each.lease, each.name))[:_REPLICAS_READ]
        self._read_up_to = {
            each.instance: self._read_up_to.get(each.instance, -math.inf) for each in replicas
        }
        for replica in replicas:
            for steps in _whole_slices(replica.steps_since(self._read_up_to[replica.instance])):
                self.take(replica, steps)
                self._read_up_to[replica.instance] = steps[-1].start

    def measurements(
        self, replicas: Sequence[Replica], estimate: CostModel | None = None
    ) -> Measurements | None:
        """A fleet that has served for less than a slice is measured on what there is."""
        steps = max((each.steps for each in replicas), key=len)[-_SINGLE_STEPS:]
        if not self._slices and steps:
            self.take(replicas[0], steps)
        if not self._slices:
            return None
        timings = list(self._timings)
        prior = Prior.beyond(timings, estimate)
        self._cost = with_noise(
            fit([*timings, *prior.timings], expert_share=expert_share_of(replicas[0].config)), steps
        )
        since = self._slices[-1].start - _DRAFT_SECONDS_KEPT
        drafting = Drafting([each for each in self._drafts if each.start > since])
        return Measurements(
            timings, self._cost, list(self._slices), list(self._prompt_steps), drafting, prior
        )

    def take(self, replica: Replica, steps: Sequence[StepRecord]) -> None:
        """As one slice."""
        if not (new := Timings(steps)).steps:
            return
        fitted = partial(fit, expert_share=expert_share_of(replica.config))
        if self._timings.steps > 2 * self._steps_fitted:
            self._cost, self._steps_fitted = fitted(self._timings), self._timings.steps
        cost = self._cost or fitted(new)
        before = slowness = self._slices[-1].slowness if self._slices else 1.0
        # Only kinds of step that were seen before can tell the machine's speed from the knobs' effect.
        if pairs := new.paired_with(self._timings):
            ratios = [
                now.seconds / then.seconds * cost.seconds(*then.shape) / cost.seconds(*now.shape)
                for now, then in pairs
            ]
            counts = [min(now.count, then.count) for now, then in pairs]
            seen = float(np.percentile(ratios, 50, weights=counts, method="inverted_cdf"))
            # Noise that passed for drift would be built into these kinds, and would then seem to last.
            change, chance = math.log(seen / before), _CHANCE * with_noise(cost, steps).noise
            if (excess := change**2 - chance**2 / sum(counts)) > 0:
                slowness *= math.exp(excess / change)
        self._timings.merge(new, slowness)
        if drafts := DraftSample.of(steps, cost.slowed(slowness)):
            self._drafts.append(drafts)
        self._prompt_steps += (
            Timing(shape, seconds / slowness) for _, shape, seconds in timed(steps) if shape.prefill_tokens
        )
        error = misfit(cost.slowed(before), [now for now, _ in pairs] or new)
        self._slices.append(Slice(replica.name, steps[0].start, slowness, min(1.0, error)))


def _whole_slices(steps: Sequence[StepRecord]) -> Iterator[Sequence[StepRecord]]:
    first = 0
    for index, step in enumerate(steps):
        if step.start >= steps[first].start + SLICE_SECONDS or step.revision != steps[first].revision:
            yield steps[first:index]
            first = index
