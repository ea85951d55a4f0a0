"""Measures a model on a GPU, and divides that GPU's memory."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch

from setpoint_engine.core.errors import SettingError
from setpoint_engine.core.knobs import Knob, Knobs
from setpoint_engine.core.memory import MIB, MemoryPlan
from setpoint_engine.core.plan import Chunk, StepPlan
from setpoint_engine.model.memory.device_blocks import SlabPool
from setpoint_engine.model.parallel.group import ShardGroup
from setpoint_engine.model.parallel.shard import Shard
from setpoint_engine.model.runner import Runner
from setpoint_engine.model.sampling.batch import DeviceSampling
from setpoint_engine.model.sampling.row import Sampler, SamplingParams

PROBE_TOKENS = 2048
_FRAGMENTATION = 1.25  # torch's allocator holds more than its tensors take
# The settings that take the most memory to sample with.
_COSTLY_SAMPLING = SamplingParams(top_p=0.5, logprobs=20)


@dataclass(frozen=True, kw_only=True)
class DeviceMemoryPlan(MemoryPlan):
    available_bytes: int  # of the total, what neither the driver nor another process had taken at start
    sampling_bytes: int  # a part of `fixed_bytes`

    def check(self, knobs: Knobs) -> None:
        super().check(knobs)
        if (needed := self.bytes_needed(knobs, self.blocks(knobs))) > self.available_bytes:
            most = math.floor(100 * self.available_bytes / self.total_bytes) / 100
            raise SettingError(
                f"{Knob.MEMORY} {knobs.gpu_memory_utilization} needs {needed // MIB} MiB, but only "
                f"{self.available_bytes // MIB} of the GPU's {self.total_bytes // MIB} MiB are free: "
                f"use at most {most}"
            )


@contextmanager
def fitting_on_the_device() -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError:
        raise SettingError(
            "the model doesn't fit in the GPU's free memory: raise --tensor-parallel-size, "
            "use a 16-bit --dtype, or lower --capacity-num-seqs"
        ) from None


def plan_device_memory(
    shards: ShardGroup,
    *,
    vocab_size: int,
    max_model_len: int,
    block_size: int,
    max_blocks: int | None = None,
    probe_tokens: int | None = None,
) -> DeviceMemoryPlan:
    """Runs two steps and takes their peaks. With several ranks, the one with least room decides."""
    shards.run(Shard.open_pools, block_size, 1, 0)
    runner = Runner(shards, vocab_size)
    runner.resize(1)
    shards.ask(Shard.usage)

    def peak_of(sequences: int, length: int, *, samples: bool) -> int:
        table = [0] * -(-length // block_size)  # what they compute is of no interest, so one block serves
        chunks = [Chunk(index, [0] * length, 0, table, samples) for index in range(sequences)]
        samplers = {index: Sampler(_COSTLY_SAMPLING, [0]) for index in range(sequences)}
        runner.execute(StepPlan(chunks=chunks), samplers)
        if runner.ran_out_of_memory:
            raise torch.OutOfMemoryError("there is no room for a step")
        return math.ceil(_FRAGMENTATION * max(usage.peak for usage in shards.ask(Shard.usage)))

    probe_tokens = probe_tokens or PROBE_TOKENS
    length = min(probe_tokens, max_model_len)
    sequences = probe_tokens // length
    per_token = math.ceil(peak_of(sequences, length, samples=False) / (sequences * length))
    sampling = peak_of(min(DeviceSampling.rows, probe_tokens), 1, samples=True)
    runner.execute(StepPlan(give_back=[0]), {})

    usages, pool, shape = shards.ask(Shard.usage), runner.cache, shards.local.shape
    assert isinstance(pool, SlabPool)
    held = max(usage.held for usage in usages)
    return DeviceMemoryPlan(
        total_bytes=min(usage.total for usage in usages),
        available_bytes=held + min(usage.free for usage in usages),
        # A pool shrinks by whole slabs, so it may stay up to one above its size.
        fixed_bytes=held + sampling + pool.slab_blocks * pool.bytes_per_block,
        sampling_bytes=sampling,
        bytes_per_step_token=per_token,
        # In float32: a split decode's parts, and its logits before and after edits, which top-p holds on to.
        bytes_per_sequence=4 * (4 * shape.num_heads * shape.head_dim + 2 * vocab_size),
        bytes_per_block=pool.bytes_per_block,
        block_size=block_size,
        max_blocks=max_blocks,
    )
