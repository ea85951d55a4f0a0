"""Measures a loaded model, and divides the memory that is left."""

import logging
import math
import time
from dataclasses import replace

import psutil

from setpoint_engine.core.config import Preemption, SwapConfig
from setpoint_engine.core.errors import SettingError
from setpoint_engine.core.knobs import Knobs
from setpoint_engine.core.memory import MIB, MemoryPlan
from setpoint_engine.kernels.interface import FlatBatch, Span
from setpoint_engine.model.host import resident_bytes, return_freed_memory
from setpoint_engine.model.loading import LoadedModel
from setpoint_engine.model.runner import LOGIT_ROWS, Runner
from setpoint_engine.model.storage import BlockStorage

logger = logging.getLogger(__name__)

_UNLIMITED_BUDGET = 4 << 30
_SWAP_SHARE = 0.05
# What the process grows by while serving, beside steps and blocks: records, connections, grammars.
_SERVING_RESERVE = 96 * MIB
_BYTES_PER_SEQUENCE = 64 << 10
_SMALLEST_USEFUL_CACHE_TOKENS = 4096


def measure_swap_cost(model: LoadedModel, block_size: int) -> float:
    """How many tokens could be recomputed in the time that a block takes to go out and back."""
    tokens = min(16, model.max_model_len)
    blocks = list(range(-(-tokens // block_size)))
    cache, swap = (_storage(model, len(blocks), block_size) for _ in range(2))
    batch, pairs = FlatBatch.of([Span([0] * tokens, 0, blocks)]), [(block, block) for block in blocks]
    computing, copying = math.inf, math.inf
    for _ in range(2):  # the first round also warms the kernels up
        start = time.perf_counter()
        model.decoder.logits(model.decoder.forward(batch, cache.tensor)[:1])
        computed = time.perf_counter()
        cache.copy_to(swap, pairs)
        swap.copy_to(cache, pairs)
        computing, copying = min(computing, computed - start), min(copying, time.perf_counter() - computed)
    return (copying / len(blocks)) / (computing / tokens)


def plan_memory(
    model: LoadedModel,
    *,
    limit: int | None,
    block_size: int,
    max_blocks: int | None,
    preemption: Preemption,
    swap_bytes: int | None,
) -> tuple[MemoryPlan, SwapConfig]:
    swap_cost = measure_swap_cost(model, block_size)
    return_freed_memory()
    shape, resident = model.shape, resident_bytes()
    block_bytes = math.prod(shape.block_shape(block_size)) * model.dtype.itemsize
    limit = limit and min(limit, psutil.virtual_memory().total)
    total = limit or min(_UNLIMITED_BUDGET, (psutil.virtual_memory().available + resident) // 2)
    if preemption is Preemption.RECOMPUTE:
        swap_bytes = 0
    swap_blocks = int(total * _SWAP_SHARE if swap_bytes is None else swap_bytes) // block_bytes
    if swap_blocks * block_bytes > total / 2:
        raise SettingError(f"--swap-space must be at most {total / 2**31:.2f} GiB, half of the memory to use")
    plan = MemoryPlan(
        total_bytes=total,
        fixed_bytes=resident
        + _SERVING_RESERVE
        + 4 * LOGIT_ROWS * shape.vocab_size
        + swap_blocks * block_bytes,
        bytes_per_step_token=4 * (shape.activations_per_token + 2 * shape.hidden_size),
        bytes_per_sequence=_BYTES_PER_SEQUENCE,
        bytes_per_block=block_bytes,
        block_size=block_size,
        max_blocks=max_blocks,
    )
    if limit is None:
        useful = plan.blocks_for(min(model.max_model_len, _SMALLEST_USEFUL_CACHE_TOKENS))
        fitting = math.ceil(plan.bytes_needed(Knobs(), useful) / Knobs().gpu_memory_utilization) + MIB
        plan = replace(plan, total_bytes=max(total, fitting))
        logger.info("No memory limit is set, so the budget is %d MiB.", plan.total_bytes // MIB)
    return plan, SwapConfig(preemption, swap_blocks, swap_cost)


def build_runner(model: LoadedModel, memory: MemoryPlan, swap: SwapConfig) -> Runner:
    """Reserves addresses for the most blocks that any knobs allow, so that the pool never moves."""
    most_blocks = memory.blocks(Knobs(1, 1, 1, 1.0))
    cache, spare = (_storage(model, blocks, memory.block_size) for blocks in (most_blocks, swap.blocks))
    return Runner(model.decoder, cache, spare)


def _storage(model: LoadedModel, blocks: int, block_size: int) -> BlockStorage:
    return BlockStorage(blocks, model.shape.block_shape(block_size), model.dtype)
