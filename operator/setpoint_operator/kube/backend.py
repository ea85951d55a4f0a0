"""Runs a deployment as Kubernetes objects that its resource owns, so that deleting it needs no finalizer."""

from setpoint_engine.core.knobs import Knobs
from setpoint_gateway.config import PoolConfig
from setpoint_operator.kube import pods
from setpoint_operator.kube.children import Situation, children
from setpoint_operator.kube.exposure import service_url
from setpoint_operator.kube.family import Cluster, Family
from setpoint_operator.kube.joining import claims_at
from setpoint_operator.kube.objects import CANARY, CHECK, ENGINE, GATEWAY, KNOBS, Owner
from setpoint_operator.routes import joining_of, pool_of
from setpoint_operator.spec import GATEWAY_KIND, Spec
from setpoint_operator.status import Status
from setpoint_operator.summary import account_of
from setpoint_operator.workloads import NO_ROLLOUT, Rollout, Workloads
from setpoint_tuner.state import FinishedTrial, Result


class KubeBackend:
    def __init__(self, cluster: Cluster, owner: Owner, status: Status) -> None:
        self._cluster = cluster
        self._family = self._front = Family(cluster, owner, status)  # the second has its gateways
        self._pool: PoolConfig | None = None  # while it joins an LLMGateway
        self._scaling = status.autoscaling

    async def ensure(self, spec: Spec, knobs: Knobs | None, rollout: Rollout = NO_ROLLOUT) -> None:
        family = self._front = self._family
        self._pool = None
        if name := spec.gateway.ref:
            gateway = Owner(name, family.owner.namespace, "", kind=GATEWAY_KIND)
            self._front, self._pool = (
                Family(self._cluster, gateway, Status()),
                pool_of(family.owner.name, spec, ""),
            )
        await family.read_secrets(spec.tenants)
        engines = family.members(ENGINE)
        works = any(not engine.problem for engine in engines)
        running = family.deployment(ENGINE) if works else None  # a default image that fails isn't kept
        settings = family.held("ConfigMap", family.owner.child_name(KNOBS)) or {}
        may_roll = any(not engine.is_current for engine in engines) or rollout.is_replacing
        situation = Situation(
            knobs, family.token, family.keys, running, rollout, settings.get("data") if may_roll else None
        )
        await family.ensure(
            (spec, situation), lambda: children(family.owner, spec, situation, self._cluster.installation)
        )

    async def workloads(self) -> Workloads:
        family, front = self._family, self._front
        gateway, joining = front.deployment(GATEWAY), None
        if self._pool:
            claims = claims_at(self._cluster.mirror, front.owner) if gateway else None
            joining = joining_of(self._pool, front.owner.name, claims)
        return Workloads(
            url=service_url(front.owner),
            admin_token=family.token,
            engines=family.members(ENGINE),
            gateways=front.members(GATEWAY),
            selector=",".join(f"{key}={value}" for key, value in family.owner.labels(ENGINE).items()),
            problem=family.refusal(ENGINE, GATEWAY),
            locked_out=family.keys.locked_out,
            gateways_wanted=gateway["spec"]["replicas"] if gateway else 1,
            eviction=pods.latest_eviction(
                [*family.pods(ENGINE), *front.pods(GATEWAY)], self._cluster.clock()
            ),
            checks=family.members(CHECK),
            canaries=family.members(CANARY),
            candidate_problem=family.refusal(CHECK, CANARY),
            joining=joining,
        )

    async def save(self, status: Status) -> None:
        await self._family.save(status)
        last, self._scaling = self._scaling, status.autoscaling
        if last and self._scaling and self._scaling.replicas != last.replicas:
            await self.note("Scaled", f"To {self._scaling.replicas}. {self._scaling.reason}")

    async def announce(self, trial: FinishedTrial) -> None:
        is_warning = trial.result in (Result.CRASHED, Result.ROLLED_BACK)
        await self._family.record(f"Trial{trial.result}", account_of(trial), is_warning=is_warning)

    async def note(self, reason: str, message: str) -> None:
        await self._family.record(reason, message)

    async def warn(self, reason: str, message: str) -> None:
        await self._family.record(reason, message, is_warning=True)
