"""What gateways are told: each deployment's pool, and who gets a name that two of them claim. Pure."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from setpoint_gateway.config import GatewayConfig, PoolConfig, Targets, TenantConfig, Waking, keys_version
from setpoint_operator.runtimes import runtime_of
from setpoint_operator.spec import SharedGatewaySpec, Spec
from setpoint_operator.spec.gateway import Shedding
from setpoint_operator.spec.tenancy import TenantKeys, TenantSpec
from setpoint_operator.spec.units import seconds
from setpoint_tuner.slo import Target

Claims = Mapping[str, Sequence[str]]  # the deployments that ask for each name, the one that has it first


@dataclass(frozen=True)
class Joining:
    """How a deployment stands with the LLMGateway that it names."""

    is_joined: bool
    reason: str
    message: str
    has_lost_its_model: bool = False


def pool_of(name: str, spec: Spec, admin_token: str) -> PoolConfig:
    """All but where the engines are, which the back end adds."""
    targets = {} if spec.gateway.shedding is Shedding.NEVER else spec.slo.as_slo().targets
    waking = None
    if spec.autoscaling and not spec.autoscaling.min_replicas:
        waking = Waking(hold_seconds=seconds(spec.autoscaling.wake_timeout), model=spec.served_name)
    return PoolConfig(
        name=name,
        admin_token=admin_token,
        model=spec.served_name,
        adapters=[adapter.name for adapter in spec.adapters or ()],
        targets=Targets(
            time_to_first_token=targets.get(Target.FIRST_TOKEN), latency=targets.get(Target.LATENCY)
        ),
        waking=waking,
        allowed_origins=runtime_of(spec).allowed_origins(spec),
        price_per_hour=spec.price_per_hour,
    )


def own_config(pool: PoolConfig, spec: Spec, keys: TenantKeys, replicas: int) -> GatewayConfig:
    fields = pool.model_dump(exclude={"name", "admin_token", "labels"})
    return GatewayConfig(**fields, tenants=_tenants(spec.tenants, keys), replicas=replicas, store=keys.store)


def shared_config(
    pools: Sequence[PoolConfig], claims: Claims, spec: SharedGatewaySpec, keys: TenantKeys, replicas: int
) -> GatewayConfig:
    def with_its_names(pool: PoolConfig) -> PoolConfig:
        won = [name for name in pool.names if claims[name][0] == pool.name]
        adapters = [name for name in pool.adapters if name in won]
        return pool.model_copy(
            update={"model": pool.model if pool.model in won else None, "adapters": adapters}
        )

    routed = [with_its_names(pool) for pool in sorted(pools, key=lambda pool: pool.name)]
    return GatewayConfig(
        pools=routed, tenants=_tenants(spec.tenants, keys), replicas=replicas, store=keys.store
    )


def claims_of(pools: Sequence[PoolConfig], last: GatewayConfig | None) -> Claims:
    """`pools` are oldest first. A name stays where it is being served, so no edit takes another's traffic."""
    holders = {name: pool.name for pool in (last and last.pools) or () for name in pool.names}
    claims: defaultdict[str, list[str]] = defaultdict(list)
    for pool in pools:
        for name in pool.names:
            claims[name].insert(0 if holders.get(name) == pool.name else len(claims[name]), pool.name)
    return dict(claims)


def describe_conflict(name: str, claimants: Sequence[str]) -> str:
    return f"The name {name} is claimed by {' and '.join(claimants)}, and goes to {claimants[0]}."


def joining_of(pool: PoolConfig, gateway: str, claims: Claims | None) -> Joining:
    """`claims` is None where there is no such gateway."""
    if claims is None:
        return Joining(False, "GatewayMissing", f"Waiting for LLMGateway {gateway}, which isn't running.")
    contested = {name: claims[name] for name in pool.names if len(claims.get(name, ())) > 1}
    if not contested:
        return Joining(True, "Routed", f"LLMGateway {gateway} has its names.")
    lost = [name for name, claimants in contested.items() if claimants[0] != pool.name]
    message = " ".join(describe_conflict(*each) for each in contested.items())
    return Joining(not lost, "NameConflict", f"{message} Rename one of them.", pool.model in lost)


def with_keys(config: GatewayConfig, tenants: Sequence[TenantSpec], keys: TenantKeys) -> GatewayConfig:
    """Only who may come in changes. One that has left the spec stays with no key, so the door stays shut."""
    held = {
        each.name: each.model_copy(update={"key_digests": list(keys.digests.get(each.name, ()))})
        for each in config.tenants
    }
    new = [each for each in _tenants(tenants, keys) if each.name not in held]
    return config.model_copy(update={"tenants": [*held.values(), *new]})


def keys_of(config: GatewayConfig) -> str | None:
    return keys_version(config.key_digests) if config.tenants else None


def _tenants(tenants: Sequence[TenantSpec], keys: TenantKeys) -> list[TenantConfig]:
    return [
        TenantConfig(
            **tenant.model_dump(by_alias=False, exclude={"key_secret_ref"}),
            key_digests=list(keys.digests.get(tenant.name, ())),
        )
        for tenant in tenants
    ]
