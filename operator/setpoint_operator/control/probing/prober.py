"""Runs the probe that the status says is running, beside the control loop's passes, and no other."""

import asyncio
import logging

import aiohttp

from setpoint_operator.control.plan import Plan
from setpoint_operator.control.probing.run import Brief, ProbeRun
from setpoint_operator.control.probing.wishes import wishes_of
from setpoint_operator.control.workloads import ExtraEngine, Workloads
from setpoint_tuner.assessment import Assessment
from setpoint_tuner.live.advisor import Advisor
from setpoint_tuner.probing.loan import ProbeError
from setpoint_tuner.probing.sample import TrafficSample
from setpoint_tuner.probing.schedule import Failure, News
from setpoint_tuner.probing.state import Measurement, RunningProbe
from setpoint_tuner.twin.window import latest_window

logger = logging.getLogger(__name__)


class Prober:
    def __init__(self, session: aiohttp.ClientSession, advisor: Advisor | None) -> None:
        self._session, self._advisor = session, advisor
        self._running: tuple[ProbeRun, asyncio.Task[Measurement | Failure]] | None = None

    @property
    def extra(self) -> ExtraEngine | None:
        return self._running[0].extra if self._running else None

    def news(self, plan: Plan, workloads: Workloads) -> News | None:
        if not self._running:
            return None
        run, task = self._running
        run.workloads, then, now = workloads, run.brief.wishes, wishes_of(plan, None)
        if then.about != now.about or then.alternatives != now.alternatives:
            return Failure("the spec changed")
        return task.result() if task.done() else run.progress

    def start(self, running: RunningProbe, plan: Plan, seen: Assessment, workloads: Workloads) -> None:
        window = latest_window(seen.observation.requests, len(seen.observation.replicas))
        assert window  # or it wouldn't have been started
        advisor = self._advisor
        question = advisor.question(plan.tuner, seen, plan.policy) if advisor else None
        brief = Brief(running, plan, wishes_of(plan, None), TrafficSample.of(window), question)
        run = ProbeRun(brief, workloads, self._session, advisor.pool if advisor else None)
        self._running = run, asyncio.create_task(_to_its_end(run))

    async def stop(self) -> None:
        """Its requests are dropped, and its replica is given back."""
        if self._running:
            (_, task), self._running = self._running, None
            task.cancel()
            await asyncio.wait([task])


async def _to_its_end(run: ProbeRun) -> Measurement | Failure:
    try:
        return await run.run()
    except ProbeError as error:
        return Failure(str(error))
    except Exception as error:  # a fault of a probe's must not stop the control loop
        logger.exception("A probe failed")
        return Failure(f"it failed with {error!r}")
