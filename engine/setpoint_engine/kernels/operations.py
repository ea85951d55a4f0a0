"""The operations that a model is written in. Each set of kernels implements them, and knows no family.

A model is a list of them, and each takes the result of the one before it, as [tokens, width]. The first
takes the residual stream, and so does each that follows an `Add`.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum, auto

import torch
from torch import Tensor

from setpoint_engine.kernels.weights import Weight


class Activation(Enum):
    SILU = auto()
    GELU_TANH = auto()


@dataclass(frozen=True, eq=False)
class Norm:
    """RMS norm."""

    weight: Tensor  # [hidden]


@dataclass(frozen=True, eq=False)
class Linear:
    """Up to three projections of one input, side by side."""

    weights: tuple[Weight, ...]
    bias: Tensor | None = None
    is_partial: bool = False  # the ranks divide its inputs, so their results are summed


@dataclass(frozen=True, eq=False)
class Gated:
    """activation(gate(x)) * up(x)."""

    gate: Weight
    up: Weight
    activation: Activation = Activation.SILU

    @property
    def weights(self) -> tuple[Weight, ...]:
        return self.gate, self.up


@dataclass(frozen=True, eq=False)
class Attention:
    """Takes queries, keys and values side by side. Applies RoPE, caches this layer's KV, and attends."""

    layer: int
    rotations: Tensor  # [rows, rotated dims] in float32: cosines, then sines. Later dims stay as they are.
    window: int | None = None  # how many positions a token sees, itself included
    scale: float | None = None  # of the scores; by default 1 / sqrt(head_dim)
    head_norms: Tensor | None = None  # [query or key, head_dim]: RMS norms that come before RoPE

    def scale_for(self, head_dim: int) -> float:
        return head_dim**-0.5 if self.scale is None else self.scale


@dataclass(frozen=True)
class Expert:
    gate: Weight
    up: Weight
    down: Weight


@dataclass(frozen=True, eq=False)
class Experts:
    """Each token goes through the gated MLPs that a softmax of the router likes best, in its shares.

    The ranks divide each expert's inner width, so their results are summed.
    """

    router: Weight
    experts: Sequence[Expert]
    per_token: int
    normalizes: bool = True  # the chosen experts' shares are scaled to sum to 1
    activation: Activation = Activation.SILU


@dataclass(frozen=True, eq=False)
class Add:
    """Adds its input, times `scale`, to the residual stream."""

    scale: float = 1.0


Operation = Norm | Linear | Gated | Attention | Experts | Add


@dataclass(frozen=True)
class Program:
    """One rank's part of a model."""

    dtype: torch.dtype  # of its float weights and its KV
    embedding: Weight
    operations: Sequence[Operation]  # a Norm starts each branch, and an Add ends it
    final_norm: Tensor
    head: Weight | None  # None when tied to the embedding
    embedding_scale: float = 1.0

    @property
    def projections(self) -> list[Linear | Gated]:
        """The operations that adapters may change."""
        return [each for each in self.operations if isinstance(each, Linear | Gated)]

    @property
    def window(self) -> int | None:
        """How many positions a token sees in the layer that sees most, if every layer has a limit."""
        windows = [each.window or 0 for each in self.operations if isinstance(each, Attention)]
        return max(windows) if all(windows) else None
