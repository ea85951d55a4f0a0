"""A rollout's decisions, as pure functions of its state, the spec, what runs and the time.

    Checking ─▶ Canary ─▶ Replacing ─▶ done
                  └─▶ RolledBack, until the spec changes

The stable revision's engines are left alone until Replacing.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from setpoint_operator.rollout import canary
from setpoint_operator.rollout.revisions import (
    at_revision,
    digest_of_spec,
    has_same_files,
    needs_check,
    revision_of,
    stored,
)
from setpoint_operator.rollout.state import Candidate, FinishedCanary, Revision, RolloutState, Stage
from setpoint_operator.spec import GROUP, Spec
from setpoint_operator.spec.units import seconds
from setpoint_operator.workloads import Member, Workloads
from setpoint_tuner.state import Result

_MOST_CANARIES_KEPT = 5
_HAS_NO_CHECK = "No such command 'check'"  # from an image of the first release


class Event(NamedTuple):
    reason: str
    message: str


Step = tuple[RolloutState, list[Event]]


@dataclass(frozen=True)
class Findings:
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


def follow_spec(state: RolloutState | None, spec: Spec, *, has_engines: bool, now: float) -> Step:
    """`has_engines` if any is ready."""
    revision = revision_of(spec)
    if state is None:
        return RolloutState(stable=Revision(id=revision, spec=stored(spec))), []
    stable, candidate = Spec.model_validate(state.stable.spec), state.candidate
    # Removing vLLM's last adapter is no reason to restart it.
    kept = spec.model_copy(update={"adapters": []}) if spec.adapters is None else spec
    if same := next((each for each in (spec, kept) if revision_of(each) == revision_of(stable)), None):
        state = _update(state, stable=state.stable.model_copy(update={"spec": stored(same)}))
        if not candidate or candidate.stage is Stage.REPLACING:
            return state, []
        event = Event("RolloutCancelled", f"The spec is back at revision {state.stable.id}.")
        return _update(_void_canary(state, now), candidate=None), [event]
    if not (state.stable.has_served or has_engines):  # there is nothing to protect
        return _update(state, stable=Revision(id=revision, spec=stored(spec)), candidate=None), []
    if candidate and candidate.id == revision and candidate.spec_digest in (None, digest_of_spec(spec)):
        return state, []
    commit = state.stable.commit if has_same_files(spec, stable) else None
    message = f"Checking revision {revision}, while {state.stable.id} serves."
    candidate = Candidate(id=revision, stage=Stage.CHECKING, since=now, commit=commit, message=message)
    return _update(_void_canary(state, now), candidate=candidate), [Event("RolloutStarted", message)]


def advance(state: RolloutState, spec: Spec, found: Findings, now: float) -> Step:
    state, events = _follow_stable(state, found)
    match state.candidate:
        case Candidate(stage=Stage.CHECKING) as candidate:
            state, more = _await_check(state, candidate, spec, found, now)
        case Candidate(stage=Stage.CANARY) as candidate:
            state, more = _watch_canary(state, candidate, spec, found, now)
        case Candidate(stage=Stage.REPLACING) if _is_replaced(found.workloads.engines, spec):
            more = [Event("RolloutComplete", f"Every engine runs revision {state.stable.id}.")]
            state = _update(state, candidate=None)
        case _:
            more = []
    return state, events + more


def resumed(state: RolloutState | None, spec: Spec) -> RolloutState | None:
    """After every process has stopped. Only a canary of this very revision is worth the last one's start."""
    candidate = state and state.candidate
    if not (state and candidate and candidate.id == revision_of(spec)):
        return None
    if candidate.stage not in (Stage.CANARY, Stage.ROLLED_BACK):
        return None
    return _update(state, candidate=candidate.model_copy(update={"unready_since": None}))


def _follow_stable(state: RolloutState, found: Findings) -> Step:
    """The first commit that is loaded is pinned. Engines that had started on another are restarted."""
    stable, ready = state.stable, [each for each in found.workloads.engines if each.ready and each.is_current]
    loaded = [commit for each in ready if (commit := found.commits.get(each.name))]
    commit = stable.commit or next(iter(loaded), None)
    splits = not stable.has_split and any(each != commit for each in loaded)
    changes = {
        "commit": commit,
        "has_served": stable.has_served or bool(ready),
        "has_split": stable.has_split or splits,
    }
    event = Event("CommitPinned", f"Engines had loaded different commits. Restarting them at {commit}.")
    return _update(state, stable=stable.model_copy(update=changes)), [event] * splits


def _await_check(state: RolloutState, candidate: Candidate, spec: Spec, found: Findings, now: float) -> Step:
    events = []
    if check_spec(state, spec):
        checks = [each for each in found.workloads.checks if each.is_current]
        problem = _first_problem(checks) or found.workloads.candidate_problem
        if passed := [found.commits[each.name] for each in checks if each.name in found.commits]:
            candidate = candidate.model_copy(update={"commit": passed[0]})
            at = f", at commit {passed[0]}" if passed[0] else ""
            events = [Event("CheckPassed", f"Revision {candidate.id} can serve {spec.model}{at}.")]
        elif problem and _HAS_NO_CHECK in problem:
            events = [Event("CheckSkipped", f"The image of revision {candidate.id} has no check.")]
        else:
            return _update(state, candidate=candidate.model_copy(update={"problem": problem})), []

    current = [each for each in found.workloads.engines if each.is_current]
    is_stable_broken = _first_problem(current) and not any(each.ready for each in current)
    if not spec.rollout.canary or is_stable_broken or not spec.first_replicas:
        state, more = _replace(state, candidate, spec, now)
        return state, events + more
    message = (
        f"Revision {candidate.id} gets {spec.rollout.canary.percent}% of conversations once it is ready."
    )
    candidate = Candidate(
        id=candidate.id, stage=Stage.CANARY, since=now, commit=candidate.commit, message=message
    )
    return _update(state, candidate=candidate), [*events, Event("CanaryStarted", message)]


def _watch_canary(state: RolloutState, candidate: Candidate, spec: Spec, found: Findings, now: float) -> Step:
    if not (settings := spec.rollout.canary):
        return _promote(state, candidate, spec, "rollout.canary was removed.", now)
    members, slo = [each for each in found.workloads.canaries if each.is_current], spec.slo.as_slo()
    is_ready = any(each.ready for each in members)
    unready_since = None if is_ready else candidate.unready_since or now
    verdict = canary.judge(found.arms, slo, now)
    if failure := _first_problem(members) or found.workloads.candidate_problem or found.broken_adapter:
        return _roll_back(state, candidate, spec, f"{failure.rstrip('.')}.", now)
    if verdict.harm:
        return _roll_back(state, candidate, spec, f"{verdict.harm}. {verdict.evidence}", now)
    if unready_since and now - unready_since > seconds(settings.start_timeout):
        cause = "".join(f" {each.name}: {each.problem}" for each in members[:1] if each.problem)
        return _roll_back(
            state, candidate, spec, f"it wasn't ready within {settings.start_timeout}.{cause}", now
        )
    first_request = min((each.arrival for each in found.arms.canary), default=now)
    if is_ready and verdict.is_cleared and now - first_request >= seconds(settings.min_duration):
        return _promote(state, candidate, spec, f"it did no worse. {verdict.evidence}", now)
    progress = (
        f"It does worse than the stable engines, but not yet beyond chance. {verdict.evidence}"
        if verdict.is_doubtful
        else f"It has served {verdict.requests} requests, "
        f"and needs at least {slo.requests_needed} over {settings.min_duration}, or more where some miss."
    )
    message = (
        f"Revision {candidate.id} has {settings.percent}% of conversations. {progress}"
        if is_ready
        else f"Waiting for a canary of revision {candidate.id} to be ready."
    )
    candidate = candidate.model_copy(update={"message": message, "unready_since": unready_since})
    return _update(state, candidate=candidate), []


def _roll_back(state: RolloutState, candidate: Candidate, spec: Spec, why: str, now: float) -> Step:
    """Its Event is the one that comes with Stalled."""
    message = f"Revision {candidate.id} was rolled back, and stays so until the spec changes: {why}"[:1000]
    back = Candidate(
        id=candidate.id, stage=Stage.ROLLED_BACK, since=now, message=message, spec_digest=digest_of_spec(spec)
    )
    return _update(_record(state, candidate, Result.ROLLED_BACK, why, now), candidate=back), []


def _promote(state: RolloutState, candidate: Candidate, spec: Spec, why: str, now: float) -> Step:
    state, events = _replace(_record(state, candidate, Result.PROMOTED, why, now), candidate, spec, now)
    return state, [Event("CanaryPromoted", f"Revision {candidate.id}: {why}"), *events]


def _replace(state: RolloutState, candidate: Candidate, spec: Spec, now: float) -> Step:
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
    )
    has_served = (
        state.stable.has_served
    )  # or a deployment at zero replicas would take its next edit unchecked
    stable = Revision(id=candidate.id, spec=stored(spec), commit=candidate.commit, has_served=has_served)
    return _update(state, stable=stable, candidate=replacing), [Event("ReplacingEngines", message)]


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
