"""One engine on a virtual clock."""

import math
import sys
from dataclasses import replace
from itertools import count

from setpoint_engine.core.coasting import CoastingScheduler
from setpoint_engine.core.config import Runtime, SchedulerConfig
from setpoint_engine.core.knobs import Knobs
from setpoint_engine.core.memory import MemoryPlan
from setpoint_engine.core.request import Request
from setpoint_tuner.twin.cost import Clock
from setpoint_tuner.twin.drafting import UNMEASURED, Drafting
from setpoint_tuner.twin.planning_ahead import AheadScheduler
from setpoint_tuner.twin.tally import Tally
from setpoint_tuner.twin.vllm_rules import VllmScheduler
from setpoint_tuner.workload import Arrival, Workload

_AT_ONCE = 0.001  # seconds between two tokens of one step


def _scheduler_for(config: SchedulerConfig) -> type[CoastingScheduler]:
    if config.runtime is Runtime.VLLM:
        return VllmScheduler
    return AheadScheduler if config.schedules_ahead else CoastingScheduler


class SimulatedEngine:
    def __init__(
        self, config: SchedulerConfig, knobs: Knobs, clock: Clock, drafting: Drafting = UNMEASURED
    ) -> None:
        self.now = 0.0
        self.tally = Tally()
        self.scheduler = _scheduler_for(config)(config, knobs)
        self.arrivals: dict[int, float] = {}  # of open requests, by id, as their clients count them
        self.unanswered: dict[int, Request] = {}  # those with no token yet
        self._clock = clock
        self._drafting = drafting
        self._ids = count()

    def add(self, what: Arrival, arrival: float, block_names: list[bytes] | None = None) -> None:
        request = Request(next(self._ids), [0] * what.prompt_tokens, what.output_tokens)
        request.computed = min(what.cached_tokens, what.prompt_tokens - 1)
        if self.scheduler.config.prefix_caching:
            block_size = self.scheduler.config.memory.block_size
            request.block_hashes = block_names or name_blocks(what, request.id, block_size)
        self.scheduler.add(request)
        self.arrivals[request.id], self.unanswered[request.id] = arrival - self._clock.request, request

    def run_until(self, moment: float) -> None:
        """The last step may end after it."""
        while self.now < moment and self.arrivals:
            self.advance(moment)
        self.now = max(self.now, moment)

    def advance(self, horizon: float = math.inf) -> None:
        """One step, or as many equal ones as start before the horizon."""
        scheduler, tally, seconds_for = self.scheduler, self.tally, self._clock.seconds
        plan = scheduler.schedule()
        prefill, decodes = plan.prefill_tokens, plan.decodes
        sampling = [chunk.request_id for chunk in plan.chunks if chunk.samples]
        drafted = accepted = drafting = 0.0
        if scheduler.knobs.num_speculative_tokens:
            drafted, accepted, drafting = self._drafting.step(self._clock, prefill, decodes, plan.lookahead)
        scheduler.pace, rows = 1 + accepted, decodes * (1 + drafted)
        sampled = rows + len(sampling)
        if plan.swap_in:
            prefill += int(len(plan.swap_in) * scheduler.config.swap.block_cost_in_tokens)
        seconds = drafting + seconds_for(prefill, rows, sampled, plan.prefill_context, plan.decode_context)

        steps = 1 if sampling or self.now + seconds >= horizon else scheduler.repeats(plan)
        if steps > 1:
            steps = math.ceil(min(steps, (horizon - self.now) / seconds))
            # Contexts grow evenly, so the middle step stands for all.
            middle, growth = (steps - 1) / 2, sum([len(chunk.tokens) ** 2 for chunk in plan.chunks])
            decode_context = plan.decode_context + middle * decodes * scheduler.pace
            seconds = seconds_for(
                prefill, rows, sampled, plan.prefill_context + middle * growth, decode_context
            )
            seconds += drafting
        self.now += steps * seconds

        if decodes:
            tally.gaps.append((seconds, steps * decodes))
        if accepted:
            tally.gaps.append((_AT_ONCE, round(steps * decodes * accepted)))
        tally.preemptions += plan.preemptions
        if plan.admitted:
            prompts = [self.unanswered.get(chunk.request_id) for chunk in plan.chunks]
            held = plan.decode_context + sum([each.prompt_length for each in prompts if each])
            tally.peak_tokens = max(tally.peak_tokens, held)
        for request_id in sampling:
            if self.unanswered.pop(request_id, None):
                tally.first_tokens.append(self.now - self.arrivals[request_id])
        for request in scheduler.run(plan, steps):
            tally.latencies.append(self.now - self.arrivals.pop(request.id))


def name_blocks(what: Arrival, unique: int, block_size: int) -> list[bytes]:
    """Stands in for hashes of tokens."""
    shared = min(what.prompt_tokens, len(what.prefix) * what.prefix_span) // block_size
    spans = (what.prefix[((index + 1) * block_size - 1) // what.prefix_span] for index in range(shared))
    blocks = (what.prompt_tokens + what.output_tokens) // block_size
    names = [b"%d/%d" % (span, index) for index, span in enumerate(spans)]
    return names + [b"%d:%d" % (unique, index) for index in range(shared, blocks)]


def boundless(config: SchedulerConfig) -> SchedulerConfig:
    """One block for each request, and no end to them. It is the quickest, while memory is no limit."""
    memory = MemoryPlan(sys.maxsize, 0, 0, 0, 1, block_size=config.max_model_len)
    return replace(config, memory=memory, prefix_caching=False)


def coarsened(config: SchedulerConfig, workload: Workload, blocks_per_request: int = 8) -> SchedulerConfig:
    """The same memory in larger blocks, which are far quicker to account for.

    Larger blocks waste more slots, so each is charged less, by what that waste would have been.
    """
    memory, requests = config.memory, workload.requests
    held = sum(each.output_tokens * (each.prompt_tokens + each.output_tokens / 2) for each in requests)
    typical = held / workload.output_tokens  # weighted by how long each is held
    largest = min([typical / blocks_per_request, *(each.prefix_span for each in requests if each.prefix)])
    factor = 2 ** max(0, math.floor(math.log2(largest / memory.block_size)))
    size = factor * memory.block_size
    worth = factor * (typical + memory.block_size / 2) / (typical + size / 2)  # in real blocks
    swap = config.swap
    return replace(
        config,
        memory=replace(
            memory,
            block_size=size,
            bytes_per_block=max(1, int(memory.bytes_per_block * worth)),
            max_blocks=memory.max_blocks and math.ceil(memory.max_blocks / worth),
        ),
        swap=replace(
            swap, blocks=int(swap.blocks / worth), block_cost_in_tokens=swap.block_cost_in_tokens * worth
        ),
    )
