"""What the loops of an LLMDeployment and an LLMTuner share: their pace, and how a status is saved."""

import asyncio
import time
from collections.abc import Callable
from concurrent.futures import Executor
from typing import TypeVar

from setpoint_operator.control.backend import Journal
from setpoint_operator.control.events import events
from setpoint_operator.control.plan import Plan
from setpoint_operator.control.summary import Stamp, without_measurements
from setpoint_operator.status import Status
from setpoint_tuner.live.advisor import Advisor

Decision = TypeVar("Decision")
PASS_SECONDS = 2.0
_QUIET_PASSES_A_SECOND, _LONGEST_PASS_SECONDS = 30, 6.0


class ControlLoop:
    """It can be rebuilt at any moment from the last saved status."""

    def __init__(
        self,
        journal: Journal,
        status: Status,
        clock: Callable[[], float] = time.time,
        *,
        advisor: Advisor | None = None,
        measurement_seconds: float = 5.0,
        deployments: Callable[[], int] = lambda: 1,
        slow_lane: Executor | None = None,
    ) -> None:
        """A status that differs only in its measurements is saved at most once in `measurement_seconds`.

        `deployments` counts those in this process, which share its time, and its memory for past requests.
        Passes with no trial to guard think in the `slow_lane`, where no guard queues behind them.
        """
        self.status = status
        self._journal = journal
        self._advisor = advisor
        self._clock = clock
        self._measurement_seconds = measurement_seconds
        self._deployments = deployments
        self._slow_lane = slow_lane
        self._saved_at = 0.0

    @property
    def _quiet_interval(self) -> float:
        """With nothing to guard or to scale, it gives way when the operator has many."""
        return min(max(PASS_SECONDS, self._deployments() / _QUIET_PASSES_A_SECOND), _LONGEST_PASS_SECONDS)

    async def _think(self, decide: Callable[[], Decision], *, is_guarding: object) -> Decision:
        lane = None if is_guarding else self._slow_lane
        return await asyncio.get_running_loop().run_in_executor(lane, decide)

    def _stamp(self, generation: int) -> Stamp:
        return Stamp(self.status, generation, self._clock())

    async def _save(self, status: Status, plan: Plan | None = None) -> None:
        last, now = self.status, self._clock()
        is_due = now - self._saved_at >= self._measurement_seconds
        if status == last or (without_measurements(status) == without_measurements(last) and not is_due):
            return
        await self._journal.save(status)
        self.status, self._saved_at = status, now
        for event in events(last, status, plan):
            await self._journal.record(event)
