"""The control loop: the same on a cluster and under `setpoint up`."""

import asyncio
import time
from collections.abc import Callable

import aiohttp

from setpoint_operator.backend import Backend, StalledError
from setpoint_operator.spec import Spec
from setpoint_operator.status import Status
from setpoint_operator.summary import Stamp, summarise, without_measurements
from setpoint_operator.workloads import Workloads
from setpoint_tuner.controller import SetKnobs, decide, follow_spec
from setpoint_tuner.monitor import Monitor
from setpoint_tuner.observation import Observation

PASS_SECONDS = 2.0
_MEASUREMENT_SECONDS = 5.0


class Reconciler:
    """One for each deployment. It can be rebuilt at any moment from the last saved status."""

    def __init__(
        self,
        backend: Backend,
        session: aiohttp.ClientSession,
        status: Status,
        clock: Callable[[], float] = time.time,
    ) -> None:
        self.status = status
        self._backend = backend
        self._monitor = Monitor(session)
        self._clock = clock
        self._saved_at = 0.0
        self._refusal: str | None = None

    async def reconcile(self, spec: Spec, generation: int) -> None:
        """One pass."""
        policy = spec.policy()
        tuner = follow_spec(self.status.tuning, policy, self._clock())
        try:
            await self._backend.ensure(spec, tuner.knobs)
        except StalledError as error:
            await self.stall(error, generation)
            return
        workloads = await self._backend.workloads()
        observation = await self._observe(workloads)

        def think() -> tuple[Status, list[SetKnobs]]:
            stamp = Stamp(self.status, generation, self._clock())
            state, actions = decide(tuner, observation, stamp.now, policy)
            return summarise(stamp, spec, workloads, observation, state, self._refusal), actions

        status, actions = await asyncio.to_thread(think)  # a search would hold up every other deployment
        await self._save(status)  # first, so that no trial runs unrecorded
        refusals = await asyncio.gather(
            *(self._monitor.set_knobs(each, workloads.admin_token) for each in actions)
        )
        # A refused trial is voided by the tuner. Refused lasting knobs need a person.
        self._refusal = next(
            (why for why, each in zip(refusals, actions, strict=True) if why and not each.lease), None
        )

    async def stall(self, error: StalledError, generation: int) -> None:
        await self._save(
            Stamp(self.status, generation, self._clock()).halted("Stalled", error.reason, str(error))
        )

    async def _observe(self, workloads: Workloads) -> Observation:
        engines = {engine.name: engine.url for engine in workloads.engines}
        gateways = [gateway.url for gateway in workloads.gateways if gateway.url and gateway.ready]
        return await self._monitor.observe(engines, gateways, workloads.admin_token)

    async def _save(self, status: Status) -> None:
        last, now = self.status, self._clock()
        is_due = now - self._saved_at >= _MEASUREMENT_SECONDS
        if status == last or (without_measurements(status) == without_measurements(last) and not is_due):
            return
        await self._backend.save(status)
        self.status, self._saved_at = status, now
        announced = {trial.number for trial in last.tuning.trials} if last.tuning else set()
        for trial in status.tuning.trials if status.tuning else []:
            if trial.number not in announced:
                await self._backend.announce(trial)
