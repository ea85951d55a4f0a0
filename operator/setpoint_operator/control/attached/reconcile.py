"""Each pass finds the engines, claims and observes them, decides, saves, and only then sets knobs."""

import asyncio
import time
from collections.abc import Callable
from dataclasses import replace
from typing import Any, Protocol

import aiohttp

from setpoint_operator.control.attached.claims import Claims, Target, claim
from setpoint_operator.control.attached.decision import Seen, next_status
from setpoint_operator.control.backend import Journal, StalledError
from setpoint_operator.control.loop import PASS_SECONDS, ControlLoop
from setpoint_operator.control.observer import outcomes_to_keep
from setpoint_operator.spec import TunerSpec
from setpoint_operator.status import TunerStatus
from setpoint_tuner.live.attached import AttachedMonitor
from setpoint_tuner.observation import Observation


class TunerBackend(Journal, Protocol):
    async def find(self, spec: TunerSpec) -> Target: ...


class TunerReconciler(ControlLoop):
    def __init__(
        self,
        backend: TunerBackend,
        session: aiohttp.ClientSession,
        status: TunerStatus,
        clock: Callable[[], float] = time.time,
        **settings: Any,
    ) -> None:
        super().__init__(backend, status, clock, **settings)
        self._backend, self._session = backend, session
        self._monitor = AttachedMonitor(session)
        self._target: Target | None = None
        self._refusal: str | None = None

    @property
    def interval(self) -> float:
        return PASS_SECONDS if self._has_trial else self._quiet_interval

    @property
    def _has_trial(self) -> bool:
        return bool(self.status.tuning and self.status.tuning.trial)

    async def reconcile(self, spec: TunerSpec, generation: int) -> None:
        try:
            target = self._target = await self._backend.find(spec)
        except StalledError as error:
            await self.stall(error, generation)
            return
        claims = await claim(self._session, target)
        seen = Seen(target, claims, await self._observe(target, claims), self._refusal)
        self._monitor.forget_all_but(outcomes_to_keep(self._deployments(), spec.slo.as_slo()))
        status, actions = await self._think(
            lambda: next_status(self._stamp(generation), spec, seen, self._advisor),
            is_guarding=self._has_trial,
        )
        await self._save(status)
        # One whose claim went unanswered may have other flags.
        urls = {each.url for each in target.engines if each.name in claims.held}
        actions = [each for each in actions if each.url in urls]
        refusals = await asyncio.gather(
            *(self._monitor.set_knobs(each, target.token, holder=target.holder) for each in actions)
        )
        lasting = (why for why, each in zip(refusals, actions, strict=True) if not each.lease)
        self._refusal = next(filter(None, lasting), None)

    async def stall(self, error: StalledError, generation: int) -> None:
        await self.let_go()
        await self._save(self._stamp(generation).halted("Stalled", error.reason, str(error)))

    async def let_go(self) -> None:
        """Its claims would end by themselves, but later."""
        if target := self._target:
            self._target = None
            await claim(self._session, target, seconds=0)

    async def _observe(self, target: Target, claims: Claims) -> Observation:
        readable = {
            each.name: each.url for each in target.engines if each.url and each.name not in claims.problems
        }
        observation = await self._monitor.observe(readable, target.routers, target.token)
        answering = {*claims.held, *claims.problems, *(each.name for each in observation.replicas)}
        return replace(
            observation,
            members=frozenset(each.name for each in target.engines),
            starting=frozenset(
                each.name for each in target.engines if not (each.ready or each.name in answering)
            ),
        )
