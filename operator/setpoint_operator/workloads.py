"""What is running for a deployment, as pods or as processes, and how its engines are started."""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from setpoint_engine.core.knobs import Knobs
from setpoint_engine.core.wire import GATEWAY_ONLY_VARIABLE, KNOBS_VARIABLE
from setpoint_gateway.config import GatewayConfig
from setpoint_operator.spec import Spec
from setpoint_operator.spec.tenancy import TenantKeys, gateway_config

LOAD_SECONDS = 3600
_COMPLAINT = re.compile(r"(?m)\b(\w*(?:Error|Exception|vllm.*: error): .+)$")
_POINTS_ELSEWHERE = ("root cause", "initialization failed")


@dataclass(frozen=True)
class Member:
    name: str
    url: str | None
    ready: bool
    is_current: bool = True  # started from the spec as it is now
    problem: str | None = None
    lacks_room: bool = False  # no node has the resources free for it
    awaits_node: bool = False  # its problem is young, and is how a cluster is asked for a node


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


def live_variables(spec: Spec, knobs: Knobs | None) -> dict[str, str]:
    """What a new engine starts with. Running ones are told in other ways, so a change restarts nothing."""
    return {
        KNOBS_VARIABLE: json.dumps(knobs.by_name() if knobs else spec.policy().given),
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
    causes = [each for each in _COMPLAINT.findall(log) if not any(map(each.__contains__, _POINTS_ELSEWHERE))]
    if causes and code in (1, 2):
        return f"it exited with code {code}: {causes[-1]}"
    return f"it exited with code {code}; its log ends: {last_line}"
