"""A matrix multiply in which each row has its own matrix: its expert's, or its adapter's.

Rows are sorted by matrix on the device, and the grid is sized for the worst case. So nothing waits for the
routing, a graph can hold it, and a matrix that no row names is never read.
"""

# mypy: disable-error-code="import-untyped, untyped-decorator"

from dataclasses import dataclass
from typing import Self

import torch
import triton
import triton.language as tl
from torch import Tensor

_SMALLEST_DOT, _TALLEST_TILE, _WIDEST_TILE = 16, 64, 64
_TURN_BYTES = 128  # of each row's inputs


@dataclass(frozen=True)
class Grouping:
    order: Tensor  # [rows], sorted by group
    starts: Tensor  # [groups + 1], offsets into `order`

    @classmethod
    def of(cls, group_of: Tensor, groups: int) -> Self:
        """A row whose group is `groups` belongs to none."""
        ranked, order = group_of.sort()
        return cls(order, torch.searchsorted(ranked, torch.arange(groups + 1, device=group_of.device)))


def grouped_linear(x: Tensor, weights: Tensor, grouping: Grouping, *, add_to: Tensor | None = None) -> Tensor:
    """`weights` is [group, outputs, inputs]. If the grouping has k rows for each of x's, they share it."""
    (groups, outputs, inputs), rows = weights.shape, len(grouping.order)
    out = x.new_empty(rows, outputs) if add_to is None else add_to
    height = _TALLEST_TILE if rows > _SMALLEST_DOT * groups else _SMALLEST_DOT
    _grouped_linear[rows // height + min(groups, rows), triton.cdiv(outputs, _WIDEST_TILE)](
        *(x, weights, out, grouping.order, grouping.starts, groups),
        repeats=rows // len(x),
        inputs=inputs,
        outputs=outputs,
        adds=add_to is not None,
        most_groups=max(_SMALLEST_DOT, triton.next_power_of_2(groups)),
        height=height,
        width=_WIDEST_TILE,
        depth=_TURN_BYTES // x.element_size(),
        # The interpreter would multiply bfloat16's bits as integers.
        widens=x.dtype == torch.bfloat16 and triton.knobs.runtime.interpret,
    )
    return out


@triton.jit(do_not_specialize=["groups"])
def _grouped_linear(
    x: tl.tensor,
    weights: tl.tensor,
    out: tl.tensor,
    order: tl.tensor,
    starts: tl.tensor,
    groups: tl.tensor,
    repeats: tl.constexpr,
    inputs: tl.constexpr,
    outputs: tl.constexpr,
    adds: tl.constexpr,
    most_groups: tl.constexpr,
    height: tl.constexpr,
    width: tl.constexpr,
    depth: tl.constexpr,
    widens: tl.constexpr,
) -> None:
    each = tl.arange(0, most_groups)
    sizes = tl.load(starts + each + 1, each < groups, 0) - tl.load(starts + each, each < groups, 0)
    tiles = (sizes + height - 1) // height
    is_earlier = tl.cumsum(tiles, 0) <= tl.program_id(0)
    group = tl.sum(is_earlier.to(tl.int64))
    if group >= groups:
        return
    tile = tl.program_id(0) - tl.sum(tl.where(is_earlier, tiles, 0))
    place = tl.load(starts + group) + tile * height + tl.arange(0, height)
    live = place < tl.load(starts + group + 1)
    row = tl.load(order + place, live, 0)
    column = tl.program_id(1) * width + tl.arange(0, width)

    sums = tl.full([height, width], 0, tl.float32)
    for first in range(0, inputs, depth):
        k = first + tl.arange(0, depth)[None, :]
        left = tl.load(x + (row // repeats * inputs)[:, None] + k, live[:, None] & (k < inputs), 0.0)
        at = ((group * outputs + column) * inputs)[:, None] + k
        right = tl.load(weights + at, (column < outputs)[:, None] & (k < inputs), 0.0)
        if widens:
            left = left.to(tl.float32)
            right = right.to(tl.float32)
        sums = tl.dot(left, tl.trans(right), sums, input_precision="ieee")

    target = out + (row * outputs)[:, None] + column[None, :]
    inside = live[:, None] & (column < outputs)[None, :]
    if adds:
        sums += tl.load(target, inside, 0.0).to(tl.float32)
        tl.debug_barrier()  # as in pointwise.py
    tl.store(target, sums, inside)
