"""What the check runs: model shapes at two scales, and the engine with no tokenizer or HTTP."""

import warnings
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import product

import torch
from triton.testing import get_dram_gbps

from setpoint_engine.core.config import SchedulerConfig, SwapConfig
from setpoint_engine.core.request import Request
from setpoint_engine.core.scheduler import Scheduler
from setpoint_engine.kernels.device import CudaDevice, Device, Usage
from setpoint_engine.kernels.gpu.decoder import TritonDecoder
from setpoint_engine.kernels.interface import DecoderShape
from setpoint_engine.model.memory.device_blocks import SLAB_BYTES
from setpoint_engine.model.memory.device_sizing import PROBE_TOKENS, plan_device_memory
from setpoint_engine.model.parallel.group import ShardGroup
from setpoint_engine.model.parallel.shard import Shard
from setpoint_engine.model.runner import Runner
from setpoint_engine.model.sampling.row import Sampler, SamplingParams

BLOCK_SIZE = 16
LLAMA_3_8B = DecoderShape(128256, 4096, 14336, 32, 32, 8, 128, 1e-5)
QWEN3_600M = DecoderShape(151936, 1024, 3072, 28, 16, 8, 128, 1e-6)
TINY = DecoderShape(50, 32, 24, 1, 2, 1, 16, 1e-5)


@dataclass(frozen=True)
class Scale:
    kernel_cases: tuple  # of (dtype, head size)
    kernel_context: int
    small: DecoderShape  # for the checks that also run the reference
    small_answer: int
    small_block_size: int
    graph_sizes: tuple
    probe_tokens: int
    slab_bytes: int
    large: DecoderShape
    attention_batch: tuple  # sequences, and the context of each
    longest_context: int
    prefill_tokens: int
    repeats: int
    served: DecoderShape
    requests: int
    lengths: tuple
    static_batch: int
    streamed: tuple  # tokens of each prompt, and of each answer that are timed
    longest_answer: int
    budget: int


FULL = Scale(
    kernel_cases=tuple(product((torch.float16, torch.bfloat16), (64, 96, 128))),
    kernel_context=2500,
    small=DecoderShape(1000, 256, 512, 2, 8, 2, 64, 1e-5),
    small_answer=60,
    small_block_size=8,
    graph_sizes=(1, 3, 8, 9, 33, 64),
    probe_tokens=PROBE_TOKENS,
    slab_bytes=SLAB_BYTES,
    large=LLAMA_3_8B,
    attention_batch=(128, 2048),
    longest_context=100_000,
    prefill_tokens=8192,
    repeats=50,
    served=QWEN3_600M,
    requests=256,
    lengths=(100, 1024),
    static_batch=64,
    streamed=(200, 300),
    longest_answer=1024,
    budget=8192,
)
TOY = Scale(
    kernel_cases=((torch.float16, 16),),
    kernel_context=20,
    small=TINY,
    small_answer=6,
    small_block_size=1,
    graph_sizes=(1, 3),
    probe_tokens=4,
    slab_bytes=1,
    large=TINY,
    attention_batch=(2, 20),
    longest_context=40,
    prefill_tokens=20,
    repeats=1,
    served=TINY,
    requests=2,
    lengths=(2, 4),
    static_batch=2,
    streamed=(2, 2),
    longest_answer=60,
    budget=8,
)


class Gpu(CudaDevice):
    def bytes_per_second(self):
        """Its rated bandwidth, from the memory's clock and width."""
        return get_dram_gbps() * 1e9

    @contextmanager
    def warning_of_waits(self):
        torch.cuda.set_sync_debug_mode("warn")
        try:
            yield
        finally:
            torch.cuda.set_sync_debug_mode("default")


class ToyDevice(Device):
    """The CPU, posing as a device with 4 MiB of its own."""

    has_own_memory = True
    _warns = False

    def bytes_per_second(self):
        return 1e9

    @contextmanager
    def warning_of_waits(self):
        self._warns = True
        yield
        self._warns = False

    def download(self, tensor):
        if self._warns:
            warnings.warn("called a synchronizing operation", stacklevel=1)
        return tensor

    def usage(self):
        return Usage(total=4 << 20, free=3 << 20, held=900 << 10, peak=64)


class Rig:
    """Made as the engine makes itself: capture, measure, size the pool."""

    def __init__(
        self, model, weights, device, scale, knobs, *, block_size=BLOCK_SIZE, swap=None, most_blocks=None
    ):
        swap, shape = swap or SwapConfig(), model.shape
        self.decoder = TritonDecoder(shape, weights, device)
        shards = ShardGroup(Shard(self.decoder, shape, model.dtype, device, slab_bytes=scale.slab_bytes))
        shards.run(Shard.capture, block_size, knobs.max_num_seqs)
        self.memory = plan_device_memory(
            shards,
            vocab_size=shape.vocab_size,
            max_model_len=model.positions,
            block_size=block_size,
            probe_tokens=scale.probe_tokens,
        )
        shards.run(Shard.open_pools, block_size, 0, swap.blocks)
        self.runner = Runner(shards, shape.vocab_size)
        self.scheduler = Scheduler(SchedulerConfig(self.memory, model.positions, swap=swap), knobs)
        self._samplers = {}
        self.resize(most_blocks or self.scheduler.kv.pool.limit)

    def resize(self, blocks):
        self.scheduler.kv.pool.limit = self.runner.resize(blocks)

    def add(self, prompt, max_tokens, **sampling):
        request = Request(len(self._samplers), list(prompt), max_tokens)
        self._samplers[request.id] = Sampler(SamplingParams(**sampling), prompt)
        self.scheduler.add(request)
        return request

    def step(self):
        """Returns the plan that it carried out, which has no chunks once all is done."""
        plan = self.scheduler.schedule()
        tokens = self.runner.execute(plan, self._samplers)
        self.scheduler.complete(plan, {request_id: token.id for request_id, token in tokens.items()})
        return plan

    def drain(self):
        while self.step().chunks:
            pass
