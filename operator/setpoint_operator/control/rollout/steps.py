"""A rollout's decisions, as pure functions of its state, the spec, what runs and the time.

    Checking ─▶ Canary ─▶ Replacing ─▶ done
                  └─▶ RolledBack, until the spec changes

The stable revision's engines are left alone until Replacing.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from setpoint_operator.control.rollout import canary
from setpoint_operator.control.rollout.revisions import (
    at_revision,
    digest_of_spec,
    has_same_files,
    needs_check,
    revision_of,
    stored,
)
from setpoint_operator.control.workloads import Member, Workloads
from setpoint_operator.spec import Spec
from setpoint_operator.spec.names import GROUP
from setpoint_operator.spec.units import seconds
from setpoint_operator.status.rollout import Candidate, FinishedCanary, Revision, RolloutState, Stage
from setpoint_tuner.state import Result

_MOST_CANARIES_KEPT = 5
_UNPLACED_CHECK_SECONDS = 30


@dataclass(frozen=True)
class Progress:
    workloads: Workloads
    commits: Mapping[str, str | None] = field(default_factory=dict)  # by member
    arms: canary.Arms = field(default_factory=canary.Arms)
    broken_adapter: str | None = None  # why one that the stable engines serve fails on the canary


def stable_spec(state: RolloutState, spec: Spec) -> Spec:
    """What the stable engines run."""
    spec = at_revision(spec, Spec.model_validate(state.stable.spec))
    if not state.stable.has_split:
        return spec
    annotations = (spec.pod.annotations or {}) | {f"{GROUP}/commit": state.stable.commit}
    return spec.model_copy(update={"pod": spec.pod.model_copy(update={"annotations": annotations})})


def check_spec(state: RolloutState, spec: Spec) -> Spec | None:
    if not (state.candidate and state.candidate.stage is Stage.CHECKING):
        return None
    is_needed = needs_check(spec, Spec.model_validate(state.stable.spec))
    return spec.at_commit(state.candidate.commit) if is_needed else None


def canary_spec(state: RolloutState, spec: Spec, stable: Spec) -> Spec | None:
    """It answers to the stable revision's name, which is the one that clients know."""
    candidate, settings = state.candidate, spec.rollout.canary
    if not (candidate and settings and (candidate.stage is Stage.CANARY or candidate.keeps_canary)):
        return None
    replicas = max(1, math.ceil(stable.replicas * settings.percent / 100))
    return spec.model_copy(update={"replicas": replicas, "served_model_name": stable.served_name})


def take_edit(state: RolloutState | None, spec: Spec, *, has_engines: bool, now: float) -> RolloutState:
    """`has_engines` if any is ready."""
    revision = revision_of(spec)
    if state is None:
        return RolloutState(stable=Revision(id=revision, spec=stored(spec)))
    stable, candidate = Spec.model_validate(state.stable.spec), state.candidate
    # Removing vLLM's last adapter is no reason to restart it.
    kept = spec.model_copy(update={"adapters": []}) if spec.adapters is None else spec
    if same := next((each for each in (spec, kept) if revision_of(each) == revision_of(stable)), None):
        state = _update(state, stable=state.stable.model_copy(update={"spec": stored(same)}))
        if not candidate or candidate.stage is Stage.REPLACING:
            return state
        return _update(_void_canary(state, now), candidate=None)
    commit = state.stable.commit if has_same_files(spec, stable) else None
    if not (state.stable.has_served or has_engines):  # there is nothing to protect
        return _update(state, stable=Revision(id=revision, spec=stored(spec), commit=commit), candidate=None)
    if candidate and (
        candidate.spec_digest == digest_of_spec(spec) if candidate.spec_digest else candidate.id == revision
    ):
        return state
    message = f"Checking revision {revision}, while {state.stable.id} serves."
    candidate = Candidate(id=revision, stage=Stage.CHECKING, since=now, commit=commit, message=message)
    return _update(_void_canary(state, now), candidate=candidate)


def advance(state: RolloutState, spec: Spec, progress: Progress, now: float) -> RolloutState:
    state = _follow_stable(state, progress)
    match state.candidate:
        case Candidate(stage=Stage.CHECKING) as candidate:
            return _await_check(state, candidate, spec, progress, now)
        case Candidate(stage=Stage.CANARY) as candidate:
            return _watch_canary(state, candidate, spec, progress, now)
        case Candidate(stage=Stage.REPLACING) if _is_replaced(progress.workloads.engines, spec):
            return _update(state, candidate=None)
    return state


def resumed(state: RolloutState | None, spec: Spec) -> RolloutState | None:
    """After every process has stopped. Only a canary of this very revision is worth the last one's start."""
    if not state:
        return None
    candidate, revision = state.candidate, revision_of(spec)
    commit = state.stable.commit if has_same_files(spec, Spec.model_validate(state.stable.spec)) else None
    if candidate and (candidate.id == revision or candidate.spec_digest == digest_of_spec(spec)):
        if candidate.stage in (Stage.CANARY, Stage.ROLLED_BACK):
            return _update(state, candidate=candidate.model_copy(update={"unready_since": None}))
        commit = candidate.commit or commit
    return _update(state, stable=Revision(id=revision, spec=stored(spec), commit=commit), candidate=None)


def _follow_stable(state: RolloutState, progress: Progress) -> RolloutState:
    """The first commit that is loaded is pinned. Engines that had started on another are restarted."""
    stable = state.stable
    ready = [each for each in progress.workloads.engines if each.ready and each.is_current]
    loaded = [commit for each in ready if (commit := progress.commits.get(each.name))]
    commit = stable.commit or next(iter(loaded), None)
    splits = not stable.has_split and any(each != commit for each in loaded)
    changes = {
        "commit": commit,
        "has_served": stable.has_served or bool(ready),
        "has_split": stable.has_split or splits,
    }
    return _update(state, stable=stable.model_copy(update=changes))


def _await_check(
    state: RolloutState, candidate: Candidate, spec: Spec, progress: Progress, now: float
) -> RolloutState:
    if check_spec(state, spec):
        checks = [each for each in progress.workloads.checks if each.is_current]
        is_unplaced = (
            any(each.awaits_node for each in checks) and now - candidate.since > _UNPLACED_CHECK_SECONDS
        )
        if passed := [progress.commits[each.name] for each in checks if each.name in progress.commits]:
            candidate = candidate.model_copy(update={"commit": passed[0]})
        elif is_unplaced and spec.resources.has_accelerator:  # every node may be kept for pods that have one
            candidate = candidate.model_copy(update={"is_unchecked": True})
        else:
            problem = _first_problem(checks) or progress.workloads.candidate_problem
            return _update(state, candidate=candidate.model_copy(update={"problem": problem}))

    current = [each for each in progress.workloads.engines if each.is_current]
    is_stable_broken = _first_problem(current) and not any(each.ready for each in current)
    if not spec.rollout.canary or is_stable_broken or not spec.first_replicas:
        return _replace(state, candidate, spec, now)
    message = (
        f"Revision {candidate.id} gets {spec.rollout.canary.percent}% of conversations once it is ready."
    )
    changes = {"stage": Stage.CANARY, "since": now, "message": message, "problem": None}
    return _update(state, candidate=candidate.model_copy(update=changes))


def _watch_canary(
    state: RolloutState, candidate: Candidate, spec: Spec, progress: Progress, now: float
) -> RolloutState:
    if not (settings := spec.rollout.canary):
        return _promote(state, candidate, spec, "rollout.canary was removed.", now)
    members, slo = [each for each in progress.workloads.canaries if each.is_current], spec.slo.as_slo()
    is_ready = any(each.ready for each in members)
    unready_since = None if is_ready else candidate.unready_since or now
    comparison = canary.compare(progress.arms, slo, now)
    if failure := _first_problem(members) or progress.workloads.candidate_problem or progress.broken_adapter:
        return _roll_back(state, candidate, spec, f"{failure.rstrip('.')}.", now)
    if comparison.harm:
        return _roll_back(state, candidate, spec, f"{comparison.harm}. {comparison.evidence}", now)
    if unready_since and now - unready_since > seconds(settings.start_timeout):
        cause = "".join(f" {each.name}: {each.problem}" for each in members[:1] if each.problem)
        return _roll_back(
            state, candidate, spec, f"it wasn't ready within {settings.start_timeout}.{cause}", now
        )
    first_request = min((each.arrival for each in progress.arms.canary), default=now)
    if is_ready and comparison.is_cleared and now - first_request >= seconds(settings.min_duration):
        return _promote(state, candidate, spec, f"it did no worse. {comparison.evidence}", now)
    so_far = (
        f"It does worse than the stable engines, but not yet beyond chance. {comparison.evidence}"
        if comparison.is_doubtful
        else f"It has served {comparison.requests} requests, "
        f"and needs at least {slo.requests_needed} over {settings.min_duration}, or more where some miss."
    )
    message = (
        f"Revision {candidate.id} has {settings.percent}% of conversations. {so_far}"
        if is_ready
        else f"Waiting for a canary of revision {candidate.id} to be ready."
    )
    candidate = candidate.model_copy(update={"message": message, "unready_since": unready_since})
    return _update(state, candidate=candidate)


def _roll_back(state: RolloutState, candidate: Candidate, spec: Spec, why: str, now: float) -> RolloutState:
    message = f"Revision {candidate.id} was rolled back, and stays so until the spec changes: {why}"[:1000]
    back = Candidate(
        id=candidate.id, stage=Stage.ROLLED_BACK, since=now, message=message, spec_digest=digest_of_spec(spec)
    )
    return _update(_record(state, candidate, Result.ROLLED_BACK, why, now), candidate=back)


def _promote(state: RolloutState, candidate: Candidate, spec: Spec, why: str, now: float) -> RolloutState:
    return _replace(_record(state, candidate, Result.PROMOTED, why, now), candidate, spec, now)


def _replace(state: RolloutState, candidate: Candidate, spec: Spec, now: float) -> RolloutState:
    # Where old engines stop first, the canary serves meanwhile. Elsewhere its room may be needed.
    keeps_canary = (
        candidate.stage is Stage.CANARY
        and not spec.rollout.needs_spare_room(spec.replicas)
        and spec.served_name == Spec.model_validate(state.stable.spec).served_name
    )
    message = f"Replacing the engines of revision {state.stable.id} with {candidate.id}."
    replacing = Candidate(
        id=candidate.id,
        stage=Stage.REPLACING,
        since=now,
        commit=candidate.commit,
        message=message,
        keeps_canary=keeps_canary,
        is_unchecked=candidate.is_unchecked,
    )
    # Or a deployment at zero replicas would take its next edit unchecked.
    has_served = state.stable.has_served
    stable = Revision(id=candidate.id, spec=stored(spec), commit=candidate.commit, has_served=has_served)
    return _update(state, stable=stable, candidate=replacing)


def _is_replaced(engines: Sequence[Member], spec: Spec) -> bool:
    fewest = spec.autoscaling.min_replicas if spec.autoscaling else spec.replicas
    return len(engines) >= fewest and all(each.ready and each.is_current for each in engines)


def _first_problem(members: Sequence[Member]) -> str | None:
    return next(
        (f"{each.name}: {each.problem}" for each in members if each.problem and not each.awaits_node), None
    )


def _void_canary(state: RolloutState, now: float) -> RolloutState:
    if state.candidate and state.candidate.stage is Stage.CANARY:
        return _record(state, state.candidate, Result.VOIDED, "the spec changed.", now)
    return state


def _record(state: RolloutState, candidate: Candidate, result: Result, why: str, now: float) -> RolloutState:
    finished = FinishedCanary(
        revision=candidate.id,
        against=state.stable.id,
        started=candidate.since,
        ended=now,
        result=result,
        reason=why[:500],
    )
    return _update(state, history=[*state.history, finished][-_MOST_CANARIES_KEPT:])


def _update(state: RolloutState, **changes: object) -> RolloutState:
    return state.model_copy(update=changes)
