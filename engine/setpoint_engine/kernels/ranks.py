"""One process's place among those that share a model, and the sums that join their work."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor, distributed


@dataclass(frozen=True)
class Ranks:
    """Heads, MLP columns and the vocabulary are divided. Every rank has the whole hidden state."""

    rank: int = 0
    size: int = 1

    def sum(self, partial: Tensor) -> Tensor:
        """In place."""
        if self.size > 1:
            distributed.all_reduce(partial)
        return partial

    def embed(self, rows: Callable[[Tensor], Tensor], vocab_size: int, token_ids: Tensor) -> Tensor:
        """`rows` looks ids up in this rank's `vocab_size` rows of the embedding."""
        if self.size == 1:
            return rows(token_ids)
        local = token_ids - self.rank * vocab_size
        held = local.clamp(0, vocab_size - 1)
        return self.sum(rows(held).masked_fill_((held != local)[:, None], 0))

    def join_columns(self, part: Tensor) -> Tensor:
        if self.size == 1:
            return part
        parts = [torch.empty_like(part) for _ in range(self.size)]
        distributed.all_gather(parts, part)
        return torch.cat(parts, dim=1)


ALONE = Ranks()
