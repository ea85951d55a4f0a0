"""Whether an engine's load leaves room for another request."""

from collections.abc import Iterable
from dataclasses import dataclass

from setpoint_engine.core.wire import Load, Progress

# Prompts that haven't started must last an engine until the gateway next hears from it.
_FEED_SECONDS = 0.2
_SPARE_SHARE = 1 / 8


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


def spare(load: Load) -> int:
    """So many wait in the engine itself, so that no step runs short and the tuner sees the queue."""
    return max(1, int(load.max_num_seqs * _SPARE_SHARE))


def is_full(load: Load, work: Work) -> bool:
    return load.is_short_of_memory or work.sequences > load.max_num_seqs


def has_room(load: Load, work: Work) -> bool:
    """Past this, a request would only wait in the engine, where no one keeps the turns fair."""
    if work.sequences >= load.max_num_seqs + spare(load):
        return False
    if load.is_short_of_memory:
        return work.waiting < spare(load)
    feed = max(load.token_budget, load.prefill_tokens_per_second * _FEED_SECONDS)
    return work.waiting < 2 or work.waiting_prompt < feed
