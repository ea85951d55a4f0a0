"""A real scheduler with no model."""

from itertools import count

from setpoint_engine.core.config import SchedulerConfig
from setpoint_engine.core.knobs import Knob, Knobs
from setpoint_engine.core.memory import MemoryPlan
from setpoint_engine.core.request import Request
from setpoint_engine.core.scheduler import Scheduler

_ids = count()


def make_scheduler(
    *, blocks=1000, block_size=4, seqs=None, budget=None, chunk=None, max_model_len=4096, **config
):
    """`blocks` is the pool's size when gpuMemoryUtilization is 1, as it is at the start."""
    memory = MemoryPlan(blocks, 0, 0, 0, 1, block_size)
    knobs = Knobs.starting({Knob.SEQUENCES: seqs, Knob.BUDGET: budget, Knob.CHUNK: chunk, Knob.MEMORY: 1.0})
    return Scheduler(SchedulerConfig(memory, max_model_len, **config), knobs)


def new_request(prompt, max_tokens, **options):
    """`prompt` is tokens, or a length for a prompt that shares nothing with any other."""
    request_id = next(_ids)
    return Request(
        request_id,
        [request_id + 1000] * prompt if isinstance(prompt, int) else list(prompt),
        max_tokens,
        **options,
    )


def add(scheduler, prompt, max_tokens=100, **options):
    request = new_request(prompt, max_tokens, **options)
    scheduler.add(request)
    return request


def step(scheduler):
    plan = scheduler.schedule()
    scheduler.complete(plan, {chunk.request_id: 7 for chunk in plan.chunks})
    return plan


def drain(scheduler):
    plans = []
    while (plan := step(scheduler)).chunks:
        plans.append(plan)
    return plans


def grants(plan):
    return {chunk.request_id: len(chunk.tokens) for chunk in plan.chunks}
