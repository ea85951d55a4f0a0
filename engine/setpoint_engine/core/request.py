"""A request as the scheduler sees it: tokens known, and tokens computed."""

from dataclasses import dataclass, field
from enum import Enum, auto


class Stage(Enum):
    NEW = auto()
    HELD = auto()  # until a sibling has computed the prompt that they share
    WAITING = auto()
    RUNNING = auto()
    FINISHED = auto()


@dataclass(eq=False, slots=True)
class Request:
    id: int
    tokens: list[int]  # the prompt, then each sampled token
    max_tokens: int
    priority: float = 0  # lower goes first
    cache_salt: str = ""
    reads_cache: bool = True  # False when every prompt token must run, to be scored
    displaces: bool = False  # rather than wait, it preempts a running request of worse priority
    tenant: str = field(default="", kw_only=True)
    tenant_class: int = field(default=0, kw_only=True)  # from 0, the best; see `rationing`

    prompt_length: int = field(init=False)
    stage: Stage = Stage.NEW
    arrival_order: int = 0
    computed: int = 0
    most_computed: int = 0  # stays put when preemption takes `computed` back
    cached_tokens: int | None = None  # the prefix hit, once admitted
    last_step: int = 0
    sits_out: bool = False  # of the next step, if it is decoding: its masks have had their share of time
    preemptions: int = 0
    followers: list["Request"] = field(default_factory=list)

    blocks: list[int] = field(default_factory=list)  # it only grows; any other change makes a new list
    swapped_blocks: list[int] = field(default_factory=list)
    block_hashes: list[bytes] = field(default_factory=list)
    cache_scope: bytes | None = None  # the root of its hash chain; None keeps it out of the cache
    block_ceiling: int = 0  # the pool's size when it was admitted, so that a later cut lets it finish
    first_block: int = 0  # places in `blocks` before this are behind the window, and only repeat a later one
    adapter: int = 0  # the id of its LoRA adapter; 0 for the base model
    rope_offset: int = 0  # the row of the RoPE table for its first position; see `long_rope_after`

    def __post_init__(self) -> None:
        self.prompt_length = len(self.tokens)

    @property
    def gap(self) -> int:
        return len(self.tokens) - self.computed

    @property
    def output_length(self) -> int:
        return len(self.tokens) - self.prompt_length

    @property
    def is_decoding(self) -> bool:
        return self.computed + 1 == len(self.tokens) > self.prompt_length

    @property
    def most_kv_tokens(self) -> int:
        """The last sampled token is never fed back."""
        return self.prompt_length + self.max_tokens - 1

    def rank(self) -> tuple[float, int]:
        return (self.priority, self.arrival_order)
