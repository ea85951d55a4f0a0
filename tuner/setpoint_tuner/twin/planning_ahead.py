"""An engine that plans a step while the one before it runs, and so hears of an arrival one step later."""

from setpoint_engine.core.coasting import CoastingScheduler
from setpoint_engine.core.config import SchedulerConfig
from setpoint_engine.core.knobs import Knobs
from setpoint_engine.core.plan import StepPlan
from setpoint_engine.core.request import Request, Stage


class AheadScheduler(CoastingScheduler):
    def __init__(self, config: SchedulerConfig, knobs: Knobs) -> None:
        super().__init__(config, knobs)
        self._unheard_arrivals: list[Request] = []
        self._has_news = False

    def schedule(self) -> StepPlan:
        if not (self.running and self.config.schedules_ahead):
            self._catch_up()
        plan = super().schedule()
        self._has_news = self._catch_up()
        return plan

    def repeats(self, plan: StepPlan) -> int:
        return 1 if self._has_news else super().repeats(plan)

    def _catch_up(self) -> bool:
        """Whether there was anything to hear."""
        had_news = bool(self._unheard_arrivals)
        while self._unheard_arrivals:
            super()._enqueue(self._unheard_arrivals.pop())
        return had_news

    def _enqueue(self, request: Request) -> None:
        if request.stage is Stage.HELD:
            self._unheard_arrivals.append(request)
        else:
            super()._enqueue(request)
