"""From what an LLMTuner found and saw, to its next status and the knobs to set."""

import math
from collections import Counter
from dataclasses import dataclass, replace

from setpoint_engine.core.knobs import Capacity, Knob, Knobs
from setpoint_operator.control.attached.claims import Claims, Target
from setpoint_operator.control.decision import assess, tune
from setpoint_operator.control.summary import Stamp, measured
from setpoint_operator.runtimes.vllm import knobs_as_flags
from setpoint_operator.spec import TunerSpec
from setpoint_operator.status import FoundEngines, TunerStatus
from setpoint_tuner.assessment import Assessment
from setpoint_tuner.controller import SetKnobs, follow_spec, pause, with_figures
from setpoint_tuner.live.advisor import Advisor
from setpoint_tuner.observation import Observation
from setpoint_tuner.policy import Mode, Policy
from setpoint_tuner.scaling import autoscaler
from setpoint_tuner.scaling.autoscaler import ScalingPolicy, ScalingState
from setpoint_tuner.state import TunerState

_ANY_COUNT = ScalingPolicy(min_replicas=1, max_replicas=1024)  # the bounds are their autoscaler's
_MOST_PODS_NAMED = 16
_UNLIKE = (
    "Waiting, since the pods differ in their model or their flags. That ends with a rollout. "
    "If they are meant to differ, give each workload its own LLMTuner."
)


@dataclass(frozen=True)
class Seen:
    target: Target
    claims: Claims
    observation: Observation
    refusal: str | None  # of the knobs that were last set


def policy_for(spec: TunerSpec, found: FoundEngines | None) -> Policy:
    """Their flags are to it what a deployment's `engine` is: the start, and the most."""
    policy = Policy(
        spec.tuning.mode,
        spec.slo.as_slo(),
        hourly_price=spec.price_per_hour,
        is_autoscaled=True,
        is_attached=True,
    )
    if not found:
        return replace(policy, defaults=None)
    capacity = Capacity(found.max_num_seqs, found.max_num_batched_tokens)
    return replace(
        policy,
        given={knob: found.knobs[knob] for knob in found.knobs},
        lowest={knob: min(low, capacity.ceiling(knob)) for knob, low in spec.tuning.ends("min").items()},
        highest=spec.tuning.ends("max"),
        capacity=capacity,
        subject=f"{found.model} {found.settings}",
        defaults=found.knobs,
        set_at_start=frozenset({Knob.MEMORY, Knob.SPECULATION}),
    )


def next_status(
    stamp: Stamp, spec: TunerSpec, seen: Seen, advisor: Advisor | None
) -> tuple[TunerStatus, list[SetKnobs]]:
    last, observation = stamp.last, seen.observation
    assert isinstance(last, TunerStatus)
    kinds = Counter(seen.claims.held.values())
    found = max(kinds, key=lambda each: (kinds[each], each == last.engines), default=last.engines)
    policy = policy_for(spec, found)
    assessment = assess(stamp, observation, policy.slo)
    tuner, actions = _tune(
        follow_spec(last.tuning, policy, stamp.now), policy, found, seen, assessment, advisor
    )
    scaling = _scale(last.autoscaling, tuner, assessment, seen.target)
    problems = dict.fromkeys(sorted(observation.unread), seen.target.silent) | seen.claims.problems
    conditions, figures = measured(
        stamp, policy.slo, observation, assessment.judgement, tuner, _doubt(assessment)
    )
    status = TunerStatus(
        observed_generation=stamp.generation,
        conditions=[*stamp.health(*_health(seen, problems)), *conditions],
        replicas=len(observation.members),
        ready_replicas=len(observation.replicas),
        autoscaling=scaling,
        wanted_replicas=_wanted(scaling, assessment, seen.target),
        concurrency_per_replica=tuner.forecast.concurrency if tuner.forecast else None,
        engines=found,
        unattached_pods=dict(list(problems.items())[:_MOST_PODS_NAMED]) or None,
        **figures | {"tuning": tuner if found else None},
    )
    return status, actions


def _tune(
    state: TunerState,
    policy: Policy,
    found: FoundEngines | None,
    seen: Seen,
    assessment: Assessment,
    advisor: Advisor | None,
) -> tuple[TunerState, list[SetKnobs]]:
    held, replicas, now = seen.claims.held, seen.observation.replicas, assessment.now

    def knobs_for(name: str) -> Knobs:
        return state.knobs if held[name] == found else held[name].knobs

    unread = set(seen.observation.unread) - {state.trial and state.trial.replica}  # that is for its guard
    if len(set(held.values())) > 1:
        why = _UNLIKE
    elif (seen.claims.problems or unread) and policy.mode is Mode.APPLY:
        why = "Waiting until every pod is attached, since a trial's harm could fall on the others unseen."
    elif not (replicas or state.trial):
        why = "Waiting for an engine that has the plugin."
    else:
        why = ""
    if why:
        state = pause(with_figures(state, assessment, policy), why, now)
        actions = [
            SetKnobs(each.url, knobs_for(each.name))
            for each in replicas
            if each.name in held and (each.lease or each.knobs != knobs_for(each.name))
        ]
    else:
        state, actions = tune(state, policy, assessment, advisor)
    unsaved = state.recommendation or (state.knobs if state.knobs != policy.start else None)
    return state.updated(patch=unsaved and knobs_as_flags(unsaved)), actions


def _scale(
    state: ScalingState | None, tuner: TunerState, seen: Assessment, target: Target
) -> ScalingState | None:
    if not (state or seen.observation.replicas):
        return None
    state = state or autoscaler.start(max(1, target.engines_meant), seen.now)
    return autoscaler.scale(state, seen, _ANY_COUNT, tuner.forecast, tuner.gain)


def _wanted(scaling: ScalingState | None, seen: Assessment, target: Target) -> int | None:
    """Demand that can't be seen is no reason to have fewer."""
    if not (scaling and seen.observation.replicas):
        return None
    engines = max(scaling.replicas, target.engines_meant * seen.is_partly_blind)
    return math.ceil(engines / target.engines_per_replica)


def _doubt(seen: Assessment) -> tuple[str, str] | None:
    if unread := seen.observation.unread:
        return "PodsUnread", f"The requests of {len(unread)} of the pods can't be seen."
    if seen.crowding:
        return "MayQueueUpstream", f"{seen.crowding}, so requests may wait or be shed before they reach one."
    return None


def _health(seen: Seen, problems: dict[str, str]) -> tuple[str, str, str]:
    observation = seen.observation
    progress = f"{len(observation.replicas)} of {len(observation.members)} engines are attached."
    causes = "".join(f" {name}: {why}." for name, why in list(problems.items())[:3])
    if seen.refusal:
        return "Stalled", "KnobsRefused", seen.refusal
    if seen.claims.problems and not observation.starting:
        return "Stalled", "PodsNotAttached", progress + causes
    if problems or not observation.replicas:
        return "Reconciling", "Progressing", progress + causes
    return "Ready", "Attached", progress
