"""The resources' types. They validate local manifests, and the CRDs are generated from them."""

from setpoint_operator.spec.deployment import (
    NOT_ON_THE_HUB,
    TOO_FEW_GPUS,
    CapacitySpec,
    EngineSpec,
    SloSpec,
    Spec,
    TuningSpec,
)
from setpoint_operator.spec.gateway import SharedGatewaySpec
from setpoint_operator.spec.knobs import Bounds, CountRange, ShareRange
from setpoint_operator.spec.names import (
    API_VERSION,
    GATEWAY_KIND,
    GATEWAY_PLURAL,
    GROUP,
    KIND,
    NAME_PATTERN,
    NAME_RULE,
    PLURAL,
    VERSION,
)

__all__ = [
    "API_VERSION",
    "GATEWAY_KIND",
    "GATEWAY_PLURAL",
    "GROUP",
    "KIND",
    "NAME_PATTERN",
    "NAME_RULE",
    "NOT_ON_THE_HUB",
    "PLURAL",
    "TOO_FEW_GPUS",
    "VERSION",
    "Bounds",
    "CapacitySpec",
    "CountRange",
    "EngineSpec",
    "ShareRange",
    "SharedGatewaySpec",
    "SloSpec",
    "Spec",
    "TuningSpec",
]
