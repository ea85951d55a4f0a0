"""The scheduler's settings that are fixed at start."""

from dataclasses import dataclass, field
from enum import StrEnum

from setpoint_engine.core.errors import CONTEXT_LENGTH_EXCEEDED, RequestError, SettingError
from setpoint_engine.core.knobs import Capacity, Knob, Knobs
from setpoint_engine.core.memory import MemoryPlan


class Runtime(StrEnum):
    SETPOINT = "setpoint"
    VLLM = "vllm"


class Admission(StrEnum):
    MAX_UTILIZATION = "max-utilization"  # admit what fits now, and preempt when short
    NO_EVICT = "no-evict"  # reserve each request's worst case
    STATIC = "static"  # as no-evict, and a new batch only when the last is done


class Preemption(StrEnum):
    AUTO = "auto"
    RECOMPUTE = "recompute"
    SWAP = "swap"


@dataclass(frozen=True)
class SwapConfig:
    mode: Preemption = Preemption.RECOMPUTE
    blocks: int = 0
    # The price of copying a block out and back, in tokens that could be recomputed in that time.
    block_cost_in_tokens: float = 0.0

    def prefers_swap(self, *, blocks: int, tokens: int) -> bool:
        if self.mode is Preemption.AUTO:
            return blocks * self.block_cost_in_tokens < tokens
        return self.mode is Preemption.SWAP


@dataclass(frozen=True)
class Hardware:
    """What a vLLM runs, and on what, so that its steps can be estimated before they are measured."""

    device: str
    tensor_parallel_size: int
    quantization: str | None
    kv_cache_dtype: str
    model_config: str  # the JSON of the fields of config.json that give its shape


@dataclass(frozen=True)
class SchedulerConfig:
    memory: MemoryPlan
    max_model_len: int
    capacity: Capacity = field(default_factory=Capacity)
    admission: Admission = Admission.MAX_UTILIZATION
    swap: SwapConfig = field(default_factory=SwapConfig)
    chunked_prefill: bool = True
    prefix_caching: bool = True
    # Whose scheduling rules the twin replays, and where those differ between vLLMs.
    runtime: Runtime = Runtime.SETPOINT
    schedules_ahead: bool = False  # a step is planned while the one before it runs
    chunks_lone_prompts: bool = True
    window: int | None = None  # the most positions that a token sees, if every layer has a limit
    # On vLLM: the share of layers that have that window, what a request holds of Mamba's state, and the
    # tokens at whose multiples alone a prompt can be cut.
    windowed_share: float = 1
    state_blocks: int = 0
    cuts_prompts_at: int = 0
    long_rope_after: int | None = None  # a sequence with more tokens than this takes another RoPE throughout
    # In each layer of a mixture of experts. A step reads only those in use, which the twin prices.
    experts: int = 0
    experts_per_token: int = 0
    pipeline_stages: int = 1  # each step passes through them all, and its time is that of one
    data_parallel_ranks: int = 1  # each has a scheduler, and the knobs and the memory are each one's
    ranks_in_lockstep: bool = False  # they share experts, so every step takes as long as the slowest rank's
    hardware: Hardware | None = None

    def check(self, knobs: Knobs) -> None:
        self.capacity.check(knobs)
        self.memory.check(knobs)
        if not self.chunked_prefill and knobs.max_num_batched_tokens < self.max_model_len:
            raise SettingError(
                f"without chunked prefill a prompt must fit in one step, so {Knob.BUDGET} "
                f"({knobs.max_num_batched_tokens}) must be at least maxModelLen ({self.max_model_len})"
            )

    def seats(self, knobs: Knobs) -> int:
        """The most requests that run at once."""
        return knobs.max_num_seqs * self.data_parallel_ranks

    def longest_request(self, knobs: Knobs) -> int:
        """The most tokens, prompt and output together, that a new request may have."""
        if self.runtime is Runtime.VLLM and self.window:  # it wouldn't have started if the longest didn't fit
            return self.max_model_len
        return min(self.max_model_len, self.memory.blocks(knobs) * self.memory.block_size)

    def check_fits(self, knobs: Knobs, prompt_length: int, max_tokens: int) -> None:
        longest = self.longest_request(knobs)
        if prompt_length + max_tokens > longest:
            by_model = longest == self.max_model_len
            limit = "this model's maximum context length is" if by_model else "the KV cache holds at most"
            raise RequestError(
                f"{limit} {longest} tokens, but the request needs {prompt_length + max_tokens}: "
                f"{prompt_length} in the prompt and {max_tokens} for max_tokens",
                "prompt" if prompt_length >= longest else "max_tokens",
                CONTEXT_LENGTH_EXCEEDED,
            )
