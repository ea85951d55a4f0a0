"""What every set of kernels takes and gives."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import accumulate, chain
from typing import Protocol, Self, runtime_checkable

import numpy as np
import torch
from torch import Tensor

# Vector loads may run this far past the last block. The lanes are discarded, but the memory must exist.
CACHE_SLACK_BYTES = 256


@dataclass(frozen=True)
class DecoderShape:
    vocab_size: int
    hidden_size: int
    intermediate_size: int
    num_layers: int
    num_heads: int
    num_kv_heads: int
    head_dim: int
    norm_eps: float

    def block_shape(self, block_size: int) -> tuple[int, ...]:
        """One KV block, contiguous across layers so that it can be swapped or given back whole.

        The last two axes hold a head's keys, then its values. On the CPU those are [head_dim, slot] and
        [slot, head_dim].
        """
        return (self.num_layers, self.num_kv_heads, 2, block_size * self.head_dim)

    @property
    def activations_per_token(self) -> int:
        """A layer's normed input, QKV, attention output and gated MLP state."""
        heads = 2 * self.num_heads + 2 * self.num_kv_heads
        return self.hidden_size + heads * self.head_dim + self.intermediate_size


@dataclass(frozen=True)
class LayerWeights:
    attention_norm: Tensor  # [hidden]
    qkv: Tensor  # [(heads + 2 * kv_heads) * head_dim, hidden]
    out: Tensor  # [hidden, heads * head_dim]
    mlp_norm: Tensor  # [hidden]
    gate: Tensor  # [intermediate, hidden]
    up: Tensor  # [intermediate, hidden]
    down: Tensor  # [hidden, intermediate]
    qkv_bias: Tensor | None = None
    out_bias: Tensor | None = None
    query_norm: Tensor | None = None  # [head_dim]
    key_norm: Tensor | None = None  # [head_dim]
    window: int | None = None  # how many positions a token sees, itself included


@dataclass(frozen=True)
class DecoderWeights:
    embedding: Tensor  # [vocab, hidden]
    layers: Iterable[LayerWeights]  # read once, so that loading holds one unpacked layer at a time
    final_norm: Tensor  # [hidden]
    head: Tensor | None  # [vocab, hidden]; None when tied to the embedding
    rotations: Tensor  # [positions, head_dim] in float32: RoPE's cosines, then its sines


@dataclass(frozen=True)
class Span:
    """The tokens that one sequence adds in a step."""

    tokens: Sequence[int]
    start: int
    blocks: Sequence[int]


@dataclass(frozen=True)
class FlatBatch:
    """All spans end to end, with no padding. Every tensor is int64."""

    token_ids: Tensor  # [tokens]
    positions: Tensor  # [tokens]
    sequence_of: Tensor  # [tokens]
    query_starts: Tensor  # [sequences + 1], offsets into the tokens
    block_starts: Tensor  # [sequences + 1], offsets into `blocks`
    blocks: Tensor  # every sequence's block table

    def __reduce__(self) -> tuple[object, ...]:
        """Every step sends one to each other rank, and arrays pickle many times faster than tensors."""
        return self._of_arrays, tuple(tensor.numpy() for tensor in vars(self).values())

    @classmethod
    def _of_arrays(cls, *arrays: np.ndarray) -> Self:
        return cls(*map(torch.from_numpy, arrays))

    @classmethod
    def of(cls, spans: Sequence[Span]) -> Self:
        def flat(values: Iterable[int]) -> Tensor:
            return torch.from_numpy(np.fromiter(values, np.int64))

        return cls(
            token_ids=flat(chain.from_iterable(span.tokens for span in spans)),
            positions=flat(chain.from_iterable(range(s.start, s.start + len(s.tokens)) for s in spans)),
            sequence_of=flat(index for index, span in enumerate(spans) for _ in span.tokens),
            query_starts=flat(accumulate((len(span.tokens) for span in spans), initial=0)),
            block_starts=flat(accumulate((len(span.blocks) for span in spans), initial=0)),
            blocks=flat(chain.from_iterable(span.blocks for span in spans)),
        )


class Decoder(Protocol):
    """A stack of pre-norm transformer layers over a paged KV cache."""

    @property
    def description(self) -> str: ...

    @property
    def layers_run(self) -> int:
        """Rises during a step, which tells a slow step from a stuck one."""

    def forward(self, batch: FlatBatch, cache: Tensor) -> Tensor:
        """Writes the batch's keys and values to `cache` [blocks, *block_shape]. Returns [tokens, hidden]."""

    def logits(self, hidden: Tensor) -> Tensor:
        """[rows, hidden] to [rows, vocab], in float32."""


@runtime_checkable
class CapturingDecoder(Protocol):
    """A decoder that queues its work on a device, and can record decode steps as graphs."""

    def capture(self, cache: Tensor, sequences: int) -> None: ...
