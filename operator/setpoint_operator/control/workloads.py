"""What is running for a deployment, as pods or as processes, and how its engines are started."""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from setpoint_engine.core.knobs import Knobs
from setpoint_engine.core.wire import GATEWAY_ONLY_VARIABLE, KNOBS_VARIABLE
from setpoint_operator.control.routes import Claims, Joining
from setpoint_operator.spec import Spec
from setpoint_operator.status import Incident, Truth

LOAD_SECONDS = 3600
_COMPLAINT = re.compile(r"(?m)\b(\w*(?:Error|Exception|vllm.*: error): .+)$")
_POINTS_ELSEWHERE = ("root cause", "initialization failed")
_LINES_AFTER_AN_ACCOUNT = 8  # Python may yet warn as it exits
_KILLED = (137, -9)
_READ_ONLY_REMEDY = " Mount an emptyDir there, or set pod.securityContext.readOnlyRootFilesystem: false."


@dataclass(frozen=True)
class Member:
    name: str
    url: str | None
    ready: bool
    is_current: bool = True  # started from the spec as it is now
    problem: str | None = None
    lacks_room: bool = False  # no node has the resources free for it
    awaits_node: bool = False  # its problem is young, and is how a cluster is asked for a node


class Route(NamedTuple):
    """What the Gateways that an HTTPRoute names say of it."""

    is_accepted: Truth
    reason: str
    message: str


class GatewayHealth(NamedTuple):
    behind: int = 0  # how many lack the newest keys
    has_store: bool = False  # one that they share
    store_problem: str | None = None
    cores: float | None = None  # that they use together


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
    checks: Sequence[Member] = ()  # ready once a new revision has passed
    canaries: Sequence[Member] = ()
    candidate_problem: str | None = None  # why those two can't even be created
    extras: Sequence[Member] = ()  # a probe's own engine
    extra_problem: str | None = None
    shares_hardware: bool = False  # all its engines do, with each other
    joining: Joining | None = None
    incidents: Sequence[Incident] = ()  # those of which a trace is left
    route: Route | None = None
    keys: str | None = None  # with tenants, the version that every gateway should have
    gateway_health: GatewayHealth = field(default_factory=GatewayHealth)
    can_add_gateways: bool = False


@dataclass(frozen=True)
class GatewayWorkloads:
    """Of an LLMGateway. Its fields mean what those of `Workloads` do."""

    url: str
    admin_token: str
    gateways: Sequence[Member]
    gateways_wanted: int
    claims: Claims
    locked_out: Mapping[str, str]
    keys: str | None
    problem: str | None = None
    route: Route | None = None
    gateway_health: GatewayHealth = field(default_factory=GatewayHealth)
    can_add_gateways: bool = False


@dataclass(frozen=True)
class CanaryEngines:
    spec: Spec
    knobs: Knobs | None
    commit: str | None
    percent: int


@dataclass(frozen=True)
class ExtraEngine:
    """One that only a probe sends requests to."""

    spec: Spec
    knobs: Knobs | None
    commit: str | None


@dataclass(frozen=True)
class Rollout:
    """What a change adds to the stable engines."""

    commit: str | None = None  # that new stable engines load
    check: Spec | None = None
    canary: CanaryEngines | None = None
    is_replacing: bool = False  # engines of the last revision


NO_ROLLOUT = Rollout()


def live_variables(spec: Spec, knobs: Knobs | None) -> dict[str, str]:
    """What a new engine starts with. Running ones are told in other ways, so a change restarts nothing."""
    return {
        KNOBS_VARIABLE: json.dumps(knobs.by_name() if knobs else spec.engine.knobs),
        GATEWAY_ONLY_VARIABLE: json.dumps(spec.is_shared),
    }


def explain_exit(code: int | None, log: str) -> str:
    last_lines = log.strip().splitlines()[-_LINES_AFTER_AN_ACCOUNT:] or [""]
    if accounts := [each for each in last_lines if each.startswith("error: ")]:  # the command's own
        return accounts[-1].removeprefix("error: ")
    causes = [each for each in _COMPLAINT.findall(log) if not any(map(each.__contains__, _POINTS_ELSEWHERE))]
    if causes and code in (1, 2):
        return f"it exited with code {code}: {causes[-1]}" + _READ_ONLY_REMEDY * (
            "Read-only file" in causes[-1]
        )
    if code in _KILLED:
        return f"it was killed, perhaps for failing its health checks; its log ends: {last_lines[-1]}"
    return f"it exited with code {code}; its log ends: {last_lines[-1]}"
