"""The control loop of an LLMGateway: the same on a cluster and under `setpoint up`."""

import time
from collections.abc import Callable
from typing import Protocol

import aiohttp

from setpoint_operator.control.backend import StalledError
from setpoint_operator.control.events import Event, stalls
from setpoint_operator.control.gateway_scaling import next_scaling, scaled
from setpoint_operator.control.gateway_watch import GatewayWatch
from setpoint_operator.control.routes import describe_conflict
from setpoint_operator.control.summary import ConditionWriter, first_locked_out
from setpoint_operator.control.workloads import GatewayWorkloads
from setpoint_operator.spec import SharedGatewaySpec
from setpoint_operator.status import GatewayStatus

_PASS_SECONDS = 1.0


class GatewayBackend(Protocol):
    async def ensure(self, spec: SharedGatewaySpec) -> GatewayWorkloads:
        """Makes gateways exist, routing to the deployments that have joined."""

    async def save(self, status: GatewayStatus) -> None: ...

    async def record(self, event: Event) -> None: ...


class GatewayReconciler:
    interval = _PASS_SECONDS

    def __init__(
        self,
        backend: GatewayBackend,
        session: aiohttp.ClientSession,
        status: GatewayStatus,
        clock: Callable[[], float] = time.time,
    ) -> None:
        self.status = status
        self._backend = backend
        self._gateways = GatewayWatch(session, clock)
        self._clock = clock

    async def reconcile(self, spec: SharedGatewaySpec, generation: int) -> None:
        try:
            workloads = await self._backend.ensure(scaled(spec, spec.tenants, self.status.gateway_scaling))
        except StalledError as error:
            await self.stall(error, generation)
        else:
            writer = ConditionWriter(self.status, generation, self._clock())
            await self._save(
                _summarise(writer, self.status, spec, await self._gateways.with_health(workloads))
            )

    async def stall(self, error: StalledError, generation: int) -> None:
        conditions = ConditionWriter(self.status, generation, self._clock()).health(
            "Stalled", error.reason, str(error)
        )
        await self._save(
            self.status.model_copy(update={"conditions": conditions, "observed_generation": generation})
        )

    async def _save(self, status: GatewayStatus) -> None:
        if status != self.status:
            await self._backend.save(status)
            last, self.status = self.status, status
            for event in stalls(last, status):
                await self._backend.record(event)


def _summarise(
    writer: ConditionWriter, last: GatewayStatus, spec: SharedGatewaySpec, workloads: GatewayWorkloads
) -> GatewayStatus:
    conflicts = [describe_conflict(*each) for each in workloads.claims.items() if len(each[1]) > 1]
    conditions = [
        *writer.health(*_health(workloads, spec.replicas)),
        writer.condition(
            "NamesUnique",
            not conflicts,
            "NameConflict" if conflicts else "NoConflict",
            " ".join(conflicts) or "No two deployments claim one name.",
        ),
        *writer.front_door(len(spec.tenants), workloads),
    ]
    cores = workloads.gateway_health.cores if workloads.can_add_gateways else None
    return GatewayStatus(
        gateway_scaling=next_scaling(last.gateway_scaling, cores, spec, spec.tenants, writer.now),
        observed_generation=writer.generation,
        conditions=conditions,
        ready_replicas=sum(gateway.ready for gateway in workloads.gateways),
        url=workloads.url,
        models={name: claimants[0] for name, claimants in sorted(workloads.claims.items())},
        locked_out_tenants=first_locked_out(workloads.locked_out),
    )


def _health(workloads: GatewayWorkloads, fewest: int) -> tuple[str, str, str]:
    current = [each for each in workloads.gateways if each.is_current]
    failures = (f"{each.name}: {each.problem}" for each in current if each.problem and not each.awaits_node)
    if problem := next(failures, workloads.problem):
        return "Stalled", "WorkloadFailing", problem
    if (route := workloads.route) and route.is_accepted == "False":
        return "Stalled", "RouteRefused", route.message
    ready = sum(each.ready for each in current)
    progress = f"{ready} of {workloads.gateways_wanted} gateways are ready."
    if ready < min(fewest, workloads.gateways_wanted):
        return "Reconciling", "Progressing", progress
    return "Ready", "Serving", progress
