"""All that differs between engines, for the control plane. The twin keeps each one's scheduling rules."""

from setpoint_engine.core.config import Runtime
from setpoint_operator.runtimes.bundled import Bundled
from setpoint_operator.runtimes.interface import EngineRuntime
from setpoint_operator.runtimes.vllm import Vllm
from setpoint_operator.spec import Spec
from setpoint_operator.status import EngineDefaults
from setpoint_tuner.policy import Policy

_RUNTIMES: dict[Runtime, EngineRuntime] = {Runtime.SETPOINT: Bundled(), Runtime.VLLM: Vllm()}


def runtime_of(spec: Spec) -> EngineRuntime:
    return _RUNTIMES[spec.runtime]


def policy_of(spec: Spec, defaults: EngineDefaults | None) -> Policy:
    reported = defaults.knobs if defaults and defaults.subject == spec.policy().subject else None
    return runtime_of(spec).policy(spec, reported)
