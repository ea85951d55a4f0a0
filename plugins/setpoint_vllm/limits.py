"""What the knobs come to in vLLM's scheduler. No value of them may crash it, or starve a request."""

import json
import os
import sys
from dataclasses import dataclass
from typing import Any, Self

from setpoint_engine.core.config import Runtime, SchedulerConfig
from setpoint_engine.core.knobs import Capacity, Knob, Knobs
from setpoint_engine.core.memory import MemoryPlan
from setpoint_engine.core.wire import KNOBS_VARIABLE
from setpoint_vllm.compatibility import release

_LONE_PROMPTS_UNCHUNKED_FROM = (0, 32)


def capacity_of(config: Any) -> Capacity:
    return Capacity(config.scheduler_config.max_num_seqs, config.scheduler_config.max_num_batched_tokens)


def starting_knobs(config: Any) -> Knobs:
    """The promoted ones, within the capacity. One that isn't given is where vLLM would have it."""
    given, settings, cache = (
        json.loads(os.environ.get(KNOBS_VARIABLE) or "{}"),
        config.scheduler_config,
        config.cache_config,
    )

    def within(knob: Knob, most: int) -> int:
        return int(min(given.get(knob, most), most))

    budget = within(Knob.BUDGET, settings.max_num_batched_tokens)
    if not settings.enable_chunked_prefill:
        budget = max(budget, config.model_config.max_model_len)
    share = getattr(cache, "resolved_gpu_memory_utilization", None) or cache.gpu_memory_utilization
    sequences = within(Knob.SEQUENCES, min(settings.max_num_seqs, budget))
    return Knobs(sequences, budget, within(Knob.CHUNK, budget), share)


def scheduler_config(config: Any, cache: Any, block_size: int) -> SchedulerConfig:
    """For the twin. No knob changes the number of blocks."""
    settings, longest = config.scheduler_config, config.model_config.max_model_len
    # One block is vLLM's own. Each group of layers takes a block for the same tokens, unless it has a window.
    blocks = max((cache.num_blocks - 1) // max(1, len(cache.kv_cache_groups)), -(-longest // block_size))
    if not cache.kv_cache_groups:  # an encoder keeps no cache
        blocks *= settings.max_num_seqs
    return SchedulerConfig(
        memory=MemoryPlan(sys.maxsize >> 4, 0, 0, 0, 1, block_size, max_blocks=blocks),
        max_model_len=longest,
        capacity=capacity_of(config),
        chunked_prefill=bool(settings.enable_chunked_prefill),
        prefix_caching=bool(config.cache_config.enable_prefix_caching),
        runtime=Runtime.VLLM,
        schedules_ahead=bool(settings.async_scheduling),
        chunks_lone_prompts=release() < _LONE_PROMPTS_UNCHUNKED_FROM,
    )


@dataclass(frozen=True)
class Limits:
    sequences: int
    budget: int
    chunk: int  # 0 is no limit


@dataclass(frozen=True)
class Floors:
    """The least that a step must allow for every request to advance."""

    per_stream: int  # a token, and the drafts that come with it
    per_prompt: int  # the smallest piece that a prompt can be cut into
    most_tokens: int

    @classmethod
    def of(cls, config: Any) -> Self:
        settings, cache = config.scheduler_config, config.cache_config
        drafts = getattr(config.speculative_config, "num_speculative_tokens", None) or 0
        most = getattr(settings, "max_num_scheduled_tokens", None) or settings.max_num_batched_tokens
        piece = 1 + drafts
        if getattr(cache, "mamba_cache_mode", None) == "align":
            piece = max(piece, cache.block_size)
        if not settings.enable_chunked_prefill:
            piece = config.model_config.max_model_len
        elif settings.disable_chunked_mm_input and config.model_config.is_multimodal_model:
            piece = most  # vLLM has checked that an image fits in that
        return cls(1 + drafts, piece, most)

    def limits(self, knobs: Knobs, running: int) -> Limits:
        """vLLM asserts that no more run than may, and serves the oldest first until its budget is spent."""
        budget = max(knobs.max_num_batched_tokens, running * self.per_stream, self.per_prompt)
        budget, chunk = min(budget, self.most_tokens), max(knobs.chunk_size, self.per_prompt)
        return Limits(max(knobs.max_num_seqs, running), budget, chunk if chunk < budget else 0)
