"""Keeps a cost model fitted to a deployment's engines, and keeps track of how wrong it is."""

import math
from collections.abc import Sequence

from setpoint_engine.core.records import StepRecord
from setpoint_tuner.observation import Replica
from setpoint_tuner.state import ActiveTrial
from setpoint_tuner.twin.cost import CostModel
from setpoint_tuner.twin.fitting import Kind, Timing, Timings, fit, misfit, slowness, with_noise

_FEWEST_STEPS = 30
_STEPS_FOR_NOISE = 1000
_OTHER_HARDWARE = 1.6  # so much slower or faster, and what was measured before no longer applies
_DRIFT = 1.05


class Calibration:
    def __init__(self) -> None:
        self.since = -math.inf  # when the engines last changed speed
        self._all, self._unfitted = Timings(), Timings()
        self._on_trial, self._beside_trial = Timings(), Timings()
        self._trial_number = 0
        self._read_up_to: dict[str, float] = {}
        self._cost: CostModel | None = None
        self._fitted: frozenset[Kind] = frozenset()
        self._error = 0.0

    @property
    def timings(self) -> list[Timing]:
        return list(self._all)

    @property
    def is_ready(self) -> bool:
        return self._all.steps >= _FEWEST_STEPS

    def observe(self, replicas: Sequence[Replica], trial: ActiveTrial | None) -> None:
        if trial and trial.number != self._trial_number:
            before = [step for replica in replicas for step in replica.steps if step.start < trial.started]
            self._on_trial, self._beside_trial = Timings(), Timings(before[-_STEPS_FOR_NOISE:])
            self._trial_number = trial.number
        read_up_to = {}
        for replica in replicas:
            steps = replica.steps_since(self._read_up_to.get(replica.instance, -math.inf))
            if replica.steps:
                read_up_to[replica.instance] = replica.steps[-1].start
            new = Timings(steps)
            self._all.merge(new)
            self._unfitted.merge(new)
            if trial:
                self._sort_into_arms(steps, trial, is_tried=replica.name == trial.replica)
        self._read_up_to = read_up_to

    def _sort_into_arms(self, steps: Sequence[StepRecord], trial: ActiveTrial, *, is_tried: bool) -> None:
        """By time, because after a restart they come all at once."""
        end = trial.showing.ended if trial.showing and trial.showing.in_control else math.inf
        during = [step for step in steps if step.start >= trial.started]
        self._on_trial.merge(Timings([step for step in during if is_tried and step.start < end]))
        self._beside_trial.merge(Timings([step for step in during if not is_tried or step.start >= end]))

    def refit(self, replicas: Sequence[Replica]) -> tuple[CostModel, float]:
        """The model, and its error: that of the last one, on the steps since, in shapes that it had seen."""
        last, fresh = self._cost, self._unfitted
        if last and fresh.steps < _FEWEST_STEPS:
            return last, self._error
        familiar = fresh.like(self._fitted) if last else []
        if last and familiar and not 1 / _OTHER_HARDWARE < slowness(last, familiar) < _OTHER_HARDWARE:
            self._all, self.since, last = fresh, min(each.seen for each in fresh), None
        cost = with_noise(fit(self._all), max((each.steps for each in replicas), key=len)[-_STEPS_FOR_NOISE:])
        self._error = misfit(last, familiar) if last and familiar else misfit(cost, fresh)
        self._cost, self._fitted, self._unfitted = cost, self._all.kinds, Timings()
        return cost, self._error

    def slowness_against(self, cost: CostModel) -> float:
        """How much longer steps now take than an earlier model gave them."""
        if self._cost is None:
            return 1.0
        weights = [(each.count, each.shape) for each in self._all]
        now, then = (
            sum(count * model.seconds(*shape) for count, shape in weights) for model in (self._cost, cost)
        )
        return now / then

    def unexplained_slowness(self, cost: CostModel) -> float | None:
        """How much slower a trial's steps were than those around them, beyond what shapes explain."""
        if not (self._on_trial.steps and self._beside_trial.steps):
            return None
        return max(1.0, slowness(cost, self._on_trial) / slowness(cost, self._beside_trial) / _DRIFT)
