"""Runs a resource as Kubernetes objects that it owns, so that deleting it needs no finalizer."""

from collections.abc import Sequence

from setpoint_engine.core.knobs import Knobs
from setpoint_gateway.config import PoolConfig
from setpoint_operator.control.backend import StalledError
from setpoint_operator.control.events import Event
from setpoint_operator.control.routes import joining_of, keys_of, pool_of, shared_config, with_keys
from setpoint_operator.control.workloads import (
    NO_ROLLOUT,
    ExtraEngine,
    GatewayWorkloads,
    Member,
    Rollout,
    Workloads,
)
from setpoint_operator.kube.objects.children import Situation, children, extra_children, gateway_children
from setpoint_operator.kube.objects.common import (
    CANARY,
    CHECK,
    ENGINE,
    GATEWAY,
    KNOBS,
    PROBE,
    WORKLOAD_KINDS,
    Object,
    Owner,
)
from setpoint_operator.kube.objects.engines import Running
from setpoint_operator.kube.objects.exposure import service_url
from setpoint_operator.kube.objects.gateways import config_secret
from setpoint_operator.kube.objects.groups import LONGEST_NAME, wound_down
from setpoint_operator.kube.sync import drift, pods
from setpoint_operator.kube.sync.family import Cluster, Family
from setpoint_operator.kube.sync.incidents import Incidents
from setpoint_operator.kube.sync.joining import claims_at, config_at, joined_pools
from setpoint_operator.spec import SharedGatewaySpec, Spec
from setpoint_operator.spec.names import GATEWAY_KIND, GROUP_KIND
from setpoint_operator.status import ResourceStatus


class OnACluster:
    def __init__(self, cluster: Cluster, owner: Owner) -> None:
        self._cluster, self._family = cluster, Family(cluster, owner)

    async def save(self, status: ResourceStatus) -> None:
        await self._family.save(status)

    async def record(self, event: Event) -> None:
        await self._family.record(event)


class KubeBackend(OnACluster):
    def __init__(self, cluster: Cluster, owner: Owner) -> None:
        super().__init__(cluster, owner)
        self._front = self._family  # whose gateways serve it
        self._pool: PoolConfig | None = None  # while it joins an LLMGateway
        self._keys: str | None = None
        self._incidents = Incidents(cluster)
        self._extra_problem: str | None = None

    async def ensure(self, spec: Spec, knobs: Knobs | None, rollout: Rollout = NO_ROLLOUT) -> None:
        family = self._family
        await self._prepare(spec)
        self._keys = family.keys.version if spec.tenants else None
        if (
            max(spec.nodes, rollout.canary.spec.nodes if rollout.canary else 1) > 1
            and family.owner.name[LONGEST_NAME:]
        ):
            raise StalledError(
                "InvalidSpec", f"with nodes, metadata.name must be at most {LONGEST_NAME} long"
            )
        family.engine_kind = GROUP_KIND if spec.nodes > 1 else "Deployment"
        engines = family.members(ENGINE)
        works = any(not engine.problem for engine in engines)
        deployment = family.deployment(ENGINE) if works else None  # a template that fails isn't kept
        running = Running(deployment, drift.has_edited_template(deployment)) if deployment else None
        settings = family.held("ConfigMap", family.owner.child_name(KNOBS)) or {}
        may_roll = any(not engine.is_current for engine in engines) or rollout.is_replacing
        situation = Situation(
            knobs,
            family.token,
            family.keys,
            running,
            rollout,
            settings.get("data") if may_roll else None,
            self._replaced(spec, engines),
        )
        await family.ensure(
            (spec, situation), lambda: children(family.owner, spec, situation, self._cluster.installation)
        )

    def _replaced(self, spec: Spec, engines: Sequence[Member]) -> Object | None:
        """No controller rolls from one kind to the other, so an old engine stops as each new one is ready."""
        family = self._family
        name, (other,) = family.owner.child_name(ENGINE), set(WORKLOAD_KINDS) - {family.engine_kind}
        if not (old := family.held(other, name)):
            return None
        if not family.held(family.engine_kind, name):  # it may be refused
            return wound_down(old, spec.replicas)
        ready = sum(each.ready and each.is_current for each in engines)
        needed = spec.replicas - spec.rollout.may_stop(spec.replicas) - ready
        return wound_down(old, needed) if needed > 0 else None

    async def ensure_keys(self, spec: Spec) -> None:
        family = self._family
        await self._prepare(spec)
        if held := config_at(self._cluster.mirror, family.owner):
            config = with_keys(held, spec.tenants, family.keys)
            self._keys = keys_of(config)
            if config != held:
                await family.put_in_place([config_secret(family.owner, config)])

    async def ensure_extra(self, extra: ExtraEngine | None) -> None:
        family, self._extra_problem = self._family, None
        try:
            await family.ensure_for_a_probe(
                extra_children(family.owner, extra, self._cluster.installation) if extra else []
            )
        except StalledError as error:
            self._extra_problem = str(error)

    async def _prepare(self, spec: Spec) -> None:
        family = self._front = self._family
        self._pool = None
        if name := spec.gateway.ref:
            gateway = Owner(name, family.owner.namespace, "", kind=GATEWAY_KIND)
            self._front, self._pool = Family(self._cluster, gateway), pool_of(family.owner.name, spec, "")
        await family.read_secrets(spec.tenants, spec.gateway.store)

    async def workloads(self) -> Workloads:
        family, front = self._family, self._front
        gateway, joining = front.deployment(GATEWAY), None
        if self._pool:
            claims = claims_at(self._cluster.mirror, front.owner) if gateway else None
            joining = joining_of(self._pool, front.owner.name, claims)
        incidents = await self._incidents.of(family, front)
        return Workloads(
            url=service_url(front.owner),
            admin_token=family.token,
            engines=family.members(ENGINE),
            gateways=front.members(GATEWAY),
            selector=",".join(f"{key}={value}" for key, value in family.owner.labels(ENGINE).items()),
            problem=family.refusal(ENGINE, GATEWAY),
            locked_out=family.keys.locked_out,
            gateways_wanted=gateway["spec"]["replicas"] if gateway else 1,
            eviction=pods.latest_eviction(incidents, self._cluster.clock()),
            checks=family.members(CHECK),
            canaries=family.members(CANARY),
            candidate_problem=family.refusal(CHECK, CANARY),
            extras=family.members(PROBE),
            extra_problem=self._extra_problem or family.refusal(PROBE),
            joining=joining,
            incidents=incidents,
            route=family.route,
            keys=self._keys,
            can_add_gateways=front is family,
        )


class KubeGatewayBackend(OnACluster):
    async def ensure(self, spec: SharedGatewaySpec) -> GatewayWorkloads:
        family, mirror = self._family, self._cluster.mirror
        await family.read_secrets(spec.tenants, spec.store)
        pools, claims = joined_pools(mirror, family.owner), claims_at(mirror, family.owner)
        config = shared_config(pools, claims, spec, family.keys, spec.replicas)
        await family.ensure(
            (spec, config),
            lambda: gateway_children(family.owner, spec, config, family.token, self._cluster.installation),
        )
        return GatewayWorkloads(
            url=service_url(family.owner),
            admin_token=family.token,
            keys=keys_of(config),
            route=family.route,
            gateways=family.members(GATEWAY),
            gateways_wanted=spec.replicas,
            claims=claims,
            locked_out=family.keys.locked_out,
            problem=family.refusal(GATEWAY),
            can_add_gateways=True,
        )
