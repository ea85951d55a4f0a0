"""Lays weight matrices out once, at load, in the order that the products in native/ read them."""

import ctypes
from collections.abc import Callable, Sequence
from itertools import accumulate

import torch
from torch import Tensor
from torch.nn.functional import pad

from setpoint_engine.kernels import library as native
from setpoint_engine.kernels.arena import Arena
from setpoint_engine.kernels.operations import Gated, Linear
from setpoint_engine.kernels.weights import Codes, LowRank, Matrix, Quantized

ROUNDED = {"int8": native.Format.ROUNDED_INT8, "int4": native.Format.ROUNDED_INT4}
# The formats that multiply a checkpoint's codes as integers, and the inputs in a block: see native/dots.hpp.
_BLOCKS = {Codes.INT4: (native.Format.BLOCK_INT4, 32), Codes.INT8: (native.Format.BLOCK_INT8, 64)}
_STRIP_INPUTS = 8  # see native/adapters.hpp

# Joins matrices of [outputs, n] as panels: [panel, half, lane, n].
Joining = Callable[[Sequence[Tensor], int], Tensor]


def side_by_side(parts: Sequence[Tensor], lanes: int) -> Tensor:
    whole = parts[0] if len(parts) == 1 else torch.cat(list(parts))
    return _padded(whole, 2 * lanes).reshape(-1, 2, lanes, whole.shape[1])


def gate_beside_up(parts: Sequence[Tensor], lanes: int) -> Tensor:
    """Pairs each vector of the gate with its vector of the up projection, to be combined in registers."""
    return torch.stack([_padded(part, lanes).unflatten(0, (-1, lanes)) for part in parts], dim=1)


class Packer:
    """Owns the memory that it packs into. Native code holds addresses there for as long as this lives."""

    def __init__(self, pool: native.Pool, *, rounds_activations: bool = False) -> None:
        """`rounds_activations` lets a checkpoint's integer codes be multiplied as integers."""
        self._pool, self._library = pool, pool.library
        self._rounds_activations = rounds_activations
        self._arena = Arena()
        self._kept: list[Tensor] = []

    def floats(self, tensor: Tensor | None) -> int | None:
        return None if tensor is None else self._keep(tensor.float())

    def pack(
        self, parts: Sequence[Matrix], join: Joining = side_by_side, *, quantization: str | None = None
    ) -> native.Matrix:
        """The parts are all floats or all alike. `quantization` is what floats are rounded to."""
        tensors = [part.codes if isinstance(part, Quantized) else part for part in parts]
        outputs = sum(map(len, tensors)) if join is side_by_side else len(tensors[0])
        matrix = native.Matrix(inputs=tensors[0].shape[1], outputs=outputs)
        if self._library.onednn:
            matrix.onednn = ctypes.pointer(self._library.onednn)
        if quantized := [part for part in parts if isinstance(part, Quantized)]:
            self._pack_codes(matrix, quantized, join)
        else:
            stored = native.FLOAT_FORMATS[tensors[0].dtype]
            matrix.format = ROUNDED[quantization] if quantization else stored
            if matrix.format == native.Format.BFLOAT16 and matrix.onednn:
                matrix.format = native.Format.AMX_BFLOAT16
            self._fill_panels(matrix, tensors, join, stored)
        return matrix

    def pack_adapter(self, operation: Linear | Gated, low_ranks: Sequence[LowRank | None]) -> native.LowRank:
        """Takes a pair for each of the operation's weights, or None for one that is left alone."""
        packed, lanes, first_output = native.LowRank(), self._library.lanes, 0
        shrinks = [_padded(each.shrink, _STRIP_INPUTS) for each in low_ranks if each]
        packed.shrink = self._strips(torch.cat(shrinks))
        first_ranks = accumulate(map(len, shrinks), initial=0)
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

    def _fill_panels(
        self, matrix: native.Matrix, parts: Sequence[Tensor], join: Joining, stored: native.Format
    ) -> None:
        """Native code reads each row where it lies, so only the rows' addresses are joined."""
        parts = [part.to(parts[0].dtype) for part in parts]
        parts = [part if part.stride(1) == 1 else part.contiguous() for part in parts]
        addresses = [
            part.data_ptr() + torch.arange(len(part))[:, None] * part.stride(0) * part.itemsize
            for part in parts
        ]
        rows = join(addresses, self._library.lanes).contiguous()  # padded with nulls
        matrix.panels = self._room(len(rows), self._library.panel_bytes(matrix), dtype=torch.uint8).data_ptr()
        self._library.pack(self._pool.address, matrix, len(rows), rows.data_ptr(), stored)

    def _pack_codes(self, matrix: native.Matrix, parts: Sequence[Quantized], join: Joining) -> None:
        def ordered(field: str) -> Tensor:
            """[panel, input or group, half, lane]"""
            return join([getattr(part, field) for part in parts], self._library.lanes).permute(0, 3, 1, 2)

        first = parts[0]
        matrix.scales, matrix.zeros = self._keep(ordered("scales")), self._keep(ordered("zeros"))
        matrix.groups = first.scales.shape[1]
        if self._rounds_activations and first.kind in _BLOCKS:
            # Sorting makes runs of groups that are scattered, as with GPTQ's act-order.
            (as_integers, block), (runs, order) = _BLOCKS[first.kind], first.group_of.sort(stable=True)
            if torch.equal(runs[::block].repeat_interleave(block)[: len(runs)], runs):
                matrix.format, matrix.group_of = as_integers, self._keep(runs[::block].int())
                matrix.order = None if torch.equal(runs, first.group_of) else self._keep(order.int())
                self._fill_panels(matrix, [part.codes for part in parts], join, as_integers)
                return
        codes = ordered("codes")
        if first.kind is Codes.INT4:
            codes = codes[:, :, 0] | codes[:, :, 1] << 4
        elif first.kind is Codes.FLOAT8:
            codes = codes.transpose(2, 3)
        matrix.format = native.Format[first.kind.name]
        matrix.panels, matrix.group_of = self._keep(codes), self._keep(first.group_of.int())

    def _keep(self, tensor: Tensor) -> int:
        return self._room(*tensor.shape, dtype=tensor.dtype).copy_(tensor).data_ptr()

    def _room(self, *shape: int, dtype: torch.dtype) -> Tensor:
        self._kept.append(self._arena.empty(*shape, dtype=dtype))
        return self._kept[-1]


def _padded(weight: Tensor, multiple: int) -> Tensor:
    missing = -len(weight) % multiple
    return pad(weight, (0, 0, 0, missing)) if missing else weight
