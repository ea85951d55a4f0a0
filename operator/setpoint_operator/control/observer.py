"""Asks a deployment's engines and gateways how they are, and gives them their knobs and adapters."""

import asyncio
from collections.abc import Callable, Sequence
from dataclasses import astuple, dataclass, replace

import aiohttp

from setpoint_operator.control.engine_admin import EngineAdmin
from setpoint_operator.control.plan import Plan
from setpoint_operator.control.rollout import steps
from setpoint_operator.control.rollout.canary import Arms
from setpoint_operator.control.workloads import Member, Workloads
from setpoint_operator.runtimes import runtime_of
from setpoint_operator.spec import Spec
from setpoint_operator.status import AdapterState, AdapterStatus, EngineDefaults
from setpoint_operator.status.rollout import Stage
from setpoint_tuner.controller import SetKnobs
from setpoint_tuner.live.monitor import Monitor
from setpoint_tuner.observation import Observation
from setpoint_tuner.slo import Slo

_OUTCOMES_IN_ALL, _FEWEST_OUTCOMES = 60_000, 300


@dataclass(frozen=True)
class Seen:
    progress: steps.Progress
    stable: Observation  # only the stable engines, with every request
    everything: Observation
    defaults: EngineDefaults | None  # if an engine has reported them
    adapters: list[AdapterStatus]
    refusal: str | None  # of the knobs that were last set


class Observer:
    def __init__(self, session: aiohttp.ClientSession, deployments: Callable[[], int]) -> None:
        self._monitor = Monitor(session)
        self._engines = EngineAdmin(session)
        self._deployments = deployments
        self._arms = Arms()
        self._refusal: str | None = None

    async def observe(self, plan: Plan, workloads: Workloads, adapters: list[AdapterStatus]) -> Seen:
        """`adapters` are as they were last seen."""
        token, engines = workloads.admin_token, [*workloads.engines, *workloads.canaries]
        gateways = [gateway.url for gateway in workloads.gateways if gateway.url and gateway.ready]
        self._engines.keep_only([*engines, *workloads.checks])
        can_pin = runtime_of(plan.stable).can_pin(plan.stable)
        everything, commits, (adapters, broken_adapter) = await asyncio.gather(
            self._monitor.observe({engine.name: engine.url for engine in engines}, gateways, token),
            self._engines.commits([*(workloads.engines if can_pin else ()), *workloads.checks], token),
            self._sync_adapters(plan, workloads, adapters),
        )
        self._monitor.forget_all_but(outcomes_to_keep(self._deployments(), plan.policy.slo))

        candidate = plan.revisions.candidate
        if not (candidate and candidate.stage is Stage.CANARY):
            self._arms = Arms()
        elif everything.outcomes is not None:
            canaries = _urls([each for each in workloads.canaries if each.is_current])
            self._arms = self._arms.updated(
                everything.outcomes, canaries, _urls(workloads.engines), candidate.since
            )
        stable = _only(everything, workloads.engines)
        arms = Arms() if everything.outcomes is None else self._arms  # missing data decides nothing
        progress = steps.Progress(workloads, commits, arms, broken_adapter)
        defaults = _reported_defaults(plan.stable, workloads, stable)
        return Seen(progress, stable, everything, defaults, adapters, self._refusal)

    async def set_knobs(self, actions: list[SetKnobs], workloads: Workloads) -> None:
        token = workloads.admin_token
        refusals = await asyncio.gather(*(self._monitor.set_knobs(each, token) for each in actions))
        # A refused trial is voided by the tuner. Refused lasting knobs need a person, unless the engine is
        # being replaced: the edit that set them may also have raised its capacity or memory.
        current = {engine.url for engine in workloads.engines if engine.is_current}
        answers = zip(refusals, actions, strict=True)
        self._refusal = next(
            (why for why, each in answers if why and not each.lease and each.url in current), None
        )

    async def _sync_adapters(
        self, plan: Plan, workloads: Workloads, last: list[AdapterStatus]
    ) -> tuple[list[AdapterStatus], str | None]:
        """Also gives why one that the stable engines serve has failed on the canary."""
        token, canary = workloads.admin_token, plan.rollout.canary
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


def outcomes_to_keep(deployments: int, slo: Slo) -> int:
    return max(_OUTCOMES_IN_ALL // max(1, deployments), _FEWEST_OUTCOMES, 2 * slo.requests_needed)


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
