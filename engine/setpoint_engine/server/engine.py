"""The engine as HTTP sees it. Everything here runs on the event loop, and nothing waits for a step."""

import asyncio
import faulthandler
import logging
import time
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Mapping
from contextlib import asynccontextmanager
from dataclasses import replace

from setpoint_engine.core.errors import RequestError
from setpoint_engine.core.knobs import Knob
from setpoint_engine.core.lease import Lease
from setpoint_engine.core.records import Claimed, EngineReport, Ledger, OpenRecord
from setpoint_engine.core.wire import NOT_READY, Load, Usage, is_probe
from setpoint_engine.lending import Lender
from setpoint_engine.model.loading.model import LoadedModel
from setpoint_engine.server.adapters import starting_adapters
from setpoint_engine.server.chat.dialect import recognise
from setpoint_engine.server.errors import ApiError
from setpoint_engine.server.jobs.grammars import GrammarCache
from setpoint_engine.server.jobs.job import Job
from setpoint_engine.server.live_knobs import LiveKnobs
from setpoint_engine.server.metrics import Metrics
from setpoint_engine.server.relay import Relay
from setpoint_engine.server.settings import EngineSettings
from setpoint_engine.server.sharing.caller import Caller
from setpoint_engine.server.sharing.visits import Visits
from setpoint_engine.server.sharing.workers import Workers
from setpoint_engine.server.step_loop import Results, StepLoop

logger = logging.getLogger(__name__)

_WORKER_THREADS = 2
# For bodies, and again for jobs. On a CPU they come out of what the memory plan sets aside for serving.
_REQUEST_BYTES, _REQUEST_BYTES_BESIDE_A_GPU = 32 << 20, 512 << 20


class Engine:
    def __init__(
        self,
        settings: EngineSettings,
        model: LoadedModel,
        steps: StepLoop,
        metrics: Metrics,
        commit: str | None,
    ) -> None:
        self.settings = settings
        self.commit = commit  # on the hub
        self.model = model
        self.steps = steps
        self._metrics = metrics
        self.config = steps.scheduler.config
        self.knobs = LiveKnobs(self.config, steps.scheduler.knobs, steps.set_knobs)
        self.lender = Lender(self.change_knobs)
        on_gpu = model.shards.local.device.has_own_memory
        self.visits = Visits(_REQUEST_BYTES_BESIDE_A_GPU if on_gpu else _REQUEST_BYTES)
        self.workers = Workers(_WORKER_THREADS, self.visits.presence)
        parsers = (settings.tool_call_parser, settings.reasoning_parser)
        self.dialect = recognise(model.chat_template, model.tokenizer, *parsers)
        self.grammars = GrammarCache(
            model.grammars, self.dialect, self.workers, self.visits.presence, metrics
        )
        self.adapters = starting_adapters(settings, model, steps)
        self.draining = False
        self.gateway_only = settings.gateway_only
        self._open: dict[int, Job] = {}  # by request id, as is the next
        self._in_step_loop: dict[int, Job] = {}  # also those that are cancelled, until it has heard
        self._open_by_rank: Counter[int] = Counter()
        self._stalled = False
        self._ledger = Ledger()
        self._is_short_of_memory = False

    @property
    def problem(self) -> str | None:
        stalled = f"a step has made no progress for {self.settings.stall_seconds:g} s"
        return self.steps.failure or (stalled if self._stalled else None)

    @property
    def is_idle(self) -> bool:
        return not self._open

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        self.steps.start(Relay(asyncio.get_running_loop(), self._deliver).publish)
        watchdog = asyncio.create_task(self._watch_progress())
        try:
            yield
        finally:
            watchdog.cancel()
            self.steps.stop()
            self.workers.close()

    async def change_knobs(self, changes: Mapping[str, object], lease: Lease | None) -> None:
        self.knobs.set(self.knobs.current.updated(changes), lease)

    def check_ready(self) -> None:
        if self.problem or self.draining:
            cause = self.problem or "it is shutting down"
            raise ApiError(503, f"the engine takes no requests: {cause}", code=NOT_READY)

    @property
    def served(self) -> dict[str, str]:
        """By each name that clients can use, the hub id or folder behind it."""
        ready = {name: each.source for name, each in self.adapters.entries.items() if each.state == "Ready"}
        return dict.fromkeys(self.settings.names, self.settings.model) | ready

    def adapter_named(self, name: str | None) -> int:
        """The runner's id for it, or 0 for the base model."""
        if name is None or name in self.settings.names:
            return 0
        if not (entry := self.adapters.entries.get(name)):
            problem = f"is not served here; use {' or '.join(self.served)}"
        elif entry.loaded is not None:
            return entry.loaded
        elif entry.state == "Loading":
            raise ApiError(503, f"adapter {name!r} is still loading", param="model", code="model_loading")
        else:
            problem = "is an adapter that failed to load; the engine's log has the cause"
        raise ApiError(404, f"model {name[:200]!r} {problem}", param="model", code="model_not_found")

    def check_room(self, caller: Caller, choices: int) -> None:
        """A lower class can't fill the queue against a better one."""
        self.check_ready()
        room = self.knobs.current.max_num_seqs + self.settings.max_waiting
        if choices > room:
            raise RequestError(f"prompts times n must be at most {room} on this engine, not {choices}", "n")
        # Requests that are still being read or written count too.
        taken = (self._open_by_rank, self.visits.presence.open)
        sequences, visits = (sum(each[rank] for rank in range(caller.rank + 1)) for each in taken)
        if sequences + choices > room or visits > 2 * room:
            self._metrics.observe_refusal()
            raise ApiError(
                503, f"the queue is full at {self.settings.max_waiting} requests", code="queue_full"
            )

    def submit(self, job: Job, model: str | None) -> None:
        self.check_room(job.caller, len(job.generations))
        adapter = self.adapter_named(model)  # again: it may have been dropped while the job was built
        for each in job.generations:
            each.request.adapter = adapter
        if job.length_gives_way:
            longest = self.config.longest_request(self.knobs.current)
            for each in job.generations:
                room = max(1, each.sampler.params.min_tokens, longest - each.request.prompt_length)
                each.request.max_tokens = min(each.request.max_tokens, room)
        for first, *_ in job.families:
            self.config.check_fits(self.knobs.current, first.request.prompt_length, first.request.max_tokens)
        self._open |= dict.fromkeys(job.choice_of, job)
        self._in_step_loop |= dict.fromkeys(job.choice_of, job)
        self._open_by_rank[job.caller.rank] += len(job.generations)
        job.enter_step_loop()
        self.steps.submit(job.families)

    def cancel(self, job: Job, reason: ApiError) -> None:
        """Stops whatever is left of a job. Harmless on one that has ended."""
        if unfinished := [key for key in job.choice_of if self._open.pop(key, None)]:
            self.steps.abort(unfinished)
            self._open_by_rank[job.caller.rank] -= len(unfinished)
            job.fail(reason)

    def cancel_all(self, reason: str) -> None:
        for job in set(self._open.values()):
            self.cancel(job, ApiError(500, reason))

    def render_metrics(self) -> bytes:
        # Counted here, so that a scrape during a long step sees the requests that came in meanwhile.
        waiting = max(0, len(self._open) - len(self.steps.scheduler.running))
        return self._metrics.render(self.knobs.current, waiting)

    def usage_of(self, trace_id: str) -> Awaitable[Usage] | None:
        """It comes when all work for that request has stopped."""
        return self.visits.final_bill(trace_id)

    def load(self) -> Load:
        knobs, pool = self.knobs.current, self.steps.scheduler.kv.pool
        users = [each for job in set(self._open.values()) if not is_probe((each := job.progress()).trace_id)]
        return Load(
            gateway_only=self.gateway_only,
            max_num_seqs=knobs.max_num_seqs,
            token_budget=knobs.max_num_batched_tokens,
            prefill_tokens_per_second=self._ledger.prefill_rate.value,
            kv_tokens=pool.limit * self.config.memory.block_size,
            kv_usage=pool.used / pool.limit,
            is_short_of_memory=self._is_short_of_memory and bool(users),
            requests=users,
            lent_until_crowd=self.lender.crowd,
        )

    def report(self, query: Mapping[str, str]) -> EngineReport:
        generations = (job.generations[job.choice_of[key]] for key, job in self._open.items())
        still_open = [(each.trace_id, OpenRecord.of(each.arrival, each.token_times)) for each in generations]
        return self._ledger.report(query, self.config, self.knobs.in_force, still_open, time.monotonic())

    def claim(self, query: Mapping[str, str]) -> Claimed:
        own, settings = self.knobs.claim(query), self.settings
        return Claimed(own, self.config.capacity, settings.names[0], f"{settings.model} {self.commit}")

    def _deliver(self, results: Results) -> None:
        # Records first: whoever sees a response end can then find its record.
        for record in results.requests:
            self._ledger.add_request(replace(record, lease=self.knobs.lease_since(record.arrival)))
        if results.step:
            self._ledger.add_step(
                results.step, is_for_probe=is_probe(self.knobs.lease_since(results.step.start))
            )
            self._is_short_of_memory = Knob.MEMORY in results.step.held_by
        for delta in results.deltas:
            if job := self._open.get(delta.request_id):
                if failure := job.put(delta):
                    self.cancel(job, failure)
                elif delta.ending:
                    del self._open[delta.request_id]
                    self._open_by_rank[job.caller.rank] -= 1
        self._let_go(results.ended)
        if self.steps.failure:
            self.cancel_all(self.steps.failure)
        if self.steps.has_died:
            self._let_go(list(self._in_step_loop))

    def _let_go(self, request_ids: list[int]) -> None:
        for request_id in request_ids:
            if job := self._in_step_loop.pop(request_id, None):
                job.leave_step_loop(request_id)

    async def _watch_progress(self) -> None:
        # Counting checks, not seconds, so that a suspended laptop doesn't wake up to a stall.
        checks, unchanged, seen = 10, 0, (-1, -1)
        while True:
            await asyncio.sleep(self.settings.stall_seconds / checks)
            progress = (self.steps.turns, self.steps.runner.progress)
            has_work = self._open or self.steps.scheduler.running
            unchanged = unchanged + 1 if has_work and progress == seen else 0
            seen, self._stalled = progress, unchanged >= checks
            if unchanged == checks:
                faulthandler.dump_traceback(2)  # where each thread is
                logger.error("%s", self.problem)
            if self.problem:
                self.cancel_all(self.problem)
