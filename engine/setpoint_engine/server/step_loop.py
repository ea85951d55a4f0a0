"""The thread that runs the model: take in commands, schedule, execute, hand out the results."""

import logging
import queue
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field

from setpoint_engine.core.errors import SettingError
from setpoint_engine.core.knobs import Knobs
from setpoint_engine.core.plan import StepPlan
from setpoint_engine.core.records import Ending, RequestRecord, StepRecord
from setpoint_engine.model.host import return_freed_memory
from setpoint_engine.model.runner import Adapter, Runner
from setpoint_engine.model.sampling import BrokenModelError, Token
from setpoint_engine.server.generation import Delta, Generation
from setpoint_engine.server.metrics import Metrics
from setpoint_engine.server.sharing.yielding import YieldingScheduler

logger = logging.getLogger(__name__)


@dataclass
class Results:
    """All that one turn of the loop produced. It crosses to the HTTP thread in one piece."""

    deltas: list[Delta] = field(default_factory=list)
    requests: list[RequestRecord] = field(default_factory=list)
    ended: list[int] = field(default_factory=list)  # ids of those requests
    step: StepRecord | None = None


class StepLoop:
    """From `submit` to `stop`, its methods may be called from any thread, and act between two steps."""

    def __init__(self, scheduler: YieldingScheduler, runner: Runner, metrics: Metrics) -> None:
        self.scheduler = scheduler
        self.runner = runner
        self.turns = 0
        self._metrics = metrics
        self._commands: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        self._generations: dict[int, Generation] = {}
        self._retired: set[int] = set()  # adapters that are kept only until their last requests end
        self._results = Results()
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
                    self._generations[generation.request.id] = generation
                self.scheduler.add_for(family[0].caller, [each.request for each in family])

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
        start = time.monotonic()
        for _ in range(self._commands.qsize()):
            self._commands.get()()
        self._detach_the_unused()
        plan = self.scheduler.schedule()
        self._metrics.observe_scheduler(self.scheduler)
        running, waiting = len(self.scheduler.running), self.scheduler.num_waiting
        blocks = self.scheduler.kv.pool.used

        sampled = self._execute(plan, start)
        if plan.chunks:
            self._results.step = StepRecord(
                start=start,
                seconds=time.monotonic() - start,
                revision=self._revision,
                prefill_tokens=plan.tokens - plan.decodes,
                recomputed_tokens=plan.recomputed_tokens,
                decodes=plan.decodes,
                sampled=sampled,
                context=plan.prefill_context + plan.decode_context,
                decode_context=plan.decode_context,
                blocks=blocks,
                running=running,
                waiting=waiting,
                preemptions=plan.preemptions,
                held_by=tuple(sorted(plan.held_by)),
                out_of_memory=self.runner.ran_out_of_memory,
            )
            self.scheduler.observe_step(plan, self._results.step.seconds)
            self._metrics.observe_step(plan, self.scheduler.knobs)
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
                if results.step is None:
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

    def _execute(self, plan: StepPlan, start: float) -> int:
        generations = {chunk.request_id: self._generations[chunk.request_id] for chunk in plan.chunks}
        for generation in generations.values():
            if generation.first_scheduled is None:
                generation.first_scheduled = start
                self._metrics.observe_admission(generation.request, start - generation.arrival)
        self._metrics.mark_changed()

        outcomes = self.runner.execute(plan, {key: each.sampler for key, each in generations.items()})
        # A request whose sampling failed gets a placeholder, and ends below before anything reads it.
        self.scheduler.complete(
            plan, {key: t.id if isinstance(t, Token) else 0 for key, t in outcomes.items()}
        )

        now = time.monotonic()
        for request_id, outcome in outcomes.items():
            generation = generations[request_id]
            if isinstance(outcome, Token):
                delta = generation.add(outcome, now)
                self._metrics.observe_token(generation)
            else:
                is_ours = isinstance(outcome, BrokenModelError)
                delta = Delta(request_id, ending="error", detail=str(outcome), is_models_fault=is_ours)
            self._results.deltas.append(delta)
            if delta.ending:
                self._end(generation, delta.ending)
        return len(outcomes)

    def _end(self, generation: Generation, ending: Ending) -> None:
        self.scheduler.finish(generation.request)
        del self._generations[generation.request.id]
        now = time.monotonic()
        record = generation.record(ending, now, self._revision)
        if ending != "abort" and generation.first_scheduled is not None:
            self.scheduler.observe_answer(generation.caller, now - generation.first_scheduled)
        self._results.ended.append(generation.request.id)
        self._results.requests.append(record)
        self._metrics.observe_end(record)
