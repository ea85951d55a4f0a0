"""An engine's pod on the event loop: it starts, steps, answers the admin routes, and drains."""

import asyncio
import math
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from setpoint_engine.core.errors import SettingError
from setpoint_engine.core.lease import ClaimedError, Lease
from setpoint_engine.core.records import Claimed, EngineReport, OpenRecord, RequestRecord, StepRecord
from setpoint_engine.core.wire import REQUEST_ID_HEADER, Load, is_probe
from setpoint_engine.lending import Lender, LoanEndedError, terms_in
from setpoint_operator.control.workloads import Member
from setpoint_tuner.workload import Arrival
from testkit.simulation.engine import Engine, Job

_NEW_NODE_SECONDS = 600  # for so long the operator expects a cluster to find room


@dataclass
class _Unread:
    """Users' records have one reader and a probe's another, so each is kept only until then."""

    steps: list[StepRecord] = field(default_factory=list)
    requests: list[RequestRecord] = field(default_factory=list)


class Pod:
    def __init__(self, name: str, revision: str, slowness: Callable[[float], float]) -> None:
        self.name, self.url, self.revision = name, f"http://{name}", revision
        self.engine: Engine | None = None  # until it has a node
        self.ready_at = math.inf
        self._created_at = time.monotonic()
        self._slowness = slowness
        self._is_stepping = self._is_for_probe = False
        self._given_up: list[Job] = []
        self._unread = {False: _Unread(), True: _Unread()}  # by whether they are a probe's
        self.lender = Lender(self._change_knobs)

    @property
    def is_ready(self) -> bool:
        return time.monotonic() >= self.ready_at

    def as_member(self, revision: str) -> Member:
        is_current = revision == self.revision
        if self.engine:
            return Member(self.name, self.url, self.is_ready, is_current)
        is_young = time.monotonic() - self._created_at < _NEW_NODE_SECONDS
        return Member(self.name, None, False, is_current, "no node has room", True, is_young)

    def add(self, what: Arrival, trace_id: str, prompt: list[int] | None = None) -> Job:
        job = self.engine.add(what, time.monotonic(), trace_id, prompt)
        if not self._is_stepping:
            self._begin_step()
        return job

    def give_up(self, job: Job) -> None:
        self._given_up.append(job)

    def load(self) -> Load:
        load = self.engine.load()
        users = [each for each in load.requests if not is_probe(each.trace_id)]
        is_short = load.is_short_of_memory and bool(users)
        return replace(load, requests=users, is_short_of_memory=is_short, lent_until_crowd=self.lender.crowd)

    async def answer(
        self, method: str, path: str, query: Mapping[str, Any], body: Any, headers: Mapping[str, str]
    ) -> tuple[int, object]:
        self.engine.in_force = self.engine.in_force.at(time.monotonic())
        try:
            match method, path:
                case "GET", "/admin/records":
                    return 200, self._report(query)
                case "PATCH", "/admin/knobs":
                    await self._change_knobs(body, Lease.asked_by(query))
                    return 200, body
                case "PUT", "/admin/claim":
                    claimed = self.engine.in_force = self.engine.in_force.claimed(query, time.monotonic())
                    return 200, Claimed(
                        claimed.claim.own_knobs, self.engine.scheduler.config.capacity, "simulated", ""
                    )
                case "PUT", "/admin/probe":
                    return 200, await self.lender.lend(terms_in(body))
                case "POST", "/v1/completions":
                    await self._serve_a_probe(body, headers[REQUEST_ID_HEADER])
                    return 200, {}
        except (SettingError, LoanEndedError, ClaimedError) as error:
            return 400 if isinstance(error, SettingError) else 409, {"error": {"message": str(error)}}
        return 404, {}

    async def _change_knobs(self, changes: Mapping[str, float], lease: Lease | None) -> None:
        self.engine.set_knobs(self.engine.in_force.current.updated(changes), lease, time.monotonic())

    async def _serve_a_probe(self, body: Mapping[str, Any], request_id: str) -> None:
        async with self.lender.serving_a_probe(request_id) as end:
            what = Arrival(0, len(body["prompt"]), body["max_tokens"])
            job, done = self.add(what, request_id, body["prompt"]), asyncio.Future[None]()
            job.on_news = lambda: done.set_result(None) if job.is_done else None
            try:
                await asyncio.wait([done, end], return_when=asyncio.FIRST_COMPLETED)
            finally:
                if not job.is_done:
                    self.give_up(job)
            if end.done():
                raise LoanEndedError(end.result())

    def _begin_step(self) -> None:
        now = time.monotonic()
        self._is_stepping, record = True, self.engine.begin(now, self._slowness(now))
        self._is_for_probe = is_probe(self.engine.in_force.lease)
        asyncio.get_running_loop().call_at(now + record.seconds, self._end_step, record)

    def _end_step(self, record: StepRecord) -> None:
        self._unread[self._is_for_probe].steps.append(record)
        for job in self.engine.complete():
            if job.is_done:
                self._unread[is_probe(job.trace_id)].requests.append(self._record_of(job))
            job.on_news()
        while self._given_up:
            if not (job := self._given_up.pop()).is_done:
                self.engine.drop(job)
        self._is_stepping = False
        if self.engine.jobs:
            self._begin_step()

    def _record_of(self, job: Job) -> RequestRecord:
        request = job.request
        return RequestRecord(
            trace_id=job.trace_id,
            arrival=job.arrival,
            prompt_tokens=request.prompt_length,
            cached_tokens=request.cached_tokens or 0,
            output_tokens=request.output_length,
            first_token=job.stamps[0] - job.arrival,
            gaps_ms=job.gaps_ms,
            latency=job.stamps[-1] - job.arrival,
            ending="length",
            revision=self.engine.in_force.revision,
            prefixes=self.engine.prefixes_of(job).hex(),
        )

    def _report(self, query: Mapping[str, Any]) -> EngineReport:
        in_force, is_for_probe = self.engine.in_force, "probe" in query
        unread, self._unread[is_for_probe] = self._unread[is_for_probe], _Unread()
        jobs = [job for job in self.engine.jobs.values() if not is_probe(job.trace_id)]
        return EngineReport(
            instance=self.name,
            now=time.monotonic(),
            config=self.engine.scheduler.config,
            knobs=in_force.current,
            revision=in_force.revision,
            revision_start=in_force.revision_start,
            lease=in_force.lease,
            steps=[] if is_for_probe and query["steps"] else unread.steps,
            step_cursor=0,
            requests=unread.requests,
            request_cursor=0,
            first_tokens={job.trace_id: job.stamps[0] - job.arrival for job in jobs if job.stamps},
            open=[OpenRecord.of(job.arrival, job.stamps) for job in jobs if "open" in query],
        )
