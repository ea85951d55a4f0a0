"""Sums up a pass of the control loop as a status. Pure."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from setpoint_operator.control.gateway_scaling import next_scaling
from setpoint_operator.control.incidents import with_incidents
from setpoint_operator.control.workloads import GatewayHealth, GatewayWorkloads, Member, Workloads
from setpoint_operator.spec import Spec
from setpoint_operator.status import (
    AdapterState,
    AdapterStatus,
    Condition,
    QueueStatus,
    ResourceStatus,
    SloStatus,
    Status,
    TargetStatus,
    Truth,
    TunerStatus,
)
from setpoint_operator.status.rollout import RolloutState, Stage
from setpoint_tuner.controller import pause
from setpoint_tuner.evidence import Tally
from setpoint_tuner.forecast import Kind, Range
from setpoint_tuner.observation import Observation
from setpoint_tuner.outcomes import Requests
from setpoint_tuner.scaling.autoscaler import ScalingState
from setpoint_tuner.slo import Judgement, Slo, Target, Verdict, format_seconds, read
from setpoint_tuner.state import Phase, TunerState

_LONGEST_MESSAGE = 1000
_MOST_TENANTS_NAMED = 16
_TRUTH_OF: dict[Verdict, Truth] = {Verdict.MET: "True", Verdict.MISSED: "False", Verdict.UNKNOWN: "Unknown"}


@dataclass(frozen=True)
class ConditionWriter:
    """A condition whose truth is as in the last status keeps its transition time."""

    last: ResourceStatus
    generation: int
    now: float

    def condition(self, kind: str, truth: Truth | bool, reason: str, message: str) -> Condition:
        status: Truth = truth if isinstance(truth, str) else "True" if truth else "False"
        before = self.last.condition(kind)
        return Condition(
            type=kind,
            status=status,
            reason=reason,
            message=message[:_LONGEST_MESSAGE],
            observed_generation=self.generation,
            last_transition_time=before.last_transition_time
            if before and before.status == status
            else self.now,
        )

    def health(self, true_one: str | None, reason: str, message: str) -> list[Condition]:
        """Of these three, at most one is ever true."""
        kinds = ("Ready", "Reconciling", "Stalled")
        return [self.condition(kind, kind == true_one, reason, message) for kind in kinds]

    def front_door(self, tenants: int, workloads: Workloads | GatewayWorkloads) -> list[Condition]:
        keys = _tenancy(tenants, workloads.locked_out, workloads.gateway_health.behind) if tenants else None
        stated = {
            "TenantsReady": keys,
            "StoreReady": _store(workloads.gateway_health),
            "RouteAccepted": workloads.route,
        }
        return [self.condition(kind, *each) for kind, each in stated.items() if each]


@dataclass(frozen=True)
class Stamp(ConditionWriter):
    last: Status

    def halted(self, true_one: str | None, reason: str, message: str) -> Status:
        """The last status, for when the loop isn't running the deployment. What was tuned is kept."""
        conditions = [
            *self.health(true_one, reason, message),
            self.condition("SLOMet", "Unknown", reason, "Nothing is being measured."),
            self.condition("Tuning", False, reason, "Nothing is being tuned."),
        ]
        tuning = self.last.tuning and pause(self.last.tuning, "Nothing is being tuned.", self.now)
        if tuning and tuning.probes:
            tuning = tuning.updated(probes=tuning.probes.cut_short(message, self.now))
        unknown = dict.fromkeys(
            ("slo", "queue", "tokens_per_second", "headroom", "cost_per_million_tokens", "locked_out_tenants")
        )
        if isinstance(self.last, TunerStatus):
            unknown |= dict.fromkeys(("wanted_replicas", "concurrency_per_replica", "unattached_pods"))
        changes = {"conditions": conditions, "tuning": tuning, "observed_generation": self.generation}
        return self.last.model_copy(update=changes | unknown)


def summarise(
    stamp: Stamp,
    spec: Spec,
    workloads: Workloads,
    observation: Observation,
    judgement: Judgement,
    tuner: TunerState,
    refusal: str | None,
    scaling: ScalingState | None = None,
    *,
    rollout: RolloutState | None = None,
    adapters: Sequence[AdapterStatus] = (),
) -> Status:
    """`spec.replicas` is the number that should run: under autoscaling, the autoscaler's."""
    conditions, figures = measured(stamp, spec.slo.as_slo(), observation, judgement, tuner)
    cores = workloads.gateway_health.cores if workloads.can_add_gateways else None
    status = Status(
        observed_generation=stamp.generation,
        conditions=[
            *stamp.health(*_during(rollout, _health(spec, workloads, observation, refusal))),
            *conditions,
            *_optional_conditions(stamp, spec, workloads, adapters),
        ],
        selector=workloads.selector,
        url=workloads.url,
        autoscaling=scaling,
        gateway_scaling=next_scaling(
            stamp.last.gateway_scaling, cores, spec.gateway, spec.tenants, stamp.now
        ),
        locked_out_tenants=first_locked_out(workloads.locked_out),
        rollout=rollout,
        adapters=list(adapters) or None,
        **figures,
    )
    return counted(status, stamp.last, workloads)


def measured(
    stamp: Stamp,
    targets: Slo,
    observation: Observation,
    judgement: Judgement,
    tuner: TunerState,
    doubt: tuple[str, str] | None = None,
) -> tuple[list[Condition], dict[str, Any]]:
    """The conditions and the fields that an LLMTuner has too. `doubt` is why it can't say met."""
    slo, forecast = _slo_status(observation, judgement, targets, stamp.now), tuner.forecast
    reason, message = _slo_reason(slo, observation, judgement, doubt)
    if observation.is_attached and slo.targets:
        has_router = observation.router_read_since is not None
        slo = slo.model_copy(update={"seen_by": "EnginesAndRouter" if has_router else "Engines"})
        message += f" This is what the engines see{', with the queue of the router' * has_router}."
    conditions = [
        stamp.condition("SLOMet", _TRUTH_OF[slo.verdict], reason, message),
        stamp.condition("Tuning", tuner.phase in (Phase.OBSERVING, Phase.TRIAL), tuner.phase, tuner.message),
    ]
    rate = observation.tokens_per_second(stamp.now)
    return conditions, {
        "queue": None if observation.outcomes is None else _queue(observation.requests, stamp.now),
        "tokens_per_second": None if rate is None else round(rate, 1),
        "headroom": forecast.headroom if forecast and forecast.trusted else None,
        "cost_per_million_tokens": forecast.cost_per_million_tokens if forecast else None,
        "slo": slo,
        "tuning": tuner,
    }


def suspended(stamp: Stamp, spec: Spec, workloads: Workloads) -> Status:
    """Says what serves, but not whether it matches the spec, which is no one's job meanwhile."""
    ready = sum(engine.ready for engine in workloads.engines)
    serves = ready and any(gateway.ready for gateway in workloads.gateways)
    message = f"spec.suspend is set. Engines that are ready: {ready}."
    status = stamp.halted("Ready" if serves else None, "Suspended", message)
    conditions = [*status.conditions, *stamp.front_door(len(spec.tenants), workloads)]
    return counted(status.model_copy(update={"conditions": conditions}), stamp.last, workloads)


def counted(status: Status, last: Status, workloads: Workloads) -> Status:
    counts = {
        "replicas": len(workloads.engines),
        "ready_replicas": sum(engine.ready for engine in workloads.engines),
        "ready_gateways": sum(gateway.ready for gateway in workloads.gateways),
    }
    return with_incidents(status.model_copy(update=counts), last, workloads.incidents)


def _queue(requests: Requests, now: float) -> QueueStatus:
    is_waiting = requests.is_open & np.isinf(requests.first_token)
    was_shed = requests.is_lost & ~requests.is_failed & (requests.end > now - 60)
    return QueueStatus(waiting=int(is_waiting.sum()), shed_in_last_minute=int(was_shed.sum()))


def without_measurements(status: Status) -> object:
    """What must be saved at once. Figures that move on every pass can wait."""
    conditions = [(c.type, c.status, c.reason, c.type != "SLOMet" and c.message) for c in status.conditions]
    can_wait: dict[str, Any] = dict.fromkeys(("conditions", "slo", "queue", "tokens_per_second"), True)
    can_wait |= {"autoscaling": {"wanted", "proven"}, "tuning": {"history"}}
    if (reconciling := status.condition("Reconciling")) and reconciling.status == "True":
        can_wait["replicas"] = True  # a pod that merely exists is no news
    return conditions, status.model_dump(exclude=can_wait)


def _health(
    spec: Spec, workloads: Workloads, observation: Observation, refusal: str | None
) -> tuple[str, str, str]:
    troubled = [
        each for each in (*workloads.engines, *workloads.gateways) if each.problem and each.is_current
    ]
    if failing := [member for member in troubled if not member.awaits_node]:
        return "Stalled", *_failure(failing[0], spec, workloads)
    if workloads.problem:
        return "Stalled", "WorkloadFailing", workloads.problem
    if (route := workloads.route) and route.is_accepted == "False":
        return "Stalled", "RouteRefused", route.message
    if refusal:
        return "Stalled", "KnobsRefused", refusal
    if (joining := workloads.joining) and joining.has_lost_its_model:
        return "Stalled", joining.reason, joining.message
    ready = sum(engine.ready and engine.is_current for engine in workloads.engines)
    old = sum(not engine.is_current for engine in workloads.engines)
    progress = f"{ready} of {spec.replicas} engines are ready." + f" Still to be replaced: {old}." * bool(old)
    note = _failure(troubled[0], spec, workloads)[1] if troubled else workloads.eviction
    cause = f" {note}" if note else ""
    is_complete = ready == len(workloads.engines) == spec.replicas
    # Following the load is no change of spec, and GitOps tools shouldn't see it as one in progress.
    is_scaling = (
        spec.autoscaling
        and ready >= max(1, spec.autoscaling.min_replicas)
        and all(engine.is_current for engine in workloads.engines)
    )
    if not (is_complete or is_scaling):
        return "Reconciling", "Progressing", progress + cause
    gateways = sum(gateway.ready and gateway.is_current for gateway in workloads.gateways)
    if joining and not workloads.gateways and not joining.is_joined:
        return "Reconciling", joining.reason, joining.message
    is_unknown_to_it = joining and observation.outcomes is None
    if (
        gateways < min(workloads.gateways_wanted, spec.gateway.replicas)
        or (ready and not observation.is_routable)
        or is_unknown_to_it
    ):
        return "Reconciling", "Progressing", "Waiting for the gateway." + cause
    return "Ready", "Serving" if ready else "ScaledToZero", progress


def _during(rollout: RolloutState | None, stable: tuple[str, str, str]) -> tuple[str, str, str]:
    """While a revision waits its turn, the spec isn't yet true, however well the stable one serves."""
    if not (rollout and (candidate := rollout.candidate)):
        return stable
    if candidate.stage is Stage.ROLLED_BACK:
        also = f" Also: {stable[2]}" if stable[0] == "Stalled" else ""
        return "Stalled", "RolledBack", candidate.message + also
    if candidate.problem:
        return "Stalled", "CheckFailed", f"No engine is replaced while the check fails. {candidate.problem}"
    if candidate.stage is Stage.REPLACING and stable[0] != "Ready":
        return stable
    return "Reconciling", candidate.stage, candidate.message


def _store(health: GatewayHealth) -> tuple[bool, str, str] | None:
    if health.store_problem:
        meanwhile = "each gateway allows its own part of every limit, and holds usage until it can be written"
        return (
            False,
            "StoreDown",
            f"The store can't be written: {health.store_problem}. Meanwhile {meanwhile}.",
        )
    return (True, "Connected", "Gateways share their quotas, and record usage.") if health.has_store else None


def _optional_conditions(
    stamp: Stamp, spec: Spec, workloads: Workloads, adapters: Sequence[AdapterStatus]
) -> list[Condition]:
    conditions = stamp.front_door(len(spec.tenants), workloads)
    if adapters:
        conditions.append(stamp.condition("AdaptersReady", *_adapters_health(adapters)))
    if joining := workloads.joining:
        conditions.append(stamp.condition("Joined", joining.is_joined, joining.reason, joining.message))
    return conditions


def _adapters_health(adapters: Sequence[AdapterStatus]) -> tuple[Truth, str, str]:
    if failed := [f"{each.name}: {each.message}" for each in adapters if each.state is AdapterState.FAILED]:
        return (
            "False",
            "AdapterFailed",
            f"{len(failed)} of {len(adapters)} failed to load. {'; '.join(failed)}",
        )
    if waiting := [each.name for each in adapters if each.state is not AdapterState.READY]:
        return "Unknown", "Loading", f"Not yet on every engine: {', '.join(waiting)}."
    return "True", "Loaded", "Every engine has every adapter."


def _failure(member: Member, spec: Spec, workloads: Workloads) -> tuple[str, str]:
    cause = f"{member.name}: {member.problem}"
    is_rolling = member in workloads.engines and any(not each.is_current for each in workloads.engines)
    if member.lacks_room and is_rolling and spec.rollout.needs_spare_room(spec.replicas):
        remedy = "Free some, or set spec.rollout.maxSurge: 0 and spec.rollout.maxUnavailable: 1."
        return "NoRoomToSurge", f"A new engine has no room beside the old ones. {remedy} {cause}"
    return "WorkloadFailing", cause


def _tenancy(tenants: int, locked_out: Mapping[str, str], behind: int) -> tuple[Truth, str, str]:
    spread = (
        f"Gateways that still have the old keys: {behind}."
        if behind
        else "Every gateway has the current keys."
    )
    if locked_out:
        reasons = "; ".join(f"{name}: {why}" for name, why in locked_out.items())
        return "False", "LockedOut", f"{len(locked_out)} of {tenants} are locked out. {spread} {reasons}."
    if behind:
        return "Unknown", "Propagating", spread
    return "True", "KeysLoaded", f"Every tenant has a key. {spread}"


def first_locked_out(locked_out: Mapping[str, str]) -> dict[str, str] | None:
    return dict(list(locked_out.items())[:_MOST_TENANTS_NAMED]) or None


def _slo_status(observation: Observation, judgement: Judgement, slo: Slo, now: float) -> SloStatus:
    if not slo.targets:
        latency = read(observation.requests, Target.LATENCY, slo, now).seconds
        return SloStatus(
            kind=Kind.OBSERVED, verdict=Verdict.UNKNOWN, percentile=slo.percentile, measured=_shown(latency)
        )
    targets = {
        target: TargetStatus(
            target=format_seconds(slo.targets[target]),
            measured=_shown(reading.seconds),
            verdict=reading.verdict,
            missed_share=_missed_share(reading.tally),
            since=reading.since if reading.tally.total else None,
        )
        for target, reading in judgement.readings.items()
    }
    tightest = max(
        targets, key=lambda target: (judgement.readings[target].seconds or 0) / slo.targets[target]
    )
    return SloStatus(
        kind=Kind.OBSERVED,
        verdict=judgement.verdict,
        percentile=slo.percentile,
        measured=targets[tightest].measured,
        target=targets[tightest].target,
        targets=targets,
    )


def _missed_share(tally: Tally) -> Range | None:
    if not tally.total:
        return None
    return Range(mean=round(tally.share, 3), low=round(tally.low, 3), high=round(tally.high, 3))


def _slo_reason(
    slo: SloStatus, observation: Observation, judgement: Judgement, doubt: tuple[str, str] | None
) -> tuple[str, str]:
    if not slo.targets:
        return "NoTargets", "spec.slo sets no target."
    if observation.outcomes is None:
        return (
            "NoData",
            "No engine answers." if observation.is_attached else "The gateway's records can't be read.",
        )
    figures = (f"{name} {each.measured or 'unknown'} of {each.target}" for name, each in slo.targets.items())
    observed = f"p{slo.percentile:g}: {', '.join(figures)}."
    if judgement.is_falling_behind:
        return "FallingBehind", f"Requests queue up faster than they are served. {observed}"
    if slo.verdict is not Verdict.UNKNOWN:
        return slo.verdict.title(), observed
    if doubt:
        return doubt[0], f"{doubt[1]} {observed}"
    is_few = any(
        not each.missed_share or not each.missed_share.mean
        for each in slo.targets.values()
        if each.verdict is Verdict.UNKNOWN
    )
    if is_few:
        return "TooFewRequests", "Too few requests have ended to judge."
    return "Undecided", f"Chance could still put the share that misses on either side. {observed}"


def _shown(seconds: float | None) -> str | None:
    return None if seconds is None else format_seconds(seconds)
