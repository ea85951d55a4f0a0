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
    given = json.loads(os.environ.get(KNOBS_VARIABLE) or "{}")
    settings = config.scheduler_config
    cache = config.cache_config

    def within(knob: Knob, most: int) -> int:
        return int(min(given.get(knob, most), most))

    budget = within(Knob.BUDGET, settings.max_num_batched_tokens)
    if not settings.enable_chunked_prefill:
        budget = max(budget, config.model_config.max_model_len)
    share = getattr(cache, "resolved_gpu_memory_utilization", None) or getattr(
        cache, "gpu_memory_utilization", None
    )
    sequences = within(Knob.SEQUENCES, min(settings.max_num_seqs, budget))
    return Knobs(sequences, budget, within(Knob.CHUNK, budget), share or Knobs.gpu_memory_utilization)


def scheduler_config(config: Any, cache: Any, block_size: int, floors: "Floors") -> SchedulerConfig:
    """For the twin, whose block is one of vLLM's in each group of attention layers."""
    settings, longest = config.scheduler_config, config.model_config.max_model_len
    specs: list[Any] = [getattr(group, "kv_cache_spec", None) for group in cache.kv_cache_groups]
    states = [1 + each.num_speculative_blocks for each in specs if _is_a(each, "MambaSpec")]
    windows = [each.sliding_window for each in specs if _is_a(each, "SlidingWindowSpec")]
    groups = len(specs) - len(states)
    # One block is vLLM's own. An encoder, or Mamba alone, needs none for a token.
    blocks = (cache.num_blocks - 1) // groups if groups else -(-longest // block_size) * settings.max_num_seqs
    return SchedulerConfig(
        window=max(windows, default=None),
        windowed_share=len(windows) / groups if windows else 1,
        state_blocks=round(sum(states) / groups) if groups else 0,
        cuts_prompts_at=floors.block,
        memory=MemoryPlan(sys.maxsize >> 4, 0, 0, 0, 1, block_size, max_blocks=blocks),
        max_model_len=longest,
        capacity=capacity_of(config),
        chunked_prefill=bool(settings.enable_chunked_prefill),
        prefix_caching=bool(config.cache_config.enable_prefix_caching),
        runtime=Runtime.VLLM,
        schedules_ahead=bool(settings.async_scheduling),
        chunks_lone_prompts=release() < _LONE_PROMPTS_UNCHUNKED_FROM,
    )


def _is_a(spec: object, kind: str) -> bool:
    return any(each.__name__ == kind for each in type(spec).__mro__)


@dataclass(frozen=True)
class Limits:
    sequences: int
    budget: int
    chunk: int  # 0 is no limit


@dataclass(frozen=True)
class Floors:
    """The least that a step must allow for every request to advance."""

    per_stream: int  # a token, and the drafts that come with it
    block: int  # where prompts can be cut only at whole blocks, as for Mamba
    whole_prompt: int  # where they can't be cut at all
    keeps_images_whole: bool
    most_tokens: int

    @classmethod
    def of(cls, config: Any, *, cuts_at_blocks: bool = False) -> Self:
        settings, cache, model = config.scheduler_config, config.cache_config, config.model_config
        cuts_at_blocks = cuts_at_blocks or getattr(cache, "mamba_cache_mode", None) == "align"
        return cls(
            per_stream=1 + (getattr(config.speculative_config, "num_speculative_tokens", None) or 0),
            block=cache.block_size if cuts_at_blocks else 0,
            whole_prompt=0 if settings.enable_chunked_prefill else model.max_model_len,
            keeps_images_whole=getattr(settings, "disable_chunked_mm_input", False)
            and model.is_multimodal_model,
            most_tokens=getattr(settings, "max_num_scheduled_tokens", None)
            or settings.max_num_batched_tokens,
        )

    def limits(self, knobs: Knobs, running: int, image: int = 0) -> Limits:
        """vLLM asserts that no more run than may, and serves the oldest first until its budget is spent.

        `image` is the tokens of the largest that is yet to be read, if it must be read whole.
        """
        piece = max(self.block, image and image + self.per_stream)
        least = max(running * self.per_stream + piece, self.per_stream, self.whole_prompt)
        budget = min(max(knobs.max_num_batched_tokens, least), self.most_tokens)
        chunk = max(knobs.chunk_size, piece, self.per_stream, self.whole_prompt)
        return Limits(max(knobs.max_num_seqs, running), budget, chunk if chunk < budget else 0)
