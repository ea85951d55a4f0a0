"""What an engine tells a gateway: how full it is, and what each request has used. Never any text."""

from dataclasses import dataclass
from typing import NamedTuple

from setpoint_engine.core.records import StepRecord

_MEMORY = 0.9  # of the prefill rate, for each step


class Usage(NamedTuple):
    prompt_tokens: int
    cached_tokens: int
    output_tokens: int

    def __str__(self) -> str:
        return ",".join(map(str, self))


class Progress(NamedTuple):
    """A tuple, because a gateway asks for all of them many times a second."""

    trace_id: str
    priority: int
    sequences: int
    is_running: bool
    prompt_left: int
    output_tokens: int


@dataclass(frozen=True)
class Load:
    """The answer to a gateway's `GET /ready`."""

    gateway_only: bool
    max_num_seqs: int
    token_budget: int
    prefill_tokens_per_second: float
    kv_tokens: int
    kv_usage: float
    is_short_of_memory: bool
    requests: list[Progress]


class PrefillRate:
    """Prompt tokens a second, over the recent steps that had any."""

    def __init__(self) -> None:
        self._tokens = self._seconds = 0.0

    def observe(self, step: StepRecord) -> None:
        if step.prefill_tokens:
            self._tokens = _MEMORY * self._tokens + step.prefill_tokens
            self._seconds = _MEMORY * self._seconds + step.seconds

    @property
    def value(self) -> float:
        return self._tokens / self._seconds if self._seconds else 0.0
