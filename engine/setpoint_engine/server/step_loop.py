"""The thread that runs the model: take in commands, schedule, execute, hand out the results.

While a device runs a step by itself, the last one's output is written and the next is planned.
"""

import logging
import queue
import threading
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from functools import partial

from setpoint_engine.core.errors import SettingError
from setpoint_engine.core.knobs import Knobs
from setpoint_engine.core.plan import StepPlan
from setpoint_engine.core.records import DraftRecord, Ending, RequestRecord, StepRecord
from setpoint_engine.core.scheduler import Scheduler
from setpoint_engine.model.drafting import Drafter
from setpoint_engine.model.memory.host import return_freed_memory
from setpoint_engine.model.runner import Adapter, Runner
from setpoint_engine.model.sampling.batch import Outcome
from setpoint_engine.model.sampling.row import BrokenModelError, Sampler, Token
from setpoint_engine.model.step import Step
from setpoint_engine.server.generation import Delta, Generation
from setpoint_engine.server.mask_turns import MaskTurns
from setpoint_engine.server.metrics import Metrics

logger = logging.getLogger(__name__)


@dataclass
class Results:
    """All that one turn of the loop produced. It crosses to the HTTP thread in one piece."""

    deltas: list[Delta] = field(default_factory=list)
    requests: list[RequestRecord] = field(default_factory=list)
    ended: list[int] = field(default_factory=list)  # ids of those requests
    step: StepRecord | None = None


@dataclass
class _Planned:
    """A step, from its plan to its record."""

    plan: StepPlan
    start: float
    knobs: Knobs
    revision: int
    blocks: int
    running: int
    waiting: int
    out_of_memory: bool = False
    drafts: DraftRecord | None = None


class StepLoop:
    """From `submit` to `stop`, its methods may be called from any thread, and act between two steps."""

    def __init__(
        self, scheduler: Scheduler, runner: Runner, metrics: Metrics, drafter: Drafter | None = None
    ) -> None:
        self.drafter = drafter
        self.scheduler = scheduler
        self.runner = runner
        self.turns = 0
        self._metrics = metrics
        self._commands: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        self._generations: dict[int, Generation] = {}
        self._retired: set[int] = set()  # adapters that are kept only until their last requests end
        self._mask_turns = MaskTurns()
        self._results = Results()
        self._in_flight: tuple[_Planned, Step] | None = None
        self._endings: dict[int, Ending] = {}  # known, but the scheduler can't be told in mid-step
        self._last_end = 0.0
        self._revision = 0
        self._stopping = False
        self._failure: str | None = None
        self._fit_pool()

    @property
    def failure(self) -> str | None:
        return self.runner.shards.problem or self._failure

    @property
    def has_died(self) -> bool:
        return self._failure is not None

    def start(self, publish: Callable[[Results], object]) -> None:
        threading.Thread(target=self._run, args=(publish,), name="step-loop", daemon=True).start()

    def submit(self, families: Sequence[Sequence[Generation]]) -> None:
        """The generations of a family share one prompt."""

        def command() -> None:
            for family in families:
                for generation in family:
                    generation.revision = self._revision
                    request, caller = generation.request, generation.caller
                    request.tenant, request.tenant_class = caller.tenant, caller.rank
                    self._generations[request.id] = generation
                    if generation.effort:
                        self._mask_turns.efforts[request] = generation.effort
                self.scheduler.add(family[0].request, [each.request for each in family[1:]])

        self._commands.put(command)

    def abort(self, request_ids: Sequence[int]) -> None:
        def command() -> None:
            for request_id in request_ids:
                if generation := self._generations.get(request_id):
                    self._end(generation, "abort")

        self._commands.put(command)

    def set_knobs(self, knobs: Knobs, revision: int) -> None:
        def command() -> None:
            self._refit_pool(knobs)
            self._revision = revision
            return_freed_memory()

        self._commands.put(command)

    def attach(self, adapter: Adapter) -> Future[int]:
        attached: Future[int] = Future()

        def command() -> None:
            try:
                attached.set_result(self.attach_now(adapter))
            except SettingError as error:
                attached.set_exception(error)

        self._commands.put(command)
        return attached

    def retire(self, adapter: int) -> None:
        """Nothing that names it may be submitted after this."""
        self._commands.put(lambda: self._retired.add(adapter))

    def stop(self) -> None:
        self._commands.put(lambda: setattr(self, "_stopping", True))

    def attach_now(self, adapter: Adapter) -> int:
        """Between two steps, or before the first."""
        self._detach_the_unused()
        self.runner.attach(adapter)
        self._refit_pool(self.scheduler.knobs)
        return adapter.id

    def turn(self) -> Results:
        """One step, if there is work for one."""
        if not self.scheduler.config.schedules_ahead:
            self._execute(self._plan())
        else:
            self._overlap(self._plan())
            if self._in_flight and not self._results.step:
                self._overlap(self._plan())
        self._metrics.mark_changed()
        self.turns += 1
        results, self._results = self._results, Results()
        return results

    def _run(self, publish: Callable[[Results], object]) -> None:
        try:
            while not self._stopping:
                results = self.turn()
                if self._stopping:
                    break
                publish(results)
                if results.step is None and not self.scheduler.running:
                    self._commands.get()()
        except Exception as error:
            logger.exception("The step loop failed")
            self._failure = f"the step loop failed with {type(error).__name__}"
            publish(Results())

    def _detach_the_unused(self) -> None:
        if not self._retired:
            return
        for adapter in self._retired - {each.request.adapter for each in self._generations.values()}:
            self._retired.remove(adapter)
            self.runner.detach(adapter)
            self._refit_pool(self.scheduler.knobs)

    def _refit_pool(self, knobs: Knobs) -> None:
        self.scheduler.set_knobs(knobs)
        self._fit_pool()

    def _fit_pool(self) -> None:
        pool = self.scheduler.kv.pool
        pool.limit = self.runner.resize(pool.limit)

    def _plan(self) -> _Planned:
        start, scheduler = time.monotonic(), self.scheduler
        for _ in range(self._commands.qsize()):
            self._commands.get()()
        self._detach_the_unused()
        self._mask_turns.assign(scheduler.running, start)
        plan = scheduler.schedule()
        has_work = plan.chunks or plan.preemptions or plan.give_back or plan.swap_in
        if not has_work and self._mask_turns.fill_idle_step(scheduler.running, start):
            plan = scheduler.schedule()
        self._metrics.observe_scheduler(scheduler)
        for chunk in plan.chunks if plan.prefill_tokens else ():
            if (generation := self._generations[chunk.request_id]).first_scheduled is None:
                generation.first_scheduled = start
                self._metrics.observe_admission(generation.request, start - generation.arrival)
        self._metrics.mark_changed()
        load = (scheduler.kv.pool.used, len(scheduler.running), scheduler.num_waiting)
        return _Planned(plan, start, scheduler.knobs, self._revision, *load)

    def _execute(self, planned: _Planned) -> None:
        plan, sampled, accepted = planned.plan, dict[int, int](), dict[int, int]()
        samplers = self._samplers_for(plan)

        def take(request_id: int, outcome: Outcome) -> bool:
            if request_id in sampled:
                accepted[request_id] = accepted.get(request_id, 0) + 1
            # A request whose sampling failed gets a placeholder, and ends before anything reads it.
            sampled[request_id] = outcome.id if isinstance(outcome, Token) else 0
            return self._add(request_id, outcome)

        drafting = self._draft(plan, samplers)
        execute = partial(self.runner.execute, accept=take) if plan.drafts else self.runner.execute
        for request_id, outcome in execute(plan, samplers).items():
            take(request_id, outcome)
        self.scheduler.complete(plan, sampled, accepted)
        planned.out_of_memory = self.runner.ran_out_of_memory
        if planned.knobs.num_speculative_tokens:
            planned.drafts = DraftRecord.of(plan, accepted, drafting)
        self._close(planned, sampled, time.monotonic())

    def _draft(self, plan: StepPlan, samplers: Mapping[int, Sampler]) -> float:
        """Returns the seconds that it took."""
        start = time.monotonic()
        if self.drafter:
            ahead = (self._generations[chunk.request_id] for chunk in plan.chunks if chunk.lookahead)
            requests = {each.request.id: each.request for each in ahead}
            self.drafter.draft(plan, requests, samplers, self.scheduler.knobs.max_num_batched_tokens)
        return time.monotonic() - start

    def _overlap(self, planned: _Planned) -> None:
        """The plan has placeholders for the tokens in flight. Between two steps, only those are filled in."""
        plan, last, drawn = planned.plan, self._in_flight, dict[int, int]()
        step = self.runner.lay_out(plan)
        if last:
            step.fill_in(drawn := last[1].wait())
        end = time.monotonic()
        step.forward()
        for request_id, outcome in last[1].finish().items() if last else ():
            if generation := self._generations.get(request_id):
                generation.request.tokens[-1] = drawn[request_id]
                self._add(request_id, outcome)
        step.sample(self._samplers_for(plan))
        planned.out_of_memory = step.ran_out_of_memory
        self.scheduler.complete(plan, dict.fromkeys([chunk.request_id for chunk in plan.chunks], 0))
        self._in_flight = (planned, step) if plan.chunks else None
        if last:
            self._close(last[0], drawn, end)

    def _samplers_for(self, plan: StepPlan) -> dict[int, Sampler]:
        ids = [chunk.request_id for chunk in plan.chunks]
        return {key: self._generations[key].sampler for key in ids if key not in self._endings}

    def _add(self, request_id: int, outcome: Outcome) -> bool:
        """Whether that request goes on."""
        if isinstance(outcome, Token):
            delta = self._generations[request_id].add(outcome)
        else:
            is_ours = isinstance(outcome, BrokenModelError)
            delta = Delta(request_id, ending="error", detail=str(outcome), is_models_fault=is_ours)
        self._results.deltas.append(delta)
        if delta.ending:
            self._endings[request_id] = delta.ending
        return not delta.ending

    def _close(self, planned: _Planned, sampled: Iterable[int], end: float) -> None:
        plan, start = planned.plan, max(planned.start, self._last_end)
        tokens, self._last_end = self._time_tokens(sampled, end), end
        for request_id, ending in self._endings.items():
            self._end(self._generations[request_id], ending)
        self._endings.clear()
        if not plan.chunks:
            return
        self._results.step = StepRecord(
            start=start,
            seconds=end - start,
            revision=planned.revision,
            prefill_tokens=plan.prefill_tokens,
            recomputed_tokens=plan.recomputed_tokens,
            decodes=plan.decodes,
            sampled=tokens,
            context=plan.prefill_context + plan.decode_context,
            decode_context=plan.decode_context,
            blocks=planned.blocks,
            running=planned.running,
            waiting=planned.waiting,
            preemptions=plan.preemptions,
            held_by=tuple(sorted(plan.held_by)),
            out_of_memory=planned.out_of_memory,
            drafts=planned.drafts,
        )
        if self.scheduler.rationing:
            self.scheduler.rationing.observe_step(plan, end - start)
        self._metrics.observe_step(plan, planned.knobs)
        if planned.drafts:
            self._metrics.observe_drafts(planned.drafts)

    def _time_tokens(self, sampled: Iterable[int], now: float) -> int:
        """Returns how many the step added."""
        tokens, gaps = 0, []
        for generation in filter(None, map(self._generations.get, sampled)):
            if new := generation.output_tokens - len(times := generation.token_times):
                if times:
                    gaps.append(now - times[-1])
                else:
                    self._metrics.observe_first_token(generation, now)
                times += [now] * new
                tokens += new
        self._metrics.observe_output(tokens, gaps)
        return tokens

    def _end(self, generation: Generation, ending: Ending) -> None:
        self.scheduler.finish(request := generation.request)
        del request.tokens[request.prompt_length + generation.output_tokens :]  # a placeholder
        del self._generations[request.id]
        self._mask_turns.efforts.pop(request, None)
        now = time.monotonic()
        record = generation.record(ending, now, self._revision)
        if self.scheduler.rationing and ending != "abort" and generation.first_scheduled is not None:
            self.scheduler.rationing.observe_answer(request, now - generation.first_scheduled)
        self._results.ended.append(generation.request.id)
        self._results.requests.append(record)
        self._metrics.observe_end(record)
