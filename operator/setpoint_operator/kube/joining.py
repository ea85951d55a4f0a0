"""How a deployment joins an LLMGateway: it owns a Secret with its pool, and the gateway's loop gathers those.

So a restarted operator never has part of the list, and a deleted deployment leaves with no finalizer.
"""

from base64 import b64decode
from functools import lru_cache

from setpoint_gateway.config import GatewayConfig, PoolConfig
from setpoint_operator.kube.gateway_objects import CONFIG_FILE
from setpoint_operator.kube.mirror import Mirror
from setpoint_operator.kube.objects import DEPLOYMENT_LABEL, ENGINE, GATEWAY, ROUTE, Object, Owner
from setpoint_operator.routes import Claims, claims_of
from setpoint_operator.spec import GROUP

_JOINS, _POOL_FILE = f"{GROUP}/joins", "pool.json"


def route_secret(owner: Owner, gateway: str, pool: PoolConfig) -> Object:
    pool = pool.model_copy(update={"labels": owner.labels(ENGINE)})
    secret = owner.secret(ROUTE, {_POOL_FILE: pool.model_dump_json(exclude_defaults=True)})
    secret["metadata"]["annotations"] = {_JOINS: gateway}
    return secret


def joined_pools(mirror: Mirror, gateway: Owner) -> list[PoolConfig]:
    """Oldest first. One that a hand edit has broken is left out, until its own loop has mended it."""
    routes = [
        each
        for each in mirror.each_familys(gateway.namespace, "Secret", ROUTE)
        if each["metadata"].get("annotations", {}).get(_JOINS) == gateway.name
    ]
    routes.sort(key=lambda each: (each["metadata"].get("creationTimestamp", ""), each["metadata"]["name"]))
    return [
        pool
        for each in routes
        if (pool := _read_pool(each.get("data", {}).get(_POOL_FILE, "")))
        and pool.name == each["metadata"]["labels"][DEPLOYMENT_LABEL]
    ]


def claims_at(mirror: Mirror, gateway: Owner) -> Claims:
    secret = mirror.family(gateway).get(("Secret", gateway.child_name(GATEWAY)), {})
    return claims_of(joined_pools(mirror, gateway), _read_config(secret.get("data", {}).get(CONFIG_FILE, "")))


@lru_cache(maxsize=1024)
def _read_pool(encoded: str) -> PoolConfig | None:
    try:
        return PoolConfig.model_validate_json(b64decode(encoded))
    except ValueError:
        return None


@lru_cache(maxsize=32)
def _read_config(encoded: str) -> GatewayConfig | None:
    try:
        return GatewayConfig.model_validate_json(b64decode(encoded))
    except ValueError:
        return None
