"""Reads a stored status that may be damaged, and keeps all of it that can be read."""

import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from copy import deepcopy
from typing import Any, TypeVar

from pydantic import ValidationError

from setpoint_engine.core.knobs import Knobs
from setpoint_operator.spec import Spec
from setpoint_operator.spec.names import TUNER_KIND
from setpoint_operator.status import ResourceStatus, Status, TunerStatus
from setpoint_operator.status.rollout import Stage
from setpoint_tuner.migration import migrated

_Status = TypeVar("_Status", bound=ResourceStatus)
_Path = tuple[str | int, ...]
_MOST_ROUNDS = 200


def salvaged(kind: type[_Status], stored: object) -> tuple[_Status, list[str]]:
    """Also gives the fields that were left out. Where one is needed, its section goes with it."""
    if isinstance(stored, dict) and "tuning" in stored:  # first, so that errors name fields that are there
        stored = stored | {"tuning": migrated(stored["tuning"])}
    fields = {"status": deepcopy(stored)}
    lost: list[str] = []
    for _ in range(_MOST_ROUNDS):
        try:
            status = kind.model_validate(fields.get("status", {}))
            if not (wrong := _unreadable_revision(status)):
                return status, lost
        except ValidationError as error:
            wrong = error.errors()[0]["loc"]
        lost.append(".".join(map(str, _mend(fields, ("status", *wrong)))))
    return kind(), ["status"]


def status_of(resource: Mapping[str, Any]) -> tuple[Status, list[str]]:
    """Of an LLMDeployment or an LLMTuner."""
    return salvaged(TunerStatus if resource.get("kind") == TUNER_KIND else Status, resource.get("status", {}))


def has_lost_its_rollout(lost: Sequence[str]) -> bool:
    """Then nothing says whether the spec is one that was rolled back."""
    return not {"status", "status.rollout", "status.rollout.candidate"}.isdisjoint(lost)


def _unreadable_revision(status: ResourceStatus) -> _Path:
    if isinstance(status, Status) and status.rollout:
        try:
            Spec.model_validate(status.rollout.stable.spec)
        except ValidationError:
            return "rollout", "stable"
    return ()


def _mend(fields: dict[str, Any], path: _Path) -> _Path:
    """Replaces what is there, or else removes the deepest part of the path that exists."""
    parents: list[Any] = [fields]
    for key in path:
        if isinstance(parents[-1], str):
            break
        try:
            parents.append(parents[-1][key])
        except (LookupError, TypeError):
            break
    if len(parents) >= len(path) and isinstance(section := parents[len(path) - 1], dict):
        stand_in = _stand_in(path, section)
        if stand_in is not None and stand_in != section.get(path[-1]):
            section[path[-1]] = stand_in
            return path
    depth = len(parents) - 1
    del parents[depth - 1][path[depth - 1]]
    return path[:depth]


def _stand_in(path: _Path, section: dict[str, Any]) -> object:
    match path[1:]:
        case "rollout", "candidate", "stage":
            return Stage.ROLLED_BACK.value  # the one in which nothing moves
        case "rollout", "candidate", "since":
            return time.time()
        case "rollout", "stable" | "candidate", "id":
            return "unknown"
        case "tuning", "knobs":
            return _readable_knobs(section.get("specKnobs")) | _readable_knobs(section.get("knobs"))
    return None


def _readable_knobs(stored: object) -> dict[str, object]:
    readable = {}
    for name, value in stored.items() if isinstance(stored, dict) else ():
        with suppress(ValueError):
            Knobs().updated({name: value})
            readable[name] = value
    return readable
