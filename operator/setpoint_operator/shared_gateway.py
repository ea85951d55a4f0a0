"""The control loop of an LLMGateway: the same on a cluster and under `setpoint up`."""

import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol

from setpoint_operator.backend import StalledError
from setpoint_operator.routes import Claims, describe_conflict
from setpoint_operator.spec import SharedGatewaySpec
from setpoint_operator.status import GatewayStatus
from setpoint_operator.summary import ConditionWriter, first_locked_out, tenancy
from setpoint_operator.workloads import Member

_PASS_SECONDS = 1.0


@dataclass(frozen=True)
class GatewayWorkloads:
    url: str
    gateways: Sequence[Member]
    gateways_wanted: int
    claims: Claims
    locked_out: Mapping[str, str]
    problem: str | None = None  # why members can't even be created


class GatewayBackend(Protocol):
    async def ensure(self, spec: SharedGatewaySpec) -> GatewayWorkloads:
        """Makes gateways exist, routing to the deployments that have joined."""

    async def save(self, status: GatewayStatus) -> None: ...


class GatewayReconciler:
    interval = _PASS_SECONDS

    def __init__(
        self, backend: GatewayBackend, status: GatewayStatus, clock: Callable[[], float] = time.time
    ) -> None:
        self.status = status
        self._backend = backend
        self._clock = clock

    async def reconcile(self, spec: SharedGatewaySpec, generation: int) -> None:
        try:
            workloads = await self._backend.ensure(spec)
        except StalledError as error:
            await self.stall(error, generation)
        else:
            await self._save(
                _summarise(ConditionWriter(self.status, generation, self._clock()), spec, workloads)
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
            self.status = status


def _summarise(
    writer: ConditionWriter, spec: SharedGatewaySpec, workloads: GatewayWorkloads
) -> GatewayStatus:
    conflicts = [describe_conflict(*each) for each in workloads.claims.items() if len(each[1]) > 1]
    conditions = [
        *writer.health(*_health(workloads)),
        writer.condition(
            "NamesUnique",
            not conflicts,
            "NameConflict" if conflicts else "NoConflict",
            " ".join(conflicts) or "No two deployments claim one name.",
        ),
    ]
    if spec.tenants:
        conditions.append(writer.condition("TenantsReady", *tenancy(len(spec.tenants), workloads.locked_out)))
    return GatewayStatus(
        observed_generation=writer.generation,
        conditions=conditions,
        ready_replicas=sum(gateway.ready for gateway in workloads.gateways),
        url=workloads.url,
        models={name: claimants[0] for name, claimants in sorted(workloads.claims.items())},
        locked_out_tenants=first_locked_out(workloads.locked_out),
    )


def _health(workloads: GatewayWorkloads) -> tuple[str, str, str]:
    current = [each for each in workloads.gateways if each.is_current]
    failures = (f"{each.name}: {each.problem}" for each in current if each.problem and not each.awaits_node)
    if problem := next(failures, workloads.problem):
        return "Stalled", "WorkloadFailing", problem
    ready = sum(each.ready for each in current)
    progress = f"{ready} of {workloads.gateways_wanted} gateways are ready."
    if ready < workloads.gateways_wanted:
        return "Reconciling", "Progressing", progress
    return "Ready", "Serving", progress
