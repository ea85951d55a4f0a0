"""What a run of step records says about the knobs that it ran under."""

from collections.abc import Sequence
from functools import cached_property
from operator import attrgetter

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import nnls

from setpoint_engine.core.knobs import Knob
from setpoint_engine.core.records import StepRecord
from setpoint_tuner.observation import Outcome
from setpoint_tuner.state import Estimate

Floats = NDArray[np.float64]

_FEWEST_STEPS, _FEWEST_BUSY_SECONDS, _LONGEST_WAIT_SECONDS = 30, 6.0, 30.0
_SLICES = 6
_SMALLEST_STEPS, _FEW_TOKENS = 60, 3
# Slices of one window can't see the machine's speed drift between two windows.
_DRIFT = 0.03

# Of `backlog_growth`.
CREEPING, RUNAWAY = 1.1, 1.5


class StepWindow:
    def __init__(self, steps: Sequence[StepRecord]) -> None:
        self._steps = steps
        self._columns: dict[str, Floats] = {}
        self._seconds = self._column("seconds")
        self._decodes = self._column("decodes")
        self._prefill = self._column("prefill_tokens")
        self._recomputed = self._column("recomputed_tokens")
        self._sampled = self._column("sampled")

    @property
    def is_enough(self) -> bool:
        if len(self._steps) < _SLICES or not self._sampled.any():
            return False
        if len(self._steps) < _FEWEST_STEPS:
            return self.busy_seconds >= _LONGEST_WAIT_SECONDS
        return self.busy_seconds >= _FEWEST_BUSY_SECONDS or self._span >= _LONGEST_WAIT_SECONDS

    def is_stale(self, now: float) -> bool:
        last = self._steps[-1]
        return now - (last.start + last.seconds) > _LONGEST_WAIT_SECONDS

    def backlog_growth(self, outcomes: Sequence[Outcome]) -> float:
        """As a ratio of open requests, whether they run or wait, in the engine or in the gateway."""
        if not self.queue_stands:
            return 1.0
        starts = self._column("start")
        arrived = np.sort([each.arrival for each in outcomes]).searchsorted(starts)
        ended = np.sort([each.end for each in outcomes if each.end]).searchsorted(starts)
        first, _, last = np.array_split(arrived - ended, 3)
        return float(last.mean() / (first.mean() + 2))

    @property
    def tokens_per_second(self) -> float:
        return float(self._sampled.sum()) / self._span if self._steps else 0.0

    @property
    def busy_seconds(self) -> float:
        return float(self._seconds.sum())

    @property
    def gaps(self) -> int:
        return int(self._decodes.sum())

    @property
    def prefill_tokens(self) -> int:
        """Work that preemption made the engine do twice earns nothing."""
        return int((self._prefill - self._recomputed).sum())

    @property
    def prefill_per_token(self) -> float:
        return self.prefill_tokens / float(self._sampled.sum())

    @property
    def recomputed_share(self) -> float:
        return float(self._recomputed.sum() / (self._prefill + self._decodes).sum())

    @property
    def queued_share(self) -> float:
        """Of the time that passed, busy or not."""
        return float(self._seconds[self._column("waiting") > 0].sum()) / self._span

    @property
    def queue_stands(self) -> bool:
        return self.queued_share >= 0.5

    def least_gap(self, percentile: float) -> float:
        """What the smallest steps take. If even those are large, what a few tokens would at their rate."""
        tokens = self._prefill + self._decodes
        smallest = np.argsort(tokens, kind="stable")[:_SMALLEST_STEPS]
        scaled = self._seconds[smallest] * np.minimum(1, _FEW_TOKENS / tokens[smallest])
        return float(np.percentile(scaled, percentile))

    def gaps_over(self, seconds: float) -> int:
        return int(self._decodes[self._seconds > seconds].sum())

    def held_share(self, knob: Knob) -> float:
        return sum(step.seconds for step in self._steps if knob in step.held_by) / self.busy_seconds

    def peak(self, field: str) -> int:
        return int(self._column(field).max(initial=0))

    def throughput(self, prefill_per_token: float) -> Estimate:
        """Output tokens a busy second, had the window seen this much prompt for each output token.

        A window that happens to hold more prompts yields fewer tokens under any knobs. Charging for the
        difference, at the window's own price of a prompt token, makes two windows comparable.
        """
        surplus = self._prefill - self._recomputed - prefill_per_token * self._sampled
        seconds = self._seconds - self._prefill_token_seconds * surplus
        value = self._sampled.sum() / max(seconds.sum(), self.busy_seconds / 10)
        # The error of a ratio, from how far each slice strays from it.
        strays = [part.sum() for part in np.array_split(self._sampled - value * seconds, _SLICES)]
        error = np.std(strays, ddof=1) * np.sqrt(_SLICES) / self._sampled.sum()
        return Estimate(value=float(value), error=float(np.hypot(error, _DRIFT)))

    def gap(self, percentile: float) -> Estimate:
        """Each decode in a step waits as long as the step takes."""
        if not self.gaps:
            return Estimate(value=self.least_gap(0), error=_DRIFT)
        value = np.percentile(self._seconds, percentile, weights=self._decodes, method="inverted_cdf")
        return Estimate(value=float(value), error=_DRIFT)

    def tokens_within(self, seconds: float) -> float:
        """About how many tokens a step can take and still end in time."""
        tokens, floor = self._prefill + self._decodes, self.least_gap(0)
        slow = self._seconds > seconds
        if not slow.any():
            slow = tokens == tokens.max()
        fitting = tokens[slow] * (seconds - floor) / np.maximum(self._seconds[slow] - floor, 1e-6)
        # Weighted by size, so that a small step that the machine delayed doesn't set the figure.
        return max(1.0, float(np.percentile(fitting, 25, weights=tokens[slow], method="inverted_cdf")))

    @cached_property
    def _prefill_token_seconds(self) -> float:
        costs, _ = nnls(
            np.column_stack([np.ones(len(self._steps)), self._decodes, self._prefill]), self._seconds
        )
        return float(costs[2])

    @property
    def _span(self) -> float:
        return self._steps[-1].start + self._steps[-1].seconds - self._steps[0].start

    def _column(self, field: str) -> Floats:
        if field not in self._columns:
            self._columns[field] = np.fromiter(
                map(attrgetter(field), self._steps), np.float64, len(self._steps)
            )
        return self._columns[field]
