"""The resources' types. They validate local manifests, and the CRDs are generated from them."""

from setpoint_operator.spec.deployment import CapacitySpec, EngineSpec, SloSpec, Spec, TuningSpec
from setpoint_operator.spec.gateway import SharedGatewaySpec

__all__ = ["CapacitySpec", "EngineSpec", "SharedGatewaySpec", "SloSpec", "Spec", "TuningSpec"]
