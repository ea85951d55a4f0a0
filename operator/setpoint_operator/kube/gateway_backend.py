"""Runs an LLMGateway as Kubernetes objects that it owns."""

from setpoint_operator.kube.children import gateway_children
from setpoint_operator.kube.exposure import service_url
from setpoint_operator.kube.family import Cluster, Family
from setpoint_operator.kube.joining import claims_at, joined_pools
from setpoint_operator.kube.objects import GATEWAY, Owner
from setpoint_operator.routes import shared_config
from setpoint_operator.shared_gateway import GatewayWorkloads
from setpoint_operator.spec import SharedGatewaySpec
from setpoint_operator.status import GatewayStatus


class KubeGatewayBackend:
    def __init__(self, cluster: Cluster, owner: Owner, status: GatewayStatus) -> None:
        self._cluster = cluster
        self._family = Family(cluster, owner, status)

    async def ensure(self, spec: SharedGatewaySpec) -> GatewayWorkloads:
        family, mirror = self._family, self._cluster.mirror
        await family.read_secrets(spec.tenants)
        pools, claims = joined_pools(mirror, family.owner), claims_at(mirror, family.owner)
        config = shared_config(pools, claims, spec, family.keys, spec.replicas)
        await family.ensure(
            (spec, config),
            lambda: gateway_children(family.owner, spec, config, family.token, self._cluster.installation),
        )
        return GatewayWorkloads(
            url=service_url(family.owner),
            gateways=family.members(GATEWAY),
            gateways_wanted=spec.replicas,
            claims=claims,
            locked_out=family.keys.locked_out,
            problem=family.refusal(GATEWAY),
        )

    async def save(self, status: GatewayStatus) -> None:
        await self._family.save(status)
