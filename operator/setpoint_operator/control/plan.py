"""What should run, as the spec and the saved status say. Pure."""

from dataclasses import dataclass

from setpoint_engine.core.knobs import Knobs
from setpoint_operator.control.rollout import steps
from setpoint_operator.control.workloads import CanaryEngines, Rollout
from setpoint_operator.migration import without_inherited_capacity
from setpoint_operator.runtimes import policy_of
from setpoint_operator.spec import Spec
from setpoint_operator.status import Status
from setpoint_operator.status.rollout import RolloutState, Stage
from setpoint_tuner.controller import follow_spec
from setpoint_tuner.policy import Policy
from setpoint_tuner.scaling import autoscaler
from setpoint_tuner.scaling.autoscaler import ScalingState
from setpoint_tuner.state import TunerState


@dataclass(frozen=True)
class Plan:
    asked: Spec  # as it was written
    stable: Spec  # at the stable revision, with the replicas that should run
    policy: Policy
    tuner: TunerState
    scaling: ScalingState | None
    revisions: RolloutState
    rollout: Rollout

    @property
    def knobs(self) -> Knobs | None:
        return self.tuner.knobs if self.policy.defaults else None


def plan_pass(asked: Spec, status: Status, now: float) -> Plan:
    asked, revisions = without_inherited_capacity(asked, status.rollout)
    revisions = steps.take_edit(revisions, asked, has_engines=status.ready_replicas > 0, now=now)
    stable = steps.stable_spec(revisions, asked)
    policy = policy_of(stable, status.engine_defaults)
    tuner = follow_spec(status.tuning, policy, now)
    scaling = None
    if asked.autoscaling:
        scaling = status.autoscaling or autoscaler.start(asked.first_replicas, now)
        scaling = autoscaler.within_bounds(scaling, asked.autoscaling.policy(), now)
    gateway = stable.gateway.resolved(policy, tuner, has_tenants=stable.is_shared)
    stable = scaled(stable.model_copy(update={"gateway": gateway}), scaling)

    canary = None
    if (spec := steps.canary_spec(revisions, asked, stable)) and spec.rollout.canary and revisions.candidate:
        its_policy = policy_of(asked, status.engine_defaults)
        knobs = follow_spec(tuner, its_policy, now).knobs if its_policy.defaults else None
        canary = CanaryEngines(spec, knobs, revisions.candidate.commit, spec.rollout.canary.percent)
    is_replacing = bool(revisions.candidate and revisions.candidate.stage is Stage.REPLACING)
    beside = Rollout(revisions.stable.commit, steps.check_spec(revisions, asked), canary, is_replacing)
    return Plan(asked, stable, policy, tuner, scaling, revisions, beside)


def scaled(spec: Spec, scaling: ScalingState | None) -> Spec:
    """The autoscaler's count lives in status. The stored spec is Git's, and is never written."""
    return spec.with_replicas(scaling.replicas) if scaling else spec
