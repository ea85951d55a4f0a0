"""What is running for a deployment, as pods or as processes, and how its engines are started."""

import json
from collections.abc import Sequence
from dataclasses import dataclass

from setpoint_engine.core.knobs import Knobs
from setpoint_operator.spec import Spec
from setpoint_operator.units import amount

ADMIN_TOKEN_VARIABLE, KNOBS_VARIABLE = "SETPOINT_ADMIN_TOKEN", "SETPOINT_KNOBS"
_MOST_THREADS = 1024


@dataclass(frozen=True)
class Member:
    name: str
    url: str | None
    ready: bool
    is_current: bool = True  # started from the spec as it is now
    problem: str | None = None


@dataclass(frozen=True)
class Workloads:
    url: str
    admin_token: str
    engines: Sequence[Member]
    gateways: Sequence[Member]
    selector: str | None = None


def engine_arguments(spec: Spec) -> list[str]:
    """Only what needs a new process. Knobs go through the environment, so that they restart nothing."""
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
    }
    # After `--`, a model's name can't be taken for a flag.
    return [*(f"--{name}={value}" for name, value in flags.items() if value), "--", spec.model]


def knobs_variable(knobs: Knobs) -> str:
    return json.dumps(knobs.by_name())


def explain_exit(code: int | None, log: str) -> str:
    last_line = log.strip().rpartition("\n")[2]
    if last_line.startswith("error: "):  # the command's own account of what is wrong
        return last_line.removeprefix("error: ")
    return f"it exited with code {code}; its log ends: {last_line}"
