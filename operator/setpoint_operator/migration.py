"""Brings what an earlier operator left on a cluster up to date. `status.tuning` has the tuner's own."""

from typing import Any

from setpoint_operator.control.rollout.revisions import revision_of, stored
from setpoint_operator.spec import CapacitySpec, Spec
from setpoint_operator.status import Status
from setpoint_operator.status.rollout import RolloutState

# The first CRD put this in every resource, and so operators up to 519f385 didn't pass it to vLLM.
_OLD_DEFAULT_CAPACITY = (1024, 32768)


def migrated(status: Status) -> Status:
    """Notes that the engines were started without that capacity, so that they aren't restarted with it."""
    if not (state := status.rollout):
        return status
    stable = Spec.model_validate(state.stable.spec)
    started = _without_capacity(stable)
    if stable.engine.capacity.given != _OLD_DEFAULT_CAPACITY or not (
        state.stable.id == revision_of(started) != revision_of(stable)
    ):
        return status
    changes = {"inherits_capacity": True, "stable": state.stable.model_copy(update={"spec": stored(started)})}
    return status.model_copy(update={"rollout": state.model_copy(update=changes)})


def without_inherited_capacity(spec: Spec, state: RolloutState | None) -> tuple[Spec, RolloutState | None]:
    """The operator can't take it out of the spec, so the note holds until the user changes it."""
    if not (state and state.inherits_capacity):
        return spec, state
    if spec.engine.capacity.given == _OLD_DEFAULT_CAPACITY:
        return _without_capacity(spec), state
    return spec, state.model_copy(update={"inherits_capacity": None})


def was_started_with(template: dict[str, Any], arguments: list[str]) -> bool:
    """For a pod template from before a digest of its spec was recorded."""
    return set(arguments) <= {each.replace("$$", "$") for each in template["spec"]["containers"][0]["args"]}


def _without_capacity(spec: Spec) -> Spec:
    return spec.model_copy(update={"engine": spec.engine.model_copy(update={"capacity": CapacitySpec()})})
