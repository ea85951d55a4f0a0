"""Lets an estimate speak for the sizes of step that an engine hasn't run yet."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import product

import numpy as np

from setpoint_tuner.twin.cost import CostModel, Shape
from setpoint_tuner.twin.fitting import Timing, slowness

_DECODES, _PROMPTS, _CONTEXTS = (4, 16, 64, 256), (0, 512, 2048, 8192), (512, 2048)
_BEYOND = 2  # times the largest that was seen
_DOUBT = 0.15  # the deviation of the logarithm of an estimated step's time, against those that were seen
_ANOTHER_ENGINE = 2  # times the estimate, either way. Eager mode or a shared GPU would do that.


@dataclass(frozen=True)
class Prior:
    timings: Sequence[Timing] = ()  # each counts as one step, so that real ones soon outweigh it

    @classmethod
    def beyond(cls, seen: Sequence[Timing], estimate: CostModel | None) -> "Prior":
        """Scaled to the steps that were seen."""
        if not estimate or not 1 / _ANOTHER_ENGINE < (scale := slowness(estimate, seen)) < _ANOTHER_ENGINE:
            return cls()
        most_decodes = max(each.shape.decodes for each in seen)
        most_prefill = max(each.shape.prefill_tokens for each in seen)
        unseen = (
            shape
            for shape in _shapes()
            if shape.decodes > _BEYOND * most_decodes or shape.prefill_tokens > _BEYOND * most_prefill
        )
        latest = max(each.seen for each in seen)
        return cls([Timing(shape, scale * estimate.seconds(*shape), seen=latest) for shape in unseen])

    def resampled(self, rng: np.random.Generator) -> list[Timing]:
        """Its errors go together: one for steps with prompts, and one for those without."""
        errors = rng.normal(0, _DOUBT, 2).tolist() if self.timings else []
        return [
            Timing(
                each.shape, each.seconds * math.exp(errors[bool(each.shape.prefill_tokens)]), seen=each.seen
            )
            for each in self.timings
        ]


def _shapes() -> Iterator[Shape]:
    for decodes, prompt, context in product(_DECODES, _PROMPTS, _CONTEXTS):
        yield Shape(prompt, decodes, decodes + bool(prompt), prompt * context / 2, decodes * context)
