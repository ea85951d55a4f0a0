"""One probe from start to end: the deployment's own settings, and then each alternative."""

import asyncio
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass

import aiohttp

from setpoint_operator.control.plan import Plan
from setpoint_operator.control.probing.alternatives import patch_of, relative_price, spec_of
from setpoint_operator.control.rollout.revisions import has_same_files
from setpoint_operator.control.workloads import LOAD_SECONDS, ExtraEngine, Workloads
from setpoint_operator.manifest import ManifestError
from setpoint_operator.runtimes import runtime_of
from setpoint_operator.spec.alternatives import AlternativeSpec
from setpoint_tuner.deciding.promotion import Question
from setpoint_tuner.live.pool import Pool
from setpoint_tuner.probing.loan import Engine, Loan, ProbeError, borrowed
from setpoint_tuner.probing.probe import Probe
from setpoint_tuner.probing.ranking import cheapest_of, ranked
from setpoint_tuner.probing.sample import TrafficSample
from setpoint_tuner.probing.schedule import Progress, Wishes
from setpoint_tuner.probing.state import PROMOTED, SPEC, Measurement, RunningProbe, Setting

_LOOK_SECONDS = 0.5
_UNPRICED = "it isn't ranked, since that needs both its pricePerHour and the spec's"


@dataclass(frozen=True)
class Brief:
    """The deployment as it was when the probe began."""

    running: RunningProbe
    plan: Plan
    wishes: Wishes
    traffic: TrafficSample
    question: Question | None


class ProbeRun:
    """The control loop keeps `workloads` current, and makes `extra` true."""

    def __init__(
        self, brief: Brief, workloads: Workloads, session: aiohttp.ClientSession, pool: Pool | None
    ) -> None:
        self.brief, self.workloads = brief, workloads
        self.extra: ExtraEngine | None = None
        self._session = session
        self._has_replica = brief.running.replica is not None
        self._has_extra_since: float | None = None
        self._message = brief.running.cause
        running = brief.running
        self._probe = Probe(
            brief.traffic, brief.plan.policy.slo, running.seconds, running.number, pool, self._tell
        )

    @property
    def progress(self) -> Progress:
        since = self._has_extra_since if self.workloads.shares_hardware else None
        return Progress(self._message, self._has_replica, since)

    async def run(self) -> Measurement:
        brief, spec = self.brief, self.brief.plan.stable
        results = await self._measure_the_spec()
        prices = {each.name: 1.0 for each in results}
        for alternative in spec.tuning.alternatives or ():
            try:
                result, price = await self._measure_alternative(alternative)
            except (ManifestError, ProbeError) as error:
                result, price = Setting(name=alternative.name, problem=str(error)[:500].rstrip(".")), None
            results.append(result)
            prices |= {} if price is None else {result.name: price}
        results = ranked(results, prices, spec.price_per_hour)
        return Measurement(
            number=brief.running.number,
            time=time.time(),
            about=brief.wishes.about,
            alternatives=brief.wishes.alternatives,
            traffic=brief.traffic.lengths,
            results=results,
            cheapest=cheapest_of(results, prices),
        )

    async def _measure_the_spec(self) -> list[Setting]:
        running, plan = self.brief.running, self.brief.plan
        settings = {SPEC: plan.policy.start}
        if plan.tuner.knobs != plan.policy.start:
            settings[PROMOTED] = plan.tuner.knobs
        comparison = await self._probe.comparison(settings, self.brief.question)
        if not running.replica:
            async with self._extra_engine(
                SPEC, ExtraEngine(plan.stable, plan.knobs, plan.rollout.commit)
            ) as loan:
                return await comparison.measure(loan)
        url = next((each.url for each in self.workloads.engines if each.name == running.replica), None)
        engine = Engine(self._session, url or "", self.workloads.admin_token)
        if len(self.workloads.engines) > 1:
            results = await comparison.measure_between_crowds(
                lambda number: borrowed(engine, f"{running.name}-{number}", running.crowd)
            )
        else:
            async with borrowed(engine, running.name, running.crowd) as loan:
                results = await comparison.measure(loan)
        self._has_replica = False
        return results

    async def _measure_alternative(self, alternative: AlternativeSpec) -> tuple[Setting, float | None]:
        name, plan = alternative.name, self.brief.plan
        spec = spec_of(alternative, plan.stable)
        commit = plan.rollout.commit if has_same_files(spec, plan.stable) else None
        async with self._extra_engine(name, ExtraEngine(spec, None, commit)) as loan:
            report = await loan.read()
            policy = runtime_of(spec).policy(
                spec, report.config.capacity.in_full(report.knobs.gpu_memory_utilization)
            )
            self._tell(f"Tuning {name}.")
            knobs, question = await self._probe.tune(loan, policy)
            comparison = await self._probe.comparison({name: knobs}, question)
            (result,) = await comparison.measure(loan)
        price = relative_price(alternative, spec, plan.stable)
        changes = {
            "patch": patch_of(alternative, plan.stable, price, policy, knobs),
            "problem": _UNPRICED if price is None else None,
        }
        return result.model_copy(update=changes), price

    @asynccontextmanager
    async def _extra_engine(self, name: str, extra: ExtraEngine) -> AsyncIterator[Loan]:
        """One at a time, since the next may need the last one's room."""
        self._tell(f"Starting an extra engine for {name}.")
        last_seen = self.workloads
        while self.workloads is last_seen or self.workloads.extras or self.workloads.extra_problem:  # noqa: ASYNC110
            await asyncio.sleep(_LOOK_SECONDS)
        self.extra = extra
        try:
            engine = Engine(self._session, await self._url_once_ready(), self.workloads.admin_token)
            async with borrowed(engine, self.brief.running.name, 0) as loan:
                self._has_extra_since = time.time()
                yield loan
        finally:
            self.extra = self._has_extra_since = None

    async def _url_once_ready(self) -> str:
        deadline = time.monotonic() + LOAD_SECONDS
        while time.monotonic() < deadline:
            current = [each for each in self.workloads.extras if each.is_current]
            if url := next((each.url for each in current if each.ready), None):
                return url
            problems = (each.problem for each in current if not each.awaits_node)
            if problem := self.workloads.extra_problem or next(filter(None, problems), None):
                raise ProbeError(f"its engine didn't start: {problem}")
            await asyncio.sleep(_LOOK_SECONDS)
        raise ProbeError(f"its engine wasn't ready within {LOAD_SECONDS // 60} minutes")

    def _tell(self, message: str) -> None:
        self._message = message
