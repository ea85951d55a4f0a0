"""The real gateway's queue, shedding, routing and outcomes, with calls in place of HTTP."""

import asyncio
import time
from collections.abc import Callable, Mapping
from typing import Any

from setpoint_engine.core.wire import Usage
from setpoint_gateway.config import PoolConfig
from setpoint_gateway.demand import Demand
from setpoint_gateway.engines.backend import Backend
from setpoint_gateway.engines.fleet import Fleet, ProbeTiming
from setpoint_gateway.engines.link import Link
from setpoint_gateway.errors import RefusalError
from setpoint_gateway.outcomes import new_outcome
from setpoint_gateway.pool import Pool
from setpoint_gateway.tenancy.tenants import Tenant
from setpoint_gateway.ticket import Ticket
from setpoint_tuner.workload import Arrival
from testkit.simulation.engine import Job
from testkit.simulation.pod import Pod

URL = "http://gateway"
FindPod = Callable[[str], Pod | None]


class _Fleet(Fleet):
    def __init__(self, link: Link, tasks: asyncio.TaskGroup, find: FindPod) -> None:
        super().__init__(link, tasks, ProbeTiming())
        self._find = find

    async def _probe(self, backend: Backend) -> int | None:
        if not (pod := self._find(backend.url)):
            return None
        backend.hear(pod.load(), (), time.monotonic())
        return 200


class Gateway:
    def __init__(self, tasks: asyncio.TaskGroup, find: FindPod) -> None:
        link = Link(None, "")
        self._pool = Pool(PoolConfig(name="simulated"), link, _Fleet(link, tasks, find))
        self._find = find
        self._everyone = Tenant("")
        self._jobs: dict[str, Job] = {}

    def configure(self, config: PoolConfig) -> None:
        self._pool.configure(config, tenants=0, pools=1)
        self._pool.fleet.replace(config.engines, config.canary)

    async def answer(
        self, _method: str, _path: str, query: Mapping[str, Any], *_: object
    ) -> tuple[int, object]:
        """As at /admin/outcomes."""
        report = self._pool.outcomes.report(query.get("cursor", 0), len(self._pool.fleet.ready))
        for outcome in report.open:
            if (job := self._jobs.get(outcome.id)) and job.stamps:
                outcome.last_token = job.stamps[-1]
        return 200, report

    async def serve(self, what: Arrival) -> list[float]:
        """When each token came. There are none if the request was shed."""
        pool, ticket = self._pool, Ticket(new_outcome(), self._everyone)
        outcome, stamps, usage = ticket.outcome, [], None
        pool.outcomes.open(outcome)
        demand = Demand(prompt_tokens=what.prompt_tokens, max_tokens=what.output_tokens, blocks=what.prefix)
        ticket.charge(ticket.expect(demand, 0))
        if percent := pool.fleet.canary_percent:
            ticket.is_for_canary = pool.fleet.split.takes(None, percent)
        try:
            backend = await pool.dispatcher.place(ticket)
            async with (pod := self._find(backend.url)).lender.serving_a_user():
                stamps = await self._stream(what, ticket, backend, pod)
            outcome.ending, outcome.last_token = "ok", stamps[-1]
            usage = Usage(what.prompt_tokens, 0, len(stamps))
        except RefusalError:
            outcome.ending = "shed"
        finally:
            pool.dispatcher.release(ticket)
            self._jobs.pop(outcome.id, None)
        outcome.end = time.monotonic()
        ticket.settle(usage)
        if usage:
            pool.dispatcher.observe_answer(ticket, outcome.end)
        pool.outcomes.close(outcome)
        return stamps

    async def _stream(self, what: Arrival, ticket: Ticket, backend: Backend, pod: Pod) -> list[float]:
        news, outcome = asyncio.Event(), ticket.outcome
        job = self._jobs[outcome.id] = pod.add(what, outcome.id)
        job.on_news = news.set
        try:
            async with backend.serving() as ticket.deadline:
                await news.wait()
        except TimeoutError:
            pod.give_up(job)
            raise ticket.recall from None
        finally:
            ticket.deadline = None
        outcome.first_token = job.stamps[0]
        self._pool.dispatcher.observe_first_output(ticket, 1, outcome.first_token)
        ticket.saw_output(1, outcome.first_token)
        if not job.is_done:
            news.clear()
            await news.wait()
        return job.stamps
