"""How many gateways to run. Each uses one core, so more cores means more of them. Pure."""

import math
from collections.abc import Sequence
from typing import TypeVar

from setpoint_operator.spec.gateway import FrontSpec
from setpoint_operator.spec.tenancy import TenantSpec
from setpoint_operator.status import GatewayScaling

_CORES_EACH = 0.5  # as a gateway's pod requests by default. The rest of its core is for bursts.
_SCALE_DOWN_SECONDS, _NOTED_EVERY_SECONDS = 300, 60
_Front = TypeVar("_Front", bound=FrontSpec)


def next_scaling(
    last: GatewayScaling | None,
    cores: float | None,
    front: FrontSpec,
    tenants: Sequence[TenantSpec],
    now: float,
) -> GatewayScaling | None:
    """None while the spec's replicas are enough."""
    if cores is None:
        return last
    wanted = min(math.ceil(cores / _CORES_EACH), front.most_replicas(tenants))
    if last and wanted <= last.replicas:
        patience = _NOTED_EVERY_SECONDS if wanted == last.replicas else _SCALE_DOWN_SECONDS
        if now - last.needed_at < patience:
            return last
    return GatewayScaling(replicas=wanted, needed_at=now) if wanted > front.replicas else None


def scaled(front: _Front, tenants: Sequence[TenantSpec], scaling: GatewayScaling | None) -> _Front:
    replicas = min(scaling.replicas, front.most_replicas(tenants)) if scaling else 0
    return front.model_copy(update={"replicas": replicas}) if replicas > front.replicas else front
