"""The control loop: the same on a cluster and under `setpoint up`."""

import asyncio
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Executor
from dataclasses import astuple, dataclass, replace

import aiohttp

from setpoint_engine.core.knobs import Knobs
from setpoint_operator.backend import Backend, StalledError
from setpoint_operator.engine_admin import EngineAdmin
from setpoint_operator.rollout import steps
from setpoint_operator.rollout.canary import Arms
from setpoint_operator.rollout.state import RolloutState, Stage
from setpoint_operator.runtimes import policy_of, runtime_of
from setpoint_operator.spec import Spec
from setpoint_operator.status import AdapterState, AdapterStatus, EngineDefaults, Status
from setpoint_operator.summary import Stamp, counted, summarise, suspended, without_measurements
from setpoint_operator.workloads import CanaryEngines, Member, Rollout, Workloads
from setpoint_tuner.assessment import Assessment
from setpoint_tuner.controller import SetKnobs, decide, follow_spec, pause, with_figures
from setpoint_tuner.deciding.agenda import Ask
from setpoint_tuner.live.advisor import Advisor
from setpoint_tuner.live.monitor import Monitor
from setpoint_tuner.observation import Observation
from setpoint_tuner.policy import Mode, Policy
from setpoint_tuner.scaling import autoscaler
from setpoint_tuner.scaling.autoscaler import ScalingState
from setpoint_tuner.state import TunerState

PASS_SECONDS = 2.0
_ASLEEP_PASS_SECONDS = 0.5  # at zero replicas, a request waits for the next pass
_QUIET_PASSES_A_SECOND, _LONGEST_PASS_SECONDS = 30, 6.0
_OUTCOMES_IN_ALL, _FEWEST_OUTCOMES = 60_000, 300


@dataclass(frozen=True)
class Plan:
    """What should run, as the spec and the saved status say."""

    asked: Spec  # as it was written
    stable: Spec  # at the stable revision, with the replicas that should run
    policy: Policy
    tuner: TunerState
    scaling: ScalingState | None
    revisions: RolloutState
    rollout: Rollout
    events: list[steps.Event]

    @property
    def knobs(self) -> Knobs | None:
        return self.tuner.knobs if self.policy.defaults else None


@dataclass(frozen=True)
class Seen:
    found: steps.Findings
    stable: Observation  # only the stable engines, with every request
    everything: Observation
    defaults: EngineDefaults | None
    adapters: list[AdapterStatus]


@dataclass(frozen=True)
class Decision:
    status: Status
    actions: list[SetKnobs]
    events: list[steps.Event]


class Reconciler:
    """One for each deployment. It can be rebuilt at any moment from the last saved status."""

    def __init__(
        self,
        backend: Backend,
        session: aiohttp.ClientSession,
        status: Status,
        clock: Callable[[], float] = time.time,
        *,
        advisor: Advisor | None = None,
        measurement_seconds: float = 5.0,
        deployments: Callable[[], int] = lambda: 1,
        slow_lane: Executor | None = None,
    ) -> None:
        """A status that differs only in its measurements is saved at most once in `measurement_seconds`.

        `deployments` counts those in this process, which share its time, and its memory for past requests.
        Passes with no trial to guard think in the `slow_lane`, where no guard queues behind them.
        """
        self.status = status
        self._backend = backend
        self._monitor = Monitor(session)
        self._engines = EngineAdmin(session)
        self._arms = Arms()
        self._advisor = advisor
        self._clock = clock
        self._measurement_seconds = measurement_seconds
        self._deployments = deployments
        self._slow_lane = slow_lane
        self._saved_at = 0.0
        self._refusal: str | None = None

    @property
    def interval(self) -> float:
        """The seconds from one pass to the next."""
        if scaling := self.status.autoscaling:
            return PASS_SECONDS if scaling.replicas else _ASLEEP_PASS_SECONDS
        ready, tuning = self.status.condition("Ready"), self.status.tuning
        if not (ready and ready.status == "True") or (tuning and tuning.trial):
            return PASS_SECONDS
        # With nothing to guard or to scale, it gives way when the operator has many.
        return min(max(PASS_SECONDS, self._deployments() / _QUIET_PASSES_A_SECOND), _LONGEST_PASS_SECONDS)

    async def reconcile(self, spec: Spec, generation: int) -> None:
        """One pass."""
        if spec.suspend:  # a running trial's lease ends by itself
            workloads = await self._backend.workloads()
            await self._save(suspended(Stamp(self.status, generation, self._clock()), workloads))
            return
        try:
            await self._run(spec, generation)
        except StalledError as error:
            await self.stall(error, generation)

    async def _run(self, spec: Spec, generation: int) -> None:
        plan = plan_pass(spec, self.status, self._clock())
        await self._ensure(plan)
        seen = await self._observe(plan)
        lane = None if plan.tuner.trial or plan.rollout.canary else self._slow_lane
        decision = await asyncio.get_running_loop().run_in_executor(
            lane, self._decide, plan, seen, generation
        )
        before = self.status
        await self._save(decision.status)  # first, so that no trial runs unrecorded
        await self._announce(before, plan, decision)
        await self._set_knobs(decision.actions, seen.found.workloads)
        await self._hurry(plan)

    async def _ensure(self, plan: Plan) -> None:
        await self._backend.ensure(plan.stable, plan.knobs, plan.rollout)

    async def _observe(self, plan: Plan) -> Seen:
        workloads = await self._backend.workloads()
        token, engines = workloads.admin_token, [*workloads.engines, *workloads.canaries]
        gateways = [gateway.url for gateway in workloads.gateways if gateway.url and gateway.ready]
        self._engines.keep_only([*engines, *workloads.checks])
        everything, commits, (adapters, broken_adapter) = await asyncio.gather(
            self._monitor.observe({engine.name: engine.url for engine in engines}, gateways, token),
            self._engines.commits(
                [*(workloads.engines if plan.stable.is_on_hub else ()), *workloads.checks], token
            ),
            self._sync_adapters(plan, workloads),
        )
        share = _OUTCOMES_IN_ALL // max(1, self._deployments())
        self._monitor.forget_all_but(max(share, _FEWEST_OUTCOMES, 2 * plan.policy.slo.requests_needed))

        candidate = plan.revisions.candidate
        if not (candidate and candidate.stage is Stage.CANARY):
            self._arms = Arms()
        elif everything.outcomes is not None:
            canaries = _urls([each for each in workloads.canaries if each.is_current])
            self._arms = self._arms.updated(
                everything.outcomes, canaries, _urls(workloads.engines), candidate.since
            )
        stable = _only(everything, workloads.engines)
        defaults = _reported_defaults(plan.stable, workloads, stable) or self.status.engine_defaults
        arms = Arms() if everything.outcomes is None else self._arms  # missing data decides nothing
        return Seen(
            steps.Findings(workloads, commits, arms, broken_adapter), stable, everything, defaults, adapters
        )

    async def _sync_adapters(
        self, plan: Plan, workloads: Workloads
    ) -> tuple[list[AdapterStatus], str | None]:
        """Also gives why one that the stable engines serve has failed on the canary."""
        token, last, canary = workloads.admin_token, self.status.adapters or [], plan.rollout.canary
        wanted, stable = plan.stable.adapters or [], []
        if wanted or last:  # else engines aren't asked, and keep any that their own flags gave them
            # One of another revision may have another model, and keeps the adapters that it has.
            current = [each for each in workloads.engines if each.is_current]
            answer = await self._engines.sync_adapters(current, wanted, token)
            stable = last if answer is None else answer
        if not (canary and (canary.spec.adapters or stable)):
            return stable, None
        tried = await self._engines.sync_adapters(workloads.canaries, canary.spec.adapters or [], token)
        serving = {each.name for each in stable if each.state is AdapterState.READY}
        broken = (each for each in tried or () if each.state is AdapterState.FAILED and each.name in serving)
        return stable, next((f"adapter {each.name} fails on it: {each.message}" for each in broken), None)

    def _decide(self, plan: Plan, seen: Seen, generation: int) -> Decision:
        """In a thread."""
        stamp, workloads = Stamp(self.status, generation, self._clock()), seen.found.workloads
        revisions, events = steps.advance(plan.revisions, plan.asked, seen.found, stamp.now)
        policy = policy_of(plan.stable, seen.defaults)
        verdicts = (
            {name: each.verdict for name, each in self.status.slo.targets.items()}
            if self.status.slo
            else None
        )
        assessment = Assessment(seen.stable, policy.slo, stamp.now, verdicts)
        tuner, actions = self._tune(plan, seen, policy, assessment)
        scaling = None
        if plan.scaling and plan.stable.autoscaling:
            rules = plan.stable.autoscaling.policy()
            if plan.rollout.canary:  # it needs an engine to be compared with
                rules = replace(rules, min_replicas=max(1, rules.min_replicas))
            scaling = autoscaler.scale(plan.scaling, assessment, rules, tuner.forecast, tuner.gain)
        status = summarise(
            stamp,
            _scaled(plan.stable, scaling),
            workloads,
            seen.everything,
            assessment.judgement,
            tuner,
            self._refusal,
            scaling,
            rollout=revisions,
            adapters=seen.adapters,
        )
        more = {"engine_defaults": seen.defaults, "model_commit": _served_commit(seen.found, plan.revisions)}
        return Decision(status.model_copy(update=more), actions, plan.events + events)

    def _tune(
        self, plan: Plan, seen: Seen, policy: Policy, assessment: Assessment
    ) -> tuple[TunerState, list[SetKnobs]]:
        now = assessment.now
        tuner = follow_spec(plan.tuner, policy, now)
        if not (canary := plan.rollout.canary):
            advice = self._advisor.answer(tuner, assessment) if self._advisor else None
            tuner, wanted = decide(tuner, seen.stable, now, policy, advice=advice, assessment=assessment)
            for each in wanted:
                if self._advisor and isinstance(each, Ask):
                    self._advisor.ask(each, tuner, assessment, policy)
            return tuner, [each for each in wanted if isinstance(each, SetKnobs)]
        # One trial at a time, and each revision at its own knobs.
        actions = [
            SetKnobs(replica.url, knobs)
            for replica in seen.everything.replicas
            if (knobs := plan.knobs if replica.name in seen.stable.members else canary.knobs)
            and (replica.knobs != knobs or replica.lease)
        ]
        return pause(with_figures(tuner, assessment, policy), "Waiting for the canary to end.", now), actions

    async def _announce(self, before: Status, plan: Plan, decision: Decision) -> None:
        for event in decision.events:
            await self._backend.note(*event)
        tuned = before.tuning
        if (
            tuned
            and tuned.has_unsaved_knobs
            and plan.policy.mode is not Mode.APPLY
            and tuned.knobs != plan.tuner.knobs
        ):
            message = f"Leaving Apply dropped promoted knobs that the spec doesn't have: {tuned.knobs}"
            await self._backend.warn("KnobsDropped", message)
        fallback = self.status.tuning and self.status.tuning.fallback
        if fallback and not (tuned and tuned.fallback == fallback):
            await self._backend.warn("KnobsFellBack", str(fallback))
        failed_before = {each.name for each in before.adapters or () if each.state is AdapterState.FAILED}
        for adapter in self.status.adapters or ():
            if adapter.state is AdapterState.FAILED and adapter.name not in failed_before:
                await self._backend.warn("AdapterFailed", f"Adapter {adapter.name}: {adapter.message}")

    async def _hurry(self, done: Plan) -> None:
        """Neither a request that waits for an engine nor a harmful canary is left until the next pass."""
        if not (done.scaling or done.revisions.candidate):
            return
        plan = plan_pass(done.asked, self.status, self._clock())
        if (plan.stable, plan.rollout) != (done.stable, done.rollout):
            await self._ensure(plan)

    async def _set_knobs(self, actions: list[SetKnobs], workloads: Workloads) -> None:
        token = workloads.admin_token
        refusals = await asyncio.gather(*(self._monitor.set_knobs(each, token) for each in actions))
        # A refused trial is voided by the tuner. Refused lasting knobs need a person, unless the engine is
        # being replaced: the edit that set them may also have raised its capacity or memory.
        current = {engine.url for engine in workloads.engines if engine.is_current}
        answers = zip(refusals, actions, strict=True)
        self._refusal = next(
            (why for why, each in answers if why and not each.lease and each.url in current), None
        )

    async def stall(self, error: StalledError, generation: int) -> None:
        status = Stamp(self.status, generation, self._clock()).halted("Stalled", error.reason, str(error))
        await self._save(counted(status, await self._backend.workloads()))

    async def _save(self, status: Status) -> None:
        last, now = self.status, self._clock()
        is_due = now - self._saved_at >= self._measurement_seconds
        if status == last or (without_measurements(status) == without_measurements(last) and not is_due):
            return
        await self._backend.save(status)
        self.status, self._saved_at = status, now
        announced = {trial.number for trial in last.tuning.trials} if last.tuning else set()
        for trial in status.tuning.trials if status.tuning else []:
            if trial.number not in announced:
                await self._backend.announce(trial)


def plan_pass(asked: Spec, status: Status, now: float) -> Plan:
    revisions, events = steps.follow_spec(
        status.rollout, asked, has_engines=status.ready_replicas > 0, now=now
    )
    stable = steps.stable_spec(revisions, asked)
    policy = policy_of(stable, status.engine_defaults)
    tuner = follow_spec(status.tuning, policy, now)
    scaling = None
    if asked.autoscaling:
        scaling = status.autoscaling or autoscaler.start(asked.first_replicas, now)
        scaling = autoscaler.within_bounds(scaling, asked.autoscaling.policy(), now)
    gateway = stable.gateway.resolved(policy, tuner, has_tenants=stable.is_shared)
    stable = _scaled(stable.model_copy(update={"gateway": gateway}), scaling)

    canary = None
    if (spec := steps.canary_spec(revisions, asked, stable)) and spec.rollout.canary and revisions.candidate:
        its_policy = policy_of(asked, status.engine_defaults)
        knobs = follow_spec(tuner, its_policy, now).knobs if its_policy.defaults else None
        canary = CanaryEngines(spec, knobs, revisions.candidate.commit, spec.rollout.canary.percent)
    is_replacing = bool(revisions.candidate and revisions.candidate.stage is Stage.REPLACING)
    beside = Rollout(revisions.stable.commit, steps.check_spec(revisions, asked), canary, is_replacing)
    return Plan(asked, stable, policy, tuner, scaling, revisions, beside, events)


def _only(observation: Observation, engines: Sequence[Member]) -> Observation:
    names = frozenset(engine.name for engine in engines)
    return replace(
        observation,
        members=names,
        starting=frozenset(engine.name for engine in engines if not engine.ready),
        replicas=[each for each in observation.replicas if each.name in names],
        fixed={name: each for name, each in observation.fixed.items() if name in names},
    )


def _urls(members: Sequence[Member]) -> set[str]:
    return {each.url for each in members if each.url}


def _served_commit(found: steps.Findings, revisions: RolloutState) -> str | None:
    """While engines are replaced, the old one until the last of them has gone."""
    oldest_first = sorted(found.workloads.engines, key=lambda each: each.is_current)
    return next(
        (found.commits[each.name] for each in oldest_first if each.name in found.commits),
        revisions.stable.commit,
    )


def _reported_defaults(spec: Spec, workloads: Workloads, observation: Observation) -> EngineDefaults | None:
    """For a runtime that chooses its own, from an engine that was started from this spec."""
    if runtime_of(spec).policy(spec, None).defaults:
        return None
    started = {each.name: (each.config.capacity, each.knobs) for each in observation.replicas}
    started |= {name: (each.capacity, each.knobs) for name, each in observation.fixed.items()}
    current = [started[each.name] for each in workloads.engines if each.is_current and each.name in started]
    # On mixed hardware, the least is what every engine can take.
    choices = (capacity.in_full(knobs.gpu_memory_utilization) for capacity, knobs in current)
    least = min(choices, key=astuple, default=None)
    return EngineDefaults(knobs=least, subject=spec.policy().subject) if least else None


def _scaled(spec: Spec, scaling: ScalingState | None) -> Spec:
    """The autoscaler's count lives in status. The stored spec is Git's, and is never written."""
    return spec.with_replicas(scaling.replicas) if scaling else spec
