"""How a deployment joins an LLMGateway: it owns a Secret with its pool, and the gateway's loop gathers those.

So a restarted operator never has part of the list, and a deleted deployment leaves with no finalizer.
"""

from base64 import b64decode
from functools import lru_cache

from setpoint_gateway.config import GatewayConfig, PoolConfig
from setpoint_operator.control.routes import Claims, claims_of
from setpoint_operator.kube.objects.common import DEPLOYMENT_LABEL, GATEWAY, ROUTE, Owner
from setpoint_operator.kube.objects.gateways import CONFIG_FILE, JOINS_ANNOTATION, POOL_FILE
from setpoint_operator.kube.sync.mirror import Mirror


def joined_pools(mirror: Mirror, gateway: Owner) -> list[PoolConfig]:
    """Oldest first. One that a hand edit has broken is left out, until its own loop has mended it."""
    routes = [
        each
        for each in mirror.each_familys(gateway.namespace, "Secret", ROUTE)
        if each["metadata"].get("annotations", {}).get(JOINS_ANNOTATION) == gateway.name
    ]
    routes.sort(key=lambda each: (each["metadata"].get("creationTimestamp", ""), each["metadata"]["name"]))
    return [
        pool
        for each in routes
        if (pool := _read_pool(each.get("data", {}).get(POOL_FILE, "")))
        and pool.name == each["metadata"]["labels"][DEPLOYMENT_LABEL]
    ]


def claims_at(mirror: Mirror, gateway: Owner) -> Claims:
    return claims_of(joined_pools(mirror, gateway), config_at(mirror, gateway))


def config_at(mirror: Mirror, owner: Owner) -> GatewayConfig | None:
    secret = mirror.family(owner).get(("Secret", owner.child_name(GATEWAY)), {})
    return _read_config(secret.get("data", {}).get(CONFIG_FILE, ""))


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
