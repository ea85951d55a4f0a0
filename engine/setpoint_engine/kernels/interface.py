"""What every set of kernels takes and gives."""

from array import array
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import accumulate, chain
from typing import Protocol, Self, runtime_checkable

import numpy as np
import torch
from torch import Tensor

from setpoint_engine.kernels.weights import AdapterWeights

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
    experts: int = 0  # in a layer that has any
    experts_per_token: int = 0
    expert_size: int = 0

    def block_shape(self, block_size: int) -> tuple[int, ...]:
        """One KV block, contiguous across layers so that it can be swapped or given back whole.

        The last two axes hold a head's keys, then its values. On the CPU those are [head_dim, slot] and
        [slot, head_dim].
        """
        return (self.num_layers, self.num_kv_heads, 2, block_size * self.head_dim)

    @property
    def activations_per_token(self) -> int:
        """An operation's input, that as a product reads it, and its result; and those of its experts."""
        qkv = (self.num_heads + 2 * self.num_kv_heads) * self.head_dim
        routed = self.experts + self.experts_per_token * (2 * self.hidden_size + self.expert_size)
        return 3 * max(self.hidden_size, qkv, self.intermediate_size) + routed


class SpanLike(Protocol):
    """The tokens that one sequence adds in a step."""

    tokens: Sequence[int]
    start: int
    blocks: Sequence[int]
    adapter: int
    rope_offset: int


@dataclass
class Span:
    tokens: Sequence[int]
    start: int
    blocks: Sequence[int]
    adapter: int = 0  # 0 for the base model
    rope_offset: int = 0  # the row of the RoPE tables for position 0


@dataclass(frozen=True)
class FlatBatch:
    """All spans end to end, with no padding. Every tensor is int64."""

    token_ids: Tensor  # [tokens]
    positions: Tensor  # [tokens]
    rope_rows: Tensor  # [tokens]
    sequence_of: Tensor  # [tokens]
    query_starts: Tensor  # [sequences + 1], offsets into the tokens
    block_starts: Tensor  # [sequences + 1], offsets into `blocks`
    blocks: Tensor  # every sequence's block table
    adapters: Tensor  # [sequences]

    def __reduce__(self) -> tuple[object, ...]:
        """Every step sends one to each other rank, and arrays pickle many times faster than tensors."""
        return self._of_arrays, tuple(tensor.numpy() for tensor in vars(self).values())

    @classmethod
    def _of_arrays(cls, *arrays: np.ndarray) -> Self:
        return cls(*map(torch.from_numpy, arrays))

    @classmethod
    def of(cls, spans: Sequence[SpanLike], tables: Sequence["array[int]"] | None = None) -> Self:
        """`tables` are the spans' blocks, from a caller that keeps them packed."""

        def flat(values: Iterable[int]) -> np.ndarray:
            return np.fromiter(values, np.int64)

        tokens, tables = [span.tokens for span in spans], tables or [array("q", s.blocks) for s in spans]
        query_starts = flat(accumulate(map(len, tokens), initial=0))
        sequence_of = np.arange(len(spans)).repeat(np.diff(query_starts))
        shifts = flat([span.start for span in spans]) - query_starts[:-1]
        positions = np.arange(len(sequence_of)) + shifts[sequence_of]
        return cls._of_arrays(
            flat(chain.from_iterable(tokens)),
            positions,
            positions + flat([span.rope_offset for span in spans])[sequence_of],
            sequence_of,
            query_starts,
            flat(accumulate(map(len, tables), initial=0)),
            np.frombuffer(bytearray().join(tables), np.int64),
            flat([span.adapter for span in spans]),
        )


class Decoder(Protocol):
    """Runs a program of operations over a paged KV cache."""

    @property
    def description(self) -> str: ...

    @property
    def layers_run(self) -> int:
        """Rises during a step, which tells a slow step from a stuck one."""

    def forward(self, batch: FlatBatch, cache: Tensor) -> Tensor:
        """Writes the batch's keys and values to `cache` [blocks, *block_shape]. Returns [tokens, hidden]."""

    def logits(self, hidden: Tensor) -> Tensor:
        """[rows, hidden] to [rows, vocab], in float32."""

    def attach(self, adapter: int, weights: AdapterWeights) -> None:
        """From now on, a span may name this adapter."""

    def detach(self, adapter: int) -> None: ...


@runtime_checkable
class CapturingDecoder(Protocol):
    """A decoder that queues its work on a device, and can record decode steps as graphs."""

    def capture(self, cache: Tensor, sequences: int) -> None: ...
