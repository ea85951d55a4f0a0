"""Lays weight matrices out once, at load, in the order that the products in native/ read them."""

from collections.abc import Callable, Sequence
from itertools import accumulate

import torch
from torch import Tensor
from torch.nn.functional import pad

from setpoint_engine.kernels import library as native
from setpoint_engine.kernels.arena import Arena
from setpoint_engine.kernels.operations import Gated, Linear
from setpoint_engine.kernels.weights import Codes, LowRank, Matrix, Quantized

# Rounding works in float32, a few panels at a time, so that loading never holds a wide copy of a matrix.
_PANELS_AT_ONCE = 8
_STRIP_INPUTS = 8  # see native/adapters.hpp

# Joins matrices of [outputs, n] as panels: [panel, half, lane, n].
Joining = Callable[[Sequence[Tensor], int], Tensor]


def side_by_side(parts: Sequence[Tensor], lanes: int) -> Tensor:
    whole = parts[0] if len(parts) == 1 else torch.cat(list(parts))
    return _padded(whole, 2 * lanes).reshape(-1, 2, lanes, whole.shape[1])


def gate_beside_up(parts: Sequence[Tensor], lanes: int) -> Tensor:
    """Pairs each vector of the gate with its vector of the up projection, to be combined in registers."""
    return torch.stack([_padded(part, lanes).unflatten(0, (-1, lanes)) for part in parts], dim=1)


def round_to_int8(weight: Tensor, group: int) -> tuple[Tensor, Tensor]:
    """[..., input] to int8 [..., group, input] and bfloat16 scales [..., group]."""
    groups = pad(weight.float(), (0, -weight.shape[-1] % group)).unflatten(-1, (-1, group))
    scales = (groups.abs().amax(-1) / 127).clamp_(min=1e-30).bfloat16()
    return (groups / scales[..., None].float()).round_().clamp_(-127, 127).to(torch.int8), scales


class Packer:
    """Owns the memory that it packs into. Native code holds addresses there for as long as this lives."""

    def __init__(self, library: native.Library) -> None:
        self._library = library
        self._arena = Arena()
        self._kept: list[Tensor] = []

    def floats(self, tensor: Tensor | None) -> int | None:
        return None if tensor is None else self._keep(tensor.float())

    def pack(
        self, parts: Sequence[Matrix], join: Joining = side_by_side, *, rounds: bool = False
    ) -> native.Matrix:
        """The parts are all floats or all alike. `rounds` makes floats int8."""
        if quantized := [part for part in parts if isinstance(part, Quantized)]:
            tensors, matrix = [part.codes for part in quantized], self._quantized(quantized, join)
        else:
            tensors = [part for part in parts if isinstance(part, Tensor)]
            panels = join(tensors, self._library.lanes)
            matrix = self._rounded(panels) if rounds else self._plain(panels)
        matrix.outputs, matrix.inputs = tensors[0].shape
        if join is side_by_side:
            matrix.outputs = sum(map(len, tensors))
        return matrix

    def pack_adapter(self, operation: Linear | Gated, low_ranks: Sequence[LowRank | None]) -> native.LowRank:
        """Takes a pair for each of the operation's weights, or None for one that is left alone."""
        packed, lanes, first_output = native.LowRank(), self._library.lanes, 0
        shrinks = [_padded(each.shrink, _STRIP_INPUTS) for each in low_ranks if each]
        packed.shrink, first_ranks = (
            self._strips(torch.cat(shrinks)),
            accumulate(map(len, shrinks), initial=0),
        )
        for place, (weight, each) in enumerate(zip(operation.weights, low_ranks, strict=True)):
            if each:
                first_vector, skipped = divmod(first_output, lanes)
                strips = self._strips(pad(each.expand, (0, 0, skipped, 0)))
                packed.expand[place] = native.Expand(strips, first_vector, next(first_ranks))
            first_output += weight.outputs
            if isinstance(operation, Gated):  # the up projection starts a vector of its own
                first_output += -first_output % lanes
        return packed

    def _strips(self, matrix: Tensor) -> native.Strips:
        whole = pad(_padded(matrix, self._library.lanes), (0, -matrix.shape[1] % _STRIP_INPUTS)).contiguous()
        strips = whole.view(-1, self._library.lanes, whole.shape[1])
        if whole.dtype == torch.bfloat16 and self._library.pairs_bfloat16:
            strips = strips.view(torch.int32)
        return native.Strips(self._keep(strips.mT), len(strips), whole.shape[1])

    def _plain(self, panels: Tensor) -> native.Matrix:
        if panels.dtype != torch.bfloat16:
            ordered = panels.permute(0, 3, 1, 2)
        elif self._library.pairs_bfloat16:
            ordered = (
                pad(panels, (0, panels.shape[-1] % 2)).contiguous().view(torch.int32).permute(0, 3, 1, 2)
            )
        else:  # its halves are interleaved: see load_panel_row
            ordered = panels.permute(0, 3, 2, 1)
        return native.Matrix(panels=self._keep(ordered), format=native.FLOAT_FORMATS[panels.dtype])

    def _rounded(self, panels: Tensor) -> native.Matrix:
        (count, _, lanes, inputs), size = panels.shape, self._library.int8_group
        groups = -(-inputs // size)
        pairs = self._room(count, groups * size // 2, 2, lanes, dtype=torch.int16)
        scales = self._room(count, groups, 2, lanes, dtype=torch.bfloat16)
        for first in range(0, count, _PANELS_AT_ONCE):
            part = slice(first, first + _PANELS_AT_ONCE)
            values, part_scales = round_to_int8(panels[part], size)
            pairs[part] = values.flatten(-2).view(torch.int16).permute(0, 3, 1, 2)
            scales[part] = part_scales.permute(0, 3, 1, 2)
        return native.Matrix(
            panels=pairs.data_ptr(),
            scales=scales.data_ptr(),
            format=native.Format.ROUNDED_INT8,
            groups=groups,
        )

    def _quantized(self, parts: Sequence[Quantized], join: Joining) -> native.Matrix:
        def ordered(field: str) -> Tensor:
            """[panel, input or group, half, lane]"""
            return join([getattr(part, field) for part in parts], self._library.lanes).permute(0, 3, 1, 2)

        first, codes = parts[0], ordered("codes")
        if first.kind is Codes.INT4:
            codes = codes[:, :, 0] | codes[:, :, 1] << 4
        elif first.kind is Codes.FLOAT8:
            codes = codes.transpose(2, 3)
        return native.Matrix(
            panels=self._keep(codes),
            scales=self._keep(ordered("scales")),
            zeros=self._keep(ordered("zeros")),
            group_of=self._keep(first.group_of.int()),
            format=native.Format[first.kind.name],
            groups=first.scales.shape[1],
        )

    def _keep(self, tensor: Tensor) -> int:
        return self._room(*tensor.shape, dtype=tensor.dtype).copy_(tensor).data_ptr()

    def _room(self, *shape: int, dtype: torch.dtype) -> Tensor:
        self._kept.append(self._arena.empty(*shape, dtype=dtype))
        return self._kept[-1]


def _padded(weight: Tensor, multiple: int) -> Tensor:
    missing = -len(weight) % multiple
    return pad(weight, (0, 0, 0, missing)) if missing else weight
