"""The types that a linear's weight may have: floats or quantized codes, with or without adapters."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from typing import NamedTuple, Self

import torch
from torch import Tensor

ALL = slice(None)


class Codes(Enum):
    INT4 = auto()
    INT8 = auto()
    FLOAT8 = auto()  # E4M3


@dataclass(frozen=True)
class Quantized:
    """A weight is (code - zero) * scale, with a zero and a scale for each output and group of inputs."""

    kind: Codes
    codes: Tensor  # [outputs, inputs] in uint8, one code to a byte
    scales: Tensor  # [outputs, groups] in float32
    zeros: Tensor  # [outputs, groups] in uint8
    group_of: Tensor  # [inputs] in int64

    def part(self, rows: slice, columns: slice) -> Self:
        used, group_of = self.group_of[columns].unique(return_inverse=True)
        scales, zeros = self.scales[rows, used], self.zeros[rows, used]
        return replace(self, codes=self.codes[rows, columns], scales=scales, zeros=zeros, group_of=group_of)

    def is_like(self, other: "Matrix") -> bool:
        """Whether the two can be stacked as they are."""
        same_kind = isinstance(other, Quantized) and other.kind is self.kind
        return same_kind and torch.equal(other.group_of, self.group_of)  # type: ignore[union-attr]


Matrix = Tensor | Quantized


def widened(matrix: Matrix, dtype: torch.dtype) -> Tensor:
    if isinstance(matrix, Tensor):
        # A view would keep the checkpoint's file mapped.
        return matrix.to(dtype, copy=True, memory_format=torch.contiguous_format)
    codes = matrix.codes.view(torch.float8_e4m3fn) if matrix.kind is Codes.FLOAT8 else matrix.codes
    values = codes.float().sub_(matrix.zeros[:, matrix.group_of])
    return values.mul_(matrix.scales[:, matrix.group_of]).to(dtype)


class LowRank(NamedTuple):
    """An adapter adds x @ shrink.T @ expand.T to a projection of x."""

    shrink: Tensor  # [rank, inputs]
    expand: Tensor  # [outputs, rank], with the adapter's scale in it


AdapterWeights = Mapping[str, LowRank]  # by the name of the stored matrix that each adapts


@dataclass(frozen=True, eq=False)
class Weight:
    """Some rows and columns of a stored matrix. It is read on demand, so that loading holds one at a time."""

    name: str
    stored_shape: tuple[int, int]
    read: Callable[[], Matrix]  # gives [outputs, inputs], which may be a view of a mapped file
    rows: slice = field(default_factory=lambda: ALL)
    columns: slice = field(default_factory=lambda: ALL)

    @property
    def outputs(self) -> int:
        return len(range(self.stored_shape[0])[self.rows])

    @property
    def inputs(self) -> int:
        return len(range(self.stored_shape[1])[self.columns])

    def adapted_by(self, adapter: AdapterWeights) -> LowRank | None:
        whole = adapter.get(self.name)
        return whole and LowRank(whole.shrink[:, self.columns], whole.expand[self.rows])


def stacked(weights: Sequence[Weight], dtype: torch.dtype) -> Tensor:
    """For a back end that multiplies only floats."""
    return torch.cat([widened(weight.read(), dtype) for weight in weights])
