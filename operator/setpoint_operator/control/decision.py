"""From what is planned and what was seen to the next status, and the knobs to set."""

from dataclasses import replace

from setpoint_engine.core.wire import is_probe
from setpoint_operator.control.observer import Seen
from setpoint_operator.control.plan import Plan, scaled
from setpoint_operator.control.probing.wishes import wishes_of
from setpoint_operator.control.rollout import steps
from setpoint_operator.control.summary import Stamp, summarise
from setpoint_operator.status import Status
from setpoint_operator.status.rollout import RolloutState
from setpoint_tuner.assessment import Assessment
from setpoint_tuner.controller import SetKnobs, decide, pause, with_figures
from setpoint_tuner.deciding.agenda import Ask
from setpoint_tuner.live.advisor import Advisor
from setpoint_tuner.observation import Observation
from setpoint_tuner.policy import Policy
from setpoint_tuner.probing import schedule
from setpoint_tuner.probing.schedule import News, ProbeRequest
from setpoint_tuner.probing.state import ProbeState
from setpoint_tuner.scaling import autoscaler
from setpoint_tuner.scaling.autoscaler import ScalingState
from setpoint_tuner.slo import Slo
from setpoint_tuner.state import TunerState


def next_status(
    stamp: Stamp,
    plan: Plan,
    seen: Seen,
    advisor: Advisor | None,
    request: ProbeRequest | None,
    news: News | None,
) -> tuple[Status, list[SetKnobs]]:
    last, assessment = stamp.last, assess(stamp, seen.stable, plan.policy.slo)
    probes = schedule.advance(plan.tuner, assessment, wishes_of(plan, request), news)
    plan = replace(plan, tuner=plan.tuner.updated(probes=probes))
    if plan.rollout.canary:
        tuner, actions = _hold_knobs(plan, seen, assessment, "the canary")
    elif probes and probes.running and probes.running.replica:
        tuner, actions = _hold_knobs(plan, seen, assessment, "the probe")
    else:
        tuner, actions = tune(plan.tuner, plan.policy, assessment, advisor)
    scaling = _scale(plan, assessment, tuner)
    status = summarise(
        stamp,
        scaled(plan.stable, scaling),
        seen.progress.workloads,
        seen.everything,
        assessment.judgement,
        tuner,
        seen.refusal,
        scaling,
        rollout=steps.advance(plan.revisions, plan.asked, seen.progress, stamp.now),
        adapters=seen.adapters,
    )
    of_engines = {
        "engine_defaults": seen.defaults or last.engine_defaults,
        "model_commit": _served_commit(seen.progress, plan.revisions),
    }
    return status.model_copy(update=of_engines), actions


def assess(stamp: Stamp, observation: Observation, slo: Slo) -> Assessment:
    last = stamp.last.slo
    verdicts = {name: each.verdict for name, each in last.targets.items()} if last else None
    return Assessment.of(stamp.last.tuning, observation, slo, stamp.now, verdicts)


def tune(
    state: TunerState, policy: Policy, seen: Assessment, advisor: Advisor | None
) -> tuple[TunerState, list[SetKnobs]]:
    advice = advisor.answer(state, seen) if advisor else None
    tuner, actions = decide(state, seen.observation, seen.now, policy, advice=advice, assessment=seen)
    for each in actions:
        if advisor and isinstance(each, Ask):
            advisor.ask(each, tuner, seen, policy)
    return tuner, [each for each in actions if isinstance(each, SetKnobs)]


def _hold_knobs(
    plan: Plan, seen: Seen, assessment: Assessment, awaited: str
) -> tuple[TunerState, list[SetKnobs]]:
    """There is no trial. Each revision stays at its own knobs, and a lent replica at its probe's."""
    canary_knobs = plan.rollout.canary.knobs if plan.rollout.canary else None
    actions = [
        SetKnobs(replica.url, knobs)
        for replica in seen.everything.replicas
        if (knobs := plan.knobs if replica.name in seen.stable.members else canary_knobs)
        and (replica.knobs != knobs or replica.lease)
        and not is_probe(replica.lease)
    ]
    tuner = with_figures(plan.tuner, assessment, plan.policy)
    return pause(tuner, f"Waiting for {awaited} to end.", assessment.now), actions


def _scale(plan: Plan, assessment: Assessment, tuner: TunerState) -> ScalingState | None:
    if not (plan.scaling and plan.stable.autoscaling):
        return None
    rules = plan.stable.autoscaling.policy()
    if plan.rollout.canary:  # it needs an engine to be compared with
        rules = replace(rules, min_replicas=max(1, rules.min_replicas))
    probes = tuner.probes or ProbeState()
    if probes.running and probes.running.request:  # one that nobody asked for keeps no replica up
        kept = min(plan.scaling.replicas, rules.max_replicas)
        rules = replace(rules, min_replicas=max(kept, rules.min_replicas))
    return autoscaler.scale(plan.scaling, assessment, rules, tuner.forecast, tuner.gain, probes.measurement)


def _served_commit(progress: steps.Progress, revisions: RolloutState) -> str | None:
    """While engines are replaced, the old one until the last of them has gone."""
    oldest_first = sorted(progress.workloads.engines, key=lambda each: each.is_current)
    return next(
        (progress.commits[each.name] for each in oldest_first if each.name in progress.commits),
        revisions.stable.commit,
    )
