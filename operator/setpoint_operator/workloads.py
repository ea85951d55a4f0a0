"""What is running for a deployment, as pods or as processes, and how its engines are started."""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from setpoint_engine.core.knobs import Knobs
from setpoint_engine.core.wire import GATEWAY_ONLY_VARIABLE, KNOBS_VARIABLE
from setpoint_operator.routes import Joining
from setpoint_operator.spec import Spec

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
    checks: Sequence[Member] = ()  # ready once a new revision has passed
    canaries: Sequence[Member] = ()
    candidate_problem: str | None = None  # why those two can't even be created
    joining: Joining | None = None


@dataclass(frozen=True)
class CanaryEngines:
    spec: Spec
    knobs: Knobs | None
    commit: str | None
    percent: int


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
    last_line = log.strip().rpartition("\n")[2]
    if last_line.startswith("error: "):  # the command's own account of what is wrong
        return last_line.removeprefix("error: ")
    causes = [each for each in _COMPLAINT.findall(log) if not any(map(each.__contains__, _POINTS_ELSEWHERE))]
    if causes and code in (1, 2):
        return f"it exited with code {code}: {causes[-1]}"
    return f"it exited with code {code}; its log ends: {last_line}"
