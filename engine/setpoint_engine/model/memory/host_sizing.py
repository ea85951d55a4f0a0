"""Measures a loaded model, and divides the memory that is left."""

import logging
import math
import time
from dataclasses import replace

import psutil

from setpoint_engine.core.config import Preemption, SwapConfig
from setpoint_engine.core.errors import SettingError
from setpoint_engine.core.knobs import Capacity, Knobs
from setpoint_engine.core.memory import MIB, MemoryPlan
from setpoint_engine.core.plan import Chunk, StepPlan
from setpoint_engine.model.first_step import check_first_step
from setpoint_engine.model.loading.model import LoadedModel
from setpoint_engine.model.memory.device_sizing import (
    DeviceMemoryPlan,
    fitting_on_the_device,
    plan_device_memory,
)
from setpoint_engine.model.memory.host import resident_bytes, return_freed_memory
from setpoint_engine.model.parallel.shard import Shard
from setpoint_engine.model.runner import Runner
from setpoint_engine.model.sampling.batch import HostSampling
from setpoint_engine.model.sampling.row import Sampler, SamplingParams

logger = logging.getLogger(__name__)

_ROOM_TO_TUNE_IN = 4 << 30  # the least budget for a small model, so that any share of it is of use
_SWAP_SHARE = 0.05
_MOST_PINNED_BY_DEFAULT = 4 << 30
# What the process grows by while serving, beside steps and blocks: records, connections, grammars.
_SERVING_RESERVE = 96 * MIB
_BYTES_PER_SEQUENCE = 64 << 10
_USEFUL_TOKENS = 4096  # of KV cache, for one request
# A step must be this long for its time to be its tokens' and not its launches'.
_GPU_TRIAL_TOKENS, _CPU_TRIAL_TOKENS = 1024, 16


def measure_swap_cost(model: LoadedModel, block_size: int) -> float:
    """How many tokens could be recomputed in the time that a block takes to go out and back."""
    device = model.shards.local.device
    tokens = min(_GPU_TRIAL_TOKENS if device.has_own_memory else _CPU_TRIAL_TOKENS, model.max_model_len)
    blocks = list(range(-(-tokens // block_size)))
    model.shards.run(Shard.open_pools, block_size, len(blocks), len(blocks))
    runner, pairs = Runner(model.shards, model.shape.vocab_size), [(block, block) for block in blocks]

    def seconds(plan: StepPlan) -> float:
        start = time.perf_counter()
        runner.execute(plan, {0: Sampler(SamplingParams(temperature=0), [0])})
        device.download(runner.cache.tensor.new_empty(0))
        return time.perf_counter() - start

    plans = (StepPlan(chunks=[Chunk(0, [0] * tokens, 0, blocks, True)]), StepPlan(pairs, [], pairs))
    rounds = [[seconds(plan) for plan in plans] for _ in range(2)]  # the first also warms the kernels up
    runner.execute(StepPlan(give_back=blocks), {})
    computing, copying = map(min, *rounds)
    return float((copying / len(blocks)) / (computing / tokens))


@fitting_on_the_device()
def plan_memory(
    model: LoadedModel,
    *,
    limit: int | None,
    block_size: int,
    max_blocks: int | None,
    preemption: Preemption,
    swap_bytes: int | None,
    most_sequences: int = Capacity.max_num_seqs,
    draft: LoadedModel | None = None,
) -> tuple[MemoryPlan, SwapConfig]:
    """`limit` is on the host's memory. On a GPU, it bears only on the swap pool."""
    shards, shape = model.shards, model.shards.local.shape
    shards.run(Shard.capture, block_size, most_sequences)
    check_first_step(model, block_size)
    swap_cost = measure_swap_cost(model, block_size)
    return_freed_memory()
    resident = resident_bytes() + sum(resident_bytes(each.process.pid) for each in shards.followers)
    block_bytes = len(shards) * math.prod(shape.block_shape(block_size)) * model.dtype.itemsize
    limit = limit and min(limit, psutil.virtual_memory().total)
    available = psutil.virtual_memory().available + resident
    if preemption is Preemption.RECOMPUTE:
        swap_bytes = 0

    if shards.local.device.has_own_memory:
        swap_blocks = _swap_bytes(swap_bytes, limit or available, _MOST_PINNED_BY_DEFAULT) // block_bytes
        on_device = plan_device_memory(
            shards,
            vocab_size=model.shape.vocab_size,
            max_model_len=model.max_model_len,
            block_size=block_size,
            max_blocks=max_blocks,
        )
        return on_device, SwapConfig(preemption, swap_blocks, swap_cost)

    draft_bytes = math.prod(draft.shape.block_shape(block_size)) * draft.dtype.itemsize if draft else 0
    logits = 4 * HostSampling.rows * model.shape.vocab_size
    plan = MemoryPlan(
        total_bytes=0,
        fixed_bytes=resident + _SERVING_RESERVE + len(shards) * logits,
        bytes_per_step_token=4 * len(shards) * (shape.activations_per_token + 2 * shape.hidden_size),
        bytes_per_sequence=_BYTES_PER_SEQUENCE,
        bytes_per_block=block_bytes + draft_bytes,
        block_size=block_size,
        max_blocks=max_blocks,
    )
    total = limit or default_budget(plan, model.max_model_len, available, swap_bytes)
    if limit is None:
        logger.info("No memory limit is set, so the budget is %d MiB.", total // MIB)
    swap_blocks = _swap_bytes(swap_bytes, total, total) // block_bytes
    plan = replace(plan, total_bytes=total, fixed_bytes=plan.fixed_bytes + swap_blocks * block_bytes)
    return plan, SwapConfig(preemption, swap_blocks, swap_cost)


def default_budget(plan: MemoryPlan, max_model_len: int, available: int, swap_bytes: int | None) -> int:
    """The model, and KV for a full batch at the default knobs, within half of the memory that it leaves free.

    A prefix cache touches every block in the end, so a larger budget would only fill the machine.
    """
    knobs = Knobs()
    share = knobs.gpu_memory_utilization - (_SWAP_SHARE if swap_bytes is None else 0)

    def budget_for(tokens: int) -> int:
        return (
            math.ceil((plan.bytes_needed(knobs, plan.blocks_for(tokens)) + (swap_bytes or 0)) / share) + MIB
        )

    wanted = budget_for(max(max_model_len, knobs.max_num_seqs * min(max_model_len, _USEFUL_TOKENS)))
    affordable = (available + plan.fixed_bytes) // 2
    least = max(budget_for(min(max_model_len, _USEFUL_TOKENS)), min(_ROOM_TO_TUNE_IN, available // 2))
    return max(least, min(wanted, affordable))


def most_blocks(memory: MemoryPlan) -> int:
    """That any knobs allow. On the host, addresses are reserved for so many, so the pool never moves."""
    return memory.blocks(Knobs(1, 1, 1, 1.0))


def build_runner(model: LoadedModel, memory: MemoryPlan, swap: SwapConfig, threads: int = 1) -> Runner:
    model.shards.ask(Shard.open_pools, memory.block_size, most_blocks(memory), swap.blocks)
    if isinstance(memory, DeviceMemoryPlan):
        return Runner(
            model.shards, model.shape.vocab_size, (memory.sampling_bytes, memory.bytes_per_step_token)
        )
    return Runner(model.shards, model.shape.vocab_size, threads=threads)


def _swap_bytes(asked: int | None, host_bytes: int, most_by_default: int) -> int:
    if asked is None:
        return min(most_by_default, int(host_bytes * _SWAP_SHARE))
    if asked > host_bytes / 2:
        raise SettingError(
            f"--swap-space must be at most {host_bytes / 2**31:.2f} GiB, half of the memory to use"
        )
    return asked
