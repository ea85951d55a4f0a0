"""What the scheduler hands the runner."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from setpoint_engine.core.knobs import Knob


@dataclass(slots=True)
class Chunk:
    """One request's share of a step: a single token for a decode, more for a prefill."""

    request_id: int
    tokens: Sequence[int]
    start: int
    blocks: Sequence[int]
    samples: bool  # it reaches the last known token, so the next one is drawn
    adapter: int = 0
    rope_offset: int = 0
    lookahead: int = 0  # how many tokens may be drafted past the known ones
    drafts: int = 0  # how many were. They are the last of `tokens`.

    @property
    def end(self) -> int:
        return self.start + len(self.tokens)


@dataclass(slots=True)
class StepPlan:
    """To be carried out in the order of its first four fields."""

    swap_out: list[tuple[int, int]] = field(default_factory=list)  # (block, swap block)
    give_back: list[int] = field(default_factory=list)
    swap_in: list[tuple[int, int]] = field(default_factory=list)  # (swap block, block)
    chunks: list[Chunk] = field(default_factory=list)

    decodes: int = 0
    prefill_tokens: int = 0
    lookahead: int = 0  # the most that any chunk has
    drafts: int = 0
    # Positions attended, summed over the tokens of each kind.
    decode_context: int = 0
    prefill_context: int = 0
    admitted: int = 0
    recomputed_tokens: int = 0
    preempted_by_swap: int = 0
    preempted_by_recompute: int = 0
    held_by: set[Knob] = field(default_factory=set)  # the knobs that kept work out of this step

    @property
    def tokens(self) -> int:
        return self.decodes + self.prefill_tokens + self.drafts

    @property
    def preemptions(self) -> int:
        return self.preempted_by_swap + self.preempted_by_recompute

    def add_draft(self, chunk: Chunk, token: int) -> None:
        """The chunk must have lookahead left."""
        chunk.tokens = [*chunk.tokens, token]
        chunk.drafts += 1
        self.drafts += 1
