"""An engine's pod on the event loop: it starts, steps, answers the admin routes, and drains."""

import asyncio
import math
import time
from collections.abc import Callable, Mapping
from typing import Any

from setpoint_engine.core.errors import SettingError
from setpoint_engine.core.knobs import Knobs
from setpoint_engine.core.lease import Lease
from setpoint_engine.core.records import EngineReport, RequestRecord, StepRecord
from setpoint_operator.control.workloads import Member
from setpoint_tuner.workload import Arrival
from testkit.simulation.engine import Engine, Job

_NEW_NODE_SECONDS = 600  # for so long the operator expects a cluster to find room


class Pod:
    def __init__(self, name: str, revision: str, slowness: Callable[[float], float]) -> None:
        self.name, self.url, self.revision = name, f"http://{name}", revision
        self.engine: Engine | None = None  # until it has a node
        self.ready_at = math.inf
        self._created_at = time.monotonic()
        self._slowness = slowness
        self._is_stepping = False
        self._given_up: list[Job] = []
        # Only the monitor reads records, so each is kept until it has.
        self._steps: list[StepRecord] = []
        self._requests: list[RequestRecord] = []

    @property
    def is_ready(self) -> bool:
        return time.monotonic() >= self.ready_at

    def as_member(self, revision: str) -> Member:
        is_current = revision == self.revision
        if self.engine:
            return Member(self.name, self.url, self.is_ready, is_current)
        is_young = time.monotonic() - self._created_at < _NEW_NODE_SECONDS
        return Member(self.name, None, False, is_current, "no node has room", True, is_young)

    def add(self, what: Arrival, trace_id: str) -> Job:
        job = self.engine.add(what, time.monotonic(), trace_id)
        if not self._is_stepping:
            self._begin_step()
        return job

    def give_up(self, job: Job) -> None:
        self._given_up.append(job)

    def answer(self, method: str, path: str, query: Mapping[str, str], body: Any) -> tuple[int, object]:
        engine, now = self.engine, time.monotonic()
        engine.in_force = engine.in_force.at(now)
        if (method, path) == ("GET", "/admin/records"):
            return 200, self._report(now)
        if (method, path) == ("PATCH", "/admin/knobs"):
            try:
                engine.set_knobs(Knobs().updated(body), Lease.asked_by(query), now)
            except SettingError as error:
                return 400, {"error": {"message": str(error)}}
            return 200, body
        return 404, {}

    def _begin_step(self) -> None:
        now = time.monotonic()
        self._is_stepping, record = True, self.engine.begin(now, self._slowness(now))
        asyncio.get_running_loop().call_at(now + record.seconds, self._end_step, record)

    def _end_step(self, record: StepRecord) -> None:
        self._steps.append(record)
        for job in self.engine.complete():
            if job.is_done:
                self._requests.append(self._record_of(job))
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

    def _report(self, now: float) -> EngineReport:
        in_force, jobs = self.engine.in_force, self.engine.jobs.values()
        steps, requests, self._steps, self._requests = self._steps, self._requests, [], []
        return EngineReport(
            instance=self.name,
            now=now,
            config=self.engine.scheduler.config,
            knobs=in_force.current,
            revision=in_force.revision,
            revision_start=in_force.revision_start,
            lease=in_force.lease,
            steps=steps,
            step_cursor=0,
            requests=requests,
            request_cursor=0,
            first_tokens={job.trace_id: job.stamps[0] - job.arrival for job in jobs if job.stamps},
        )
