"""What an engine says of its load, and whether that leaves room for another request."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

from pydantic import BaseModel, PositiveInt

# Prompts that haven't started must last an engine until the gateway next hears from it.
_FEED_SECONDS = 0.2
_SPARE_SHARE = 1 / 8


class Progress(NamedTuple):
    """Of one request in an engine."""

    id: str
    priority: int
    sequences: int
    is_running: bool
    prompt_left: int
    output_tokens: int

    @property
    def has_started(self) -> bool:
        return self.is_running or self.output_tokens > 0 or not self.sequences


@dataclass(slots=True)
class Work:
    """The sum of some requests in an engine."""

    sequences: int = 0
    prompt_left: int = 0
    waiting: int = 0
    waiting_prompt: int = 0

    @classmethod
    def of(cls, requests: Iterable[Progress]) -> "Work":
        work = cls()
        for each in requests:
            work.sequences += each.sequences
            work.prompt_left += each.prompt_left
            if each.sequences and not each.is_running:
                work.waiting += 1
                work.waiting_prompt += each.prompt_left
        return work


class Load(BaseModel, frozen=True, allow_inf_nan=False):
    gateway_only: bool
    max_num_seqs: PositiveInt
    token_budget: int
    prefill_tokens_per_second: float
    kv_tokens: int
    kv_usage: float
    is_short_of_memory: bool
    requests: list[Progress]

    @property
    def spare(self) -> int:
        """So many wait in the engine itself, so that no step runs short and the tuner sees the queue."""
        return max(1, int(self.max_num_seqs * _SPARE_SHARE))

    def is_full(self, work: Work) -> bool:
        return self.is_short_of_memory or work.sequences > self.max_num_seqs

    def has_room(self, work: Work) -> bool:
        """Past this, a request would only wait in the engine, where no one keeps the turns fair."""
        if work.sequences >= self.max_num_seqs + self.spare:
            return False
        if self.is_short_of_memory:
            return work.waiting < self.spare
        feed = max(self.token_budget, self.prefill_tokens_per_second * _FEED_SECONDS)
        return work.waiting < 2 or work.waiting_prompt < feed
