"""Keeps the causes of restarts and evictions in status, after their pods have forgotten them. Pure."""

from collections.abc import Sequence

from setpoint_operator.status import Incident, Status

_MOST_KEPT, _LONGEST_CAUSE = 10, 400


def new_among(seen: Sequence[Incident], known: Sequence[Incident] | None) -> list[Incident]:
    """One that is older than all those kept may have been told of, and then dropped."""
    known = known or []
    told = set(map(_identity, known))
    since = known[0].time if len(known) >= _MOST_KEPT else 0
    return [each for each in seen if each.time > since and _identity(each) not in told]


def with_incidents(status: Status, last: Status, seen: Sequence[Incident]) -> Status:
    new = [
        each.model_copy(update={"cause": each.cause[:_LONGEST_CAUSE]})
        for each in new_among(seen, last.incidents)
    ]
    kept = sorted([*(last.incidents or ()), *new], key=lambda each: each.time)[-_MOST_KEPT:]
    restarts = (last.engine_restarts or 0) + sum(each.reason == "EngineRestarted" for each in new)
    return status.model_copy(update={"incidents": kept or None, "engine_restarts": restarts or None})


def _identity(incident: Incident) -> object:
    """A pod is evicted only once."""
    return incident.member, incident.reason == "Evicted" or incident.time
