"""What is running for a deployment, as pods or as processes, and how its engines are started."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from setpoint_engine.core.knobs import Knobs
from setpoint_gateway.config import GatewayConfig
from setpoint_operator.spec import Spec
from setpoint_operator.tenancy import TenantKeys, gateway_config
from setpoint_operator.units import amount

ADMIN_TOKEN_VARIABLE, KNOBS_VARIABLE = "SETPOINT_ADMIN_TOKEN", "SETPOINT_KNOBS"
GATEWAY_ONLY_VARIABLE = "SETPOINT_GATEWAY_ONLY"
_MOST_THREADS = 1024


@dataclass(frozen=True)
class Member:
    name: str
    url: str | None
    ready: bool
    is_current: bool = True  # started from the spec as it is now
    problem: str | None = None
    lacks_room: bool = False  # no node has the resources free for it


@dataclass(frozen=True)
class Workloads:
    url: str
    admin_token: str
    engines: Sequence[Member]
    gateways: Sequence[Member]
    selector: str | None = None
    problem: str | None = None  # why members can't even be created
    locked_out: Mapping[str, str] = field(default_factory=dict)  # why, by tenant
    gateways_wanted: int = 1
    eviction: str | None = None  # the latest, while it may be why a member is missing


def engine_arguments(spec: Spec, folder: str | None = None) -> list[str]:
    """Only what needs a new process. `folder` is where a model from a claim or from S3 is."""
    engine, limits = spec.engine, spec.resources.limits
    flags = {
        "dtype": engine.dtype,
        "max-model-len": engine.max_model_len,
        "admission": engine.admission,
        "preemption-mode": engine.preemption_mode,
        "capacity-num-seqs": engine.capacity.max_num_seqs,
        "capacity-num-batched-tokens": engine.capacity.max_num_batched_tokens,
        "memory-limit": int(amount(limits["memory"])) if "memory" in limits else None,
        "threads": min(max(1, int(amount(limits["cpu"]))), _MOST_THREADS) if "cpu" in limits else None,
        "revision": spec.source.revision,
        "served-model-name": spec.served_name if folder else spec.served_model_name,
        "quantization": engine.quantization,
        "kernels": engine.kernels if engine.kernels != "auto" else None,
        "tensor-parallel-size": engine.tensor_parallel_size if engine.tensor_parallel_size > 1 else None,
    }
    # After `--`, a model's name can't be taken for a flag.
    return [*(f"--{name}={value}" for name, value in flags.items() if value), "--", folder or spec.model]


def live_variables(spec: Spec, knobs: Knobs) -> dict[str, str]:
    """What a new engine starts with. Running ones are told in other ways, so a change restarts nothing."""
    return {
        KNOBS_VARIABLE: json.dumps(knobs.by_name()),
        GATEWAY_ONLY_VARIABLE: json.dumps(bool(spec.tenants)),
    }


def gateway_settings(spec: Spec, keys: TenantKeys, gateways: int) -> GatewayConfig:
    return gateway_config(
        model=spec.served_name,
        slo=spec.slo.as_slo(),
        tenants=spec.tenants,
        keys=keys,
        autoscaling=spec.autoscaling,
        replicas=gateways,
        shedding=spec.gateway.shedding,
    )


def explain_exit(code: int | None, log: str) -> str:
    last_line = log.strip().rpartition("\n")[2]
    if last_line.startswith("error: "):  # the command's own account of what is wrong
        return last_line.removeprefix("error: ")
    return f"it exited with code {code}; its log ends: {last_line}"
