"""What a probe does with an engine that is lent to it: find it knobs, and measure settings."""

import asyncio
import logging
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from statistics import fmean
from typing import TypeVar

from setpoint_engine.core.knobs import Knobs
from setpoint_tuner.deciding.promotion import Question, find
from setpoint_tuner.live.pool import Pool
from setpoint_tuner.load.capacity import burst_rate
from setpoint_tuner.load.run import send_all
from setpoint_tuner.load.script import Script
from setpoint_tuner.policy import Mode, Policy
from setpoint_tuner.probing.comparison import BURST_REQUESTS, Comparison, Entry
from setpoint_tuner.probing.loan import Loan
from setpoint_tuner.probing.sample import TrafficSample
from setpoint_tuner.probing.schedule import without_drafts
from setpoint_tuner.slo import Slo
from setpoint_tuner.state import TunerState
from setpoint_tuner.twin.calibration import Calibration
from setpoint_tuner.twin.worlds import capacities

logger = logging.getLogger(__name__)

Answer = TypeVar("Answer")
_EXERCISE_SECONDS = 15
_SEARCHES, _WORLDS = 3, 4  # each search reaches only so far from the steps that it has seen
_TWIN_SECONDS = 300


@dataclass(frozen=True)
class Probe:
    traffic: TrafficSample
    slo: Slo
    seconds: float  # for each setting
    seed: int
    pool: Pool | None
    tell: Callable[[str], None]

    async def comparison(self, settings: Mapping[str, Knobs], question: Question | None) -> Comparison:
        settings = {name: without_drafts(knobs) for name, knobs in settings.items()}
        predicted = await self._predicted(question, list(settings.values()))
        entries = [
            Entry(name, knobs, expected, self._script())
            for (name, knobs), expected in zip(settings.items(), predicted, strict=True)
        ]
        return Comparison(entries, self.traffic.lengths.output_tokens, self.slo, self.seconds, self.tell)

    async def tune(self, loan: Loan, policy: Policy) -> tuple[Knobs, Question | None]:
        """For an engine that no user has been on, by a twin that is fitted to the probe's own steps."""
        knobs, rate, question = without_drafts(policy.start), None, None
        calibration, script, client = Calibration(), self._script(), loan.client()
        for _ in range(_SEARCHES):
            loan.steps = []
            await loan.set_knobs(knobs)
            if rate:
                await send_all(
                    client, script.take(max(BURST_REQUESTS, round(rate * _EXERCISE_SECONDS)), rate)
                )
            else:
                await burst_rate(client, script, BURST_REQUESTS)
            replica, loan.steps = await loan.as_replica(), None
            calibration.take(replica, replica.steps)
            if not (measured := calibration.measurements([replica])):
                break
            asked = replace(policy, mode=Mode.APPLY)
            question = Question(
                replica.config, asked, TunerState(knobs=knobs), self.traffic.for_twin, measured, time.time()
            )
            found = None if policy.mode is Mode.DISABLED else await self._ask(partial(find, question))
            if not (found and found.candidate and found.prediction):
                break
            knobs, rate = (
                without_drafts(found.candidate),
                found.prediction.capacity / self.traffic.lengths.output_tokens,
            )
        return knobs, question

    def _script(self) -> Script:
        return Script(self.traffic.workload, self.seed)

    async def _predicted(
        self, question: Question | None, settings: Sequence[Knobs]
    ) -> Sequence[float | None]:
        if not question:
            return [None] * len(settings)
        alone = replace(question, traffic=self.traffic.for_twin, replicas=1, stretches=())
        return await self._ask(partial(_capacities, alone, settings)) or [None] * len(settings)

    async def _ask(self, job: Callable[[], Answer]) -> Answer | None:
        """A probe can do without the twin."""
        if not self.pool:
            return None
        try:
            async with asyncio.timeout(_TWIN_SECONDS):
                return await asyncio.wrap_future(self.pool.submit(job))
        except Exception as error:
            logger.warning("The twin didn't answer a probe: %r", error)
            return None


def _capacities(question: Question, settings: Sequence[Knobs]) -> list[float]:
    worlds = question.twin.worlds(_WORLDS, question.policy.slo, question.seed)
    return [fmean(capacities(worlds, knobs)) for knobs in settings]
