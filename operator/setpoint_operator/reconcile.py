"""The control loop: the same on a cluster and under `setpoint up`."""

import asyncio
import time
from collections.abc import Callable
from concurrent.futures import Executor
from dataclasses import astuple

import aiohttp

from setpoint_operator.backend import Backend, StalledError
from setpoint_operator.runtimes import policy_of, runtime_of
from setpoint_operator.spec import Spec
from setpoint_operator.status import EngineDefaults, Status
from setpoint_operator.summary import Stamp, counted, summarise, suspended, without_measurements
from setpoint_operator.workloads import Workloads
from setpoint_tuner import autoscaler
from setpoint_tuner.advisor import Advisor
from setpoint_tuner.autoscaler import ScalingState
from setpoint_tuner.controller import SetKnobs, decide, follow_spec
from setpoint_tuner.monitor import Monitor
from setpoint_tuner.observation import Observation
from setpoint_tuner.policy import Mode

PASS_SECONDS = 2.0
_ASLEEP_PASS_SECONDS = 0.5  # at zero replicas, a request waits for the next pass
_QUIET_PASSES_A_SECOND, _LONGEST_PASS_SECONDS = 30, 6.0
_OUTCOMES_IN_ALL, _FEWEST_OUTCOMES = 60_000, 300


class Reconciler:
    """One for each deployment. It can be rebuilt at any moment from the last saved status."""

    def __init__(
        self,
        backend: Backend,
        session: aiohttp.ClientSession,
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
        self._backend = backend
        self._monitor = Monitor(session)
        self._advisor = advisor
        self._clock = clock
        self._measurement_seconds = measurement_seconds
        self._deployments = deployments
        self._slow_lane = slow_lane
        self._saved_at = 0.0
        self._refusal: str | None = None

    @property
    def interval(self) -> float:
        """The seconds from one pass to the next."""
        if scaling := self.status.autoscaling:
            return PASS_SECONDS if scaling.replicas else _ASLEEP_PASS_SECONDS
        ready, tuning = self.status.condition("Ready"), self.status.tuning
        if not (ready and ready.status == "True") or (tuning and tuning.trial):
            return PASS_SECONDS
        # With nothing to guard or to scale, it gives way when the operator has many.
        return min(max(PASS_SECONDS, self._deployments() / _QUIET_PASSES_A_SECOND), _LONGEST_PASS_SECONDS)

    async def reconcile(self, spec: Spec, generation: int) -> None:
        """One pass."""
        if spec.suspend:  # a running trial's lease ends by itself
            workloads = await self._backend.workloads()
            await self._save(suspended(Stamp(self.status, generation, self._clock()), workloads))
            return
        try:
            await self._run(spec, generation)
        except StalledError as error:
            await self.stall(error, generation)

    async def _run(self, spec: Spec, generation: int) -> None:
        policy = policy_of(spec, self.status.engine_defaults)
        tuner = follow_spec(self.status.tuning, policy, self._clock())
        gateway = spec.gateway.resolved(policy, tuner, has_tenants=bool(spec.tenants))
        spec = spec.model_copy(update={"gateway": gateway})
        scaling = None
        if spec.autoscaling:
            scaling = self.status.autoscaling or autoscaler.start(spec.first_replicas, self._clock())
        knobs = tuner.knobs if policy.defaults else None
        await self._backend.ensure(_scaled(spec, scaling), knobs)
        workloads = await self._backend.workloads()
        observation = await self._observe(workloads)
        defaults = _reported_defaults(spec, workloads, observation) or self.status.engine_defaults
        if defaults != self.status.engine_defaults:
            policy = policy_of(spec, defaults)
            tuner = follow_spec(tuner, policy, self._clock())
        share = _OUTCOMES_IN_ALL // max(1, self._deployments())
        self._monitor.forget_all_but(max(share, _FEWEST_OUTCOMES, 2 * policy.slo.requests_needed))

        def think() -> tuple[Status, list[SetKnobs]]:
            stamp = Stamp(self.status, generation, self._clock())
            advice = self._advisor.advise(tuner, observation, policy, stamp.now) if self._advisor else None
            state, actions = decide(tuner, observation, stamp.now, policy, advice=advice)
            scaled = None
            if scaling and spec.autoscaling:
                capacity = state.forecast.trusted_capacity if state.forecast else None
                scaled = autoscaler.scale(
                    scaling, observation, stamp.now, spec.autoscaling.policy(policy.slo), capacity
                )
            status = summarise(
                stamp, _scaled(spec, scaled), workloads, observation, state, self._refusal, scaled
            )
            return status.model_copy(update={"engine_defaults": defaults}), actions

        lane = None if tuner.trial else self._slow_lane
        status, actions = await asyncio.get_running_loop().run_in_executor(lane, think)
        before = self.status.tuning
        await self._save(status)  # first, so that no trial runs unrecorded
        if (
            before
            and before.has_unsaved_knobs
            and policy.mode is not Mode.APPLY
            and before.knobs != tuner.knobs
        ):
            message = f"Leaving Apply dropped promoted knobs that the spec doesn't have: {before.knobs}"
            await self._backend.warn("KnobsDropped", message)
        await self._set_knobs(actions, workloads)
        if scaling and status.autoscaling and status.autoscaling.replicas != scaling.replicas:
            await self._backend.ensure(_scaled(spec, status.autoscaling), knobs)

    async def _set_knobs(self, actions: list[SetKnobs], workloads: Workloads) -> None:
        token = workloads.admin_token
        refusals = await asyncio.gather(*(self._monitor.set_knobs(each, token) for each in actions))
        # A refused trial is voided by the tuner. Refused lasting knobs need a person, unless the engine is
        # being replaced: the edit that set them may also have raised its capacity or memory.
        current = {engine.url for engine in workloads.engines if engine.is_current}
        answers = zip(refusals, actions, strict=True)
        self._refusal = next(
            (why for why, each in answers if why and not each.lease and each.url in current), None
        )

    async def stall(self, error: StalledError, generation: int) -> None:
        status = Stamp(self.status, generation, self._clock()).halted("Stalled", error.reason, str(error))
        await self._save(counted(status, await self._backend.workloads()))

    async def _observe(self, workloads: Workloads) -> Observation:
        engines = {engine.name: engine.url for engine in workloads.engines}
        gateways = [gateway.url for gateway in workloads.gateways if gateway.url and gateway.ready]
        return await self._monitor.observe(engines, gateways, workloads.admin_token)

    async def _save(self, status: Status) -> None:
        last, now = self.status, self._clock()
        is_due = now - self._saved_at >= self._measurement_seconds
        if status == last or (without_measurements(status) == without_measurements(last) and not is_due):
            return
        await self._backend.save(status)
        self.status, self._saved_at = status, now
        announced = {trial.number for trial in last.tuning.trials} if last.tuning else set()
        for trial in status.tuning.trials if status.tuning else []:
            if trial.number not in announced:
                await self._backend.announce(trial)


def _reported_defaults(spec: Spec, workloads: Workloads, observation: Observation) -> EngineDefaults | None:
    """For a runtime that chooses its own, from an engine that was started from this spec."""
    if runtime_of(spec).policy(spec, None).defaults:
        return None
    started = {each.name: (each.config.capacity, each.knobs) for each in observation.replicas}
    started |= {name: (each.capacity, each.knobs) for name, each in observation.fixed.items()}
    current = [started[each.name] for each in workloads.engines if each.is_current and each.name in started]
    # On mixed hardware, the least is what every engine can take.
    choices = (capacity.in_full(knobs.gpu_memory_utilization) for capacity, knobs in current)
    least = min(choices, key=astuple, default=None)
    return EngineDefaults(knobs=least, subject=spec.policy().subject) if least else None


def _scaled(spec: Spec, scaling: ScalingState | None) -> Spec:
    """The autoscaler's count lives in status. The stored spec is Git's, and is never written."""
    return spec.with_replicas(scaling.replicas) if scaling else spec
