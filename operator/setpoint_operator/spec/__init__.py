"""The resources' types. They validate local manifests, and the CRDs are generated from them."""

from setpoint_operator.spec.deployment import CapacitySpec, EngineSpec, SloSpec, Spec, TuningSpec
from setpoint_operator.spec.gateway import SharedGatewaySpec
from setpoint_operator.spec.tuner import TunerSpec

__all__ = ["CapacitySpec", "EngineSpec", "SharedGatewaySpec", "SloSpec", "Spec", "TunerSpec", "TuningSpec"]
