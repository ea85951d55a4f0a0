"""A deployment's control loop. Each pass ensures, observes, decides, saves, and only then sets knobs."""

import time
from collections.abc import Callable, Sequence
from typing import Any

import aiohttp

from setpoint_operator.control.backend import Backend, StalledError
from setpoint_operator.control.decision import next_status
from setpoint_operator.control.events import UNREADABLE, loss
from setpoint_operator.control.gateway_scaling import scaled
from setpoint_operator.control.gateway_watch import GatewayWatch
from setpoint_operator.control.loop import PASS_SECONDS, ControlLoop
from setpoint_operator.control.observer import Observer
from setpoint_operator.control.plan import Plan, plan_pass
from setpoint_operator.control.probing.prober import Prober
from setpoint_operator.control.rollout.revisions import digest_of_spec
from setpoint_operator.control.summary import counted, suspended
from setpoint_operator.control.workloads import Workloads
from setpoint_operator.spec import Spec
from setpoint_operator.status import Status
from setpoint_operator.status.salvage import has_lost_its_rollout
from setpoint_tuner.assessment import Assessment
from setpoint_tuner.probing.schedule import ProbeRequest, Progress
from setpoint_tuner.probing.state import RunningProbe

_ASLEEP_PASS_SECONDS = 0.5  # at zero replicas, a request waits for the next pass
_HOLD = "Its stable revision was lost, and the spec may be one that was rolled back. Edit the spec to go on."


class Reconciler(ControlLoop):
    def __init__(
        self,
        backend: Backend,
        session: aiohttp.ClientSession,
        status: Status,
        clock: Callable[[], float] = time.time,
        *,
        lost: Sequence[str] = (),
        **settings: Any,
    ) -> None:
        """`lost` are the fields of the saved status that couldn't be read."""
        super().__init__(backend, status, clock, **settings)
        self.probe_request: ProbeRequest | None = None
        self._backend = backend
        self._observer = Observer(session, self._deployments)
        self._gateways = GatewayWatch(session, clock)
        self._prober = Prober(session, self._advisor)
        self._lost = lost
        self._planned: tuple[Spec, Status, Plan] | None = None

    @property
    def interval(self) -> float:
        """The seconds from one pass to the next."""
        if scaling := self.status.autoscaling:
            return PASS_SECONDS if scaling.replicas else _ASLEEP_PASS_SECONDS
        ready, tuning = self.status.condition("Ready"), self.status.tuning
        if not (ready and ready.status == "True") or (tuning and tuning.trial) or _probe_in(self.status):
            return PASS_SECONDS
        return self._quiet_interval

    async def reconcile(self, spec: Spec, generation: int) -> None:
        """One pass."""
        if self._lost:
            await self._tell_of_loss(spec)
        try:
            if spec.suspend:  # a running trial's lease ends by itself
                await self._backend.ensure_keys(spec)
                await self._drop_probe()
                await self._save(suspended(self._stamp(generation), spec, await self._workloads()))
            elif self.status.awaits_edit_of and self.status.awaits_edit_of == digest_of_spec(spec):
                await self._backend.ensure_keys(spec)
                await self.stall(StalledError(UNREADABLE, _HOLD), generation)
            else:
                await self._run(spec, generation)
        except StalledError as error:
            await self.stall(error, generation)

    async def stall(self, error: StalledError, generation: int) -> None:
        await self._drop_probe()
        status = self._stamp(generation).halted("Stalled", error.reason, str(error))
        await self._save(counted(status, self.status, await self._backend.workloads()))

    async def close(self) -> None:
        await self._prober.stop()

    async def _drop_probe(self) -> None:
        await self._prober.stop()
        await self._backend.ensure_extra(None)

    async def _tell_of_loss(self, spec: Spec) -> None:
        if has_lost_its_rollout(self._lost):
            self.status = self.status.model_copy(update={"awaits_edit_of": digest_of_spec(spec)})
        await self._backend.save(self.status)
        await self._backend.record(loss(self._lost))
        self._lost = ()

    async def _workloads(self) -> Workloads:
        return await self._gateways.with_health(await self._backend.workloads())

    async def _ensure(self, plan: Plan) -> None:
        spec = plan.stable
        if (front := scaled(spec.gateway, spec.tenants, self.status.gateway_scaling)) is not spec.gateway:
            spec = spec.model_copy(update={"gateway": front})
        await self._backend.ensure(spec, plan.knobs, plan.rollout)

    async def _run(self, spec: Spec, generation: int) -> None:
        ensured = plan = self._plan(spec, self.status)
        await self._ensure(plan)
        await self._backend.ensure_extra(self._prober.extra)
        workloads = await self._workloads()
        seen = await self._observer.observe(plan, workloads, self.status.adapters or [])
        if seen.defaults not in (None, self.status.engine_defaults):  # they bound the knobs
            plan = self._plan(spec, self.status.model_copy(update={"engine_defaults": seen.defaults}))

        last_probe, request, news = (
            _probe_in(self.status),
            self.probe_request,
            self._prober.news(plan, workloads),
        )
        status, actions = await self._think(
            lambda: next_status(self._stamp(generation), plan, seen, self._advisor, request, news),
            is_guarding=plan.tuner.trial or plan.rollout.canary or last_probe,
        )
        has_probe_ended = last_probe and not _probe_in(status)
        if has_probe_ended and isinstance(news, Progress):  # users need the replica, even if the save fails
            await self._drop_probe()
        await self._save(status, plan)  # first, so that no trial runs unrecorded
        if has_probe_ended:
            await self._drop_probe()
        await self._observer.set_knobs(actions, workloads)
        if not last_probe and (probe := _probe_in(status)):
            now = self._plan(spec, status)
            assessment = Assessment.of(status.tuning, seen.stable, now.policy.slo, self._clock())
            self._prober.start(probe, now, assessment, workloads)

        # Neither a request that waits for an engine nor a harmful canary is left until the next pass.
        following = self._plan(spec, self.status)
        if (following.stable, following.rollout) != (ensured.stable, ensured.rollout):
            await self._ensure(following)

    def _plan(self, spec: Spec, status: Status) -> Plan:
        """The one that ends a pass also starts the next, unless the spec has changed."""
        if not (self._planned and self._planned[0] is spec and self._planned[1] is status):
            self._planned = spec, status, plan_pass(spec, status, self._clock())
        return self._planned[2]


def _probe_in(status: Status) -> RunningProbe | None:
    return status.tuning.probes.running if status.tuning and status.tuning.probes else None
