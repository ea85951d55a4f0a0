"""An engine with the real scheduler, leases and records, and a clock in place of the model."""

import random
from collections.abc import Callable
from dataclasses import dataclass, field
from hashlib import blake2b
from itertools import count, pairwise

from setpoint_engine.core.config import SchedulerConfig
from setpoint_engine.core.fingerprints import HASH_BYTES, marks
from setpoint_engine.core.knobs import Knob, Knobs
from setpoint_engine.core.lease import KnobsInForce, Lease
from setpoint_engine.core.plan import StepPlan
from setpoint_engine.core.records import DraftRecord, PrefillRate, StepRecord
from setpoint_engine.core.request import Request, Stage
from setpoint_engine.core.scheduler import Scheduler
from setpoint_engine.core.wire import Load, Progress
from setpoint_tuner.twin.cost import Clock
from setpoint_tuner.workload import Arrival

_ids = count()


@dataclass
class Drafter:
    acceptance: float  # of each drafted token, for the average request
    seconds: float = 0.0  # for each place ahead

    def draft(self, plan: StepPlan, rng: random.Random) -> tuple[dict[int, int], float]:
        """Returns how many of each request's drafts hold, and the seconds that it took."""
        accepted = {}
        for chunk in plan.chunks:
            chance = self.acceptance ** (0.5, 1, 1.5)[chunk.request_id % 3]  # some texts are easier
            holds = [rng.random() < chance for _ in range(chunk.lookahead)]
            accepted[chunk.request_id] = [*holds, False].index(False)
            for _ in holds:
                plan.add_draft(chunk, 0)
        return accepted, self.seconds * plan.lookahead


@dataclass(eq=False, slots=True)
class Job:
    request: Request
    arrival: float
    trace_id: str = ""
    stamps: list[float] = field(default_factory=list)  # when each token came
    on_news: Callable[[], None] = lambda: None  # its first token, or its last

    @property
    def is_done(self) -> bool:
        return self.request.stage is Stage.FINISHED

    @property
    def gaps_ms(self) -> tuple[int, ...]:
        return tuple([round(1000 * (later - earlier)) for earlier, later in pairwise(self.stamps)])

    def progress(self) -> Progress:
        request = self.request
        left, is_running = max(0, request.prompt_length - request.computed), request.stage is Stage.RUNNING
        return Progress(self.trace_id, 0, 1, is_running, left, len(self.stamps))


class Engine:
    """Its caller keeps the time: `begin` says how long a step takes, and `complete` ends it."""

    def __init__(
        self,
        config: SchedulerConfig,
        knobs: Knobs,
        clock: Clock,
        rng: random.Random,
        now: float,
        drafter: Drafter | None = None,
    ) -> None:
        self.scheduler = Scheduler(config, knobs)
        self.in_force = KnobsInForce(knobs, knobs, now)
        self.jobs: dict[int, Job] = {}
        self._clock, self._rng, self._drafter = clock, rng, drafter
        self._prefill_rate = PrefillRate()
        self._salt = b"%d" % next(_ids)
        self._is_short_of_memory = False

    def set_knobs(self, knobs: Knobs, lease: Lease | None, now: float) -> None:
        self.scheduler.config.check(knobs)
        self.in_force = self.in_force.set(knobs, lease, now)

    def add(self, what: Arrival, now: float, trace_id: str = "", prompt: list[int] | None = None) -> Job:
        """A probe sends a `prompt` of real tokens, which the scheduler hashes for itself."""
        request = Request(next(_ids), prompt or [0] * what.prompt_tokens, what.output_tokens)
        request.computed = min(what.cached_tokens, what.prompt_tokens - 1)
        if self.scheduler.config.prefix_caching and not prompt:
            request.block_hashes = _name_blocks(what, request.id, self.scheduler.config.memory.block_size)
        self.scheduler.add(request)
        job = self.jobs[request.id] = Job(request, now, trace_id)
        return job

    def prefixes_of(self, job: Job) -> bytes:
        """As in a record, but from the names of its blocks."""
        names, size = job.request.block_hashes, self.scheduler.config.memory.block_size
        known = marks(min(job.request.most_computed, len(names) * size))
        return b"".join(
            blake2b(names[(mark - 1) // size], digest_size=HASH_BYTES, key=self._salt).digest()
            for mark in known
        )

    def drop(self, job: Job) -> None:
        """Not in the middle of a step that has it."""
        self.scheduler.finish(job.request)
        del self.jobs[job.request.id]

    def begin(self, now: float, slowness: float = 1) -> StepRecord:
        scheduler, noise = self.scheduler, self._clock.noise
        self.in_force = self.in_force.at(now)
        if scheduler.knobs is not self.in_force.current:
            scheduler.set_knobs(self.in_force.current)
        plan = scheduler.schedule()
        sampled = {chunk.request_id: 0 for chunk in plan.chunks if chunk.samples}
        drafter = self._drafter if plan.lookahead else None
        accepted, drafting = drafter.draft(plan, self._rng) if drafter else ({}, 0)
        rows = (plan.decodes + plan.drafts, len(sampled) + plan.drafts)
        seconds = self._clock.seconds(plan.prefill_tokens, *rows, plan.prefill_context, plan.decode_context)
        record = StepRecord(
            start=now,
            seconds=seconds * slowness * self._rng.lognormvariate(-(noise**2) / 2, noise) + drafting,
            revision=self.in_force.revision,
            prefill_tokens=plan.prefill_tokens,
            recomputed_tokens=plan.recomputed_tokens,
            decodes=plan.decodes,
            sampled=len(sampled) + sum(accepted.values()),
            context=plan.prefill_context + plan.decode_context,
            blocks=scheduler.kv.pool.used,
            running=len(scheduler.running),
            waiting=scheduler.num_waiting,
            preemptions=plan.preemptions,
            held_by=tuple(plan.held_by),
            decode_context=plan.decode_context,
            drafts=DraftRecord.of(plan, accepted, drafting)
            if scheduler.knobs.num_speculative_tokens
            else None,
        )
        self._step = plan, sampled, accepted, record
        return record

    def complete(self) -> list[Job]:
        """Returns the jobs that got their first token or their last."""
        plan, sampled, accepted, record = self._step
        self.scheduler.complete(plan, sampled, accepted)
        self._prefill_rate.observe(record)
        self._is_short_of_memory = Knob.MEMORY in plan.held_by
        now, news = record.start + record.seconds, []
        for request_id in sampled:
            job = self.jobs[request_id]
            if not job.stamps or job.request.stage is Stage.FINISHED:
                news.append(job)
            job.stamps.append(now)
        for request_id, kept in accepted.items():
            self.jobs[request_id].stamps += [now] * kept
        for job in news:
            if job.is_done:
                del self.jobs[job.request.id]
        return news

    def load(self) -> Load:
        knobs, pool = self.in_force.current, self.scheduler.kv.pool
        return Load(
            gateway_only=False,
            max_num_seqs=knobs.max_num_seqs,
            token_budget=knobs.max_num_batched_tokens,
            prefill_tokens_per_second=self._prefill_rate.value,
            kv_tokens=pool.limit * self.scheduler.config.memory.block_size,
            kv_usage=pool.used / pool.limit,
            is_short_of_memory=self._is_short_of_memory and bool(self.jobs),
            requests=[job.progress() for job in self.jobs.values()],
        )


def _name_blocks(what: Arrival, unique: int, block_size: int) -> list[bytes]:
    """Stands in for hashes of tokens."""
    names = []
    for name, end in what.spans:
        names += [b"%d/%d" % (name, index) for index in range(len(names), end // block_size)]
    blocks = (what.prompt_tokens + what.output_tokens) // block_size
    return names + [b"%d:%d" % (unique, index) for index in range(len(names), blocks)]
