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
from setpoint_vllm.hardware import hardware_of

_LONE_PROMPTS_UNCHUNKED_FROM = (0, 32)


def capacity_of(config: Any) -> Capacity:
    """With drafts, vLLM lowers max_num_scheduled_tokens by itself."""
    settings = config.scheduler_config
    flagged = None if config.speculative_config else getattr(settings, "max_num_scheduled_tokens", None)
    return Capacity(settings.max_num_seqs, flagged or settings.max_num_batched_tokens)


def description_of(config: Any) -> tuple[str, str]:
    """The model, and what else shapes its steps."""
    model, ranks = config.model_config, config.parallel_config
    shape = (ranks.tensor_parallel_size, ranks.pipeline_parallel_size, bool(config.speculative_config))
    settings = (model.model, model.dtype, model.quantization, config.cache_config.cache_dtype, *shape)
    return str(model.served_model_name or model.model), " ".join(map(str, settings))


def starting_knobs(config: Any) -> Knobs:
    """The promoted ones, within the capacity. One that isn't given is where vLLM's flags have it."""
    given = json.loads(os.environ.get(KNOBS_VARIABLE) or "{}")
    settings = config.scheduler_config
    cache = config.cache_config

    def within(knob: Knob, most: int, flagged: int | None = None) -> int:
        return int(min(given.get(knob, flagged or most), most))

    budget = within(Knob.BUDGET, capacity_of(config).max_num_batched_tokens)
    if not settings.enable_chunked_prefill:
        budget = max(budget, config.model_config.max_model_len)
    share = getattr(cache, "resolved_gpu_memory_utilization", None) or getattr(
        cache, "gpu_memory_utilization", None
    )
    active = getattr(settings, "max_num_active_seqs", None)
    sequences = within(Knob.SEQUENCES, min(settings.max_num_seqs, budget), active)
    chunk = within(Knob.CHUNK, budget, settings.long_prefill_token_threshold)
    return Knobs(sequences, budget, chunk, share or Knobs.gpu_memory_utilization)


def scheduler_config(config: Any, cache: Any, block_size: int, floors: "Floors") -> SchedulerConfig:
    """For the twin, whose block is one of vLLM's in each group of attention layers."""
    settings, longest = config.scheduler_config, config.model_config.max_model_len
    specs: list[Any] = [getattr(group, "kv_cache_spec", None) for group in cache.kv_cache_groups]
    states = [1 + each.num_speculative_blocks for each in specs if _is_a(each, "MambaSpec")]
    windows = [each.sliding_window for each in specs if _is_a(each, "SlidingWindowSpec")]
    groups = len(specs) - len(states)
    # One block is vLLM's own. An encoder, or Mamba alone, needs none for a token.
    blocks = (cache.num_blocks - 1) // groups if groups else -(-longest // block_size) * settings.max_num_seqs
    experts, per_token = _experts_of(config.model_config)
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
        experts=experts,
        experts_per_token=per_token,
        pipeline_stages=config.parallel_config.pipeline_parallel_size,
        hardware=hardware_of(config),
    )


def _experts_of(model: Any) -> tuple[int, int]:
    per_token = getattr(model.hf_text_config, "num_experts_per_tok", 0)
    experts = model.get_num_experts() if isinstance(per_token, int) and per_token else 0
    return (experts, per_token) if experts and experts > per_token else (0, 0)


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
