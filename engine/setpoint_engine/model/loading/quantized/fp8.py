"""FP8 weights (E4M3), with a scale for the whole matrix, for each output, or for each block."""

from collections.abc import Sequence
from typing import Literal

import torch
from pydantic import PositiveInt
from torch import Tensor

from setpoint_engine.kernels.weights import Codes, Quantized
from setpoint_engine.model.loading.quantized.format import (
    QuantizedFormat,
    Unpack,
    runs_of,
    skip_activation_scales,
)
from setpoint_engine.model.loading.tensors import FLOATS, Tensors

E4M3 = "F8_E4M3"


class Fp8(QuantizedFormat):
    weight_block_size: tuple[PositiveInt, PositiveInt] | None = None
    fmt: Literal["e4m3"] | None = None

    @property
    def quantizes_activations(self) -> bool:
        return True

    def holds(self, tensors: Tensors, module: str) -> bool:
        return f"{module}.weight" in tensors and tensors.dtype(f"{module}.weight") not in FLOATS

    def claim(self, tensors: Tensors, module: str, shape: tuple[int, int]) -> Unpack:
        # Despite its name, that too is what a code is multiplied by.
        scale = name if (name := f"{module}.weight_scale_inv") in tensors else f"{module}.weight_scale"
        skip_activation_scales(tensors, module)
        grid = ScaleGrid(tensors, scale, shape, [self.weight_block_size] if self.weight_block_size else [])
        return claim_float8(tensors, f"{module}.weight", shape, grid)


class ScaleGrid:
    """Scales that each cover a block of a matrix, be that one row's group or the whole of it."""

    def __init__(
        self, tensors: Tensors, name: str, shape: tuple[int, int], blocks: Sequence[tuple[int, int]]
    ) -> None:
        self._tensors, self._name, stored = tensors, name, tensors.shape(name)
        self.size = rows, groups = [*stored, 1, 1][:2]
        tensors.claim(name, self.size[: len(stored)])
        self.row_of = runs_of(tensors, name, shape[0], rows, [height for height, _ in blocks])
        self.group_of = runs_of(tensors, name, shape[1], groups, [width for _, width in blocks])

    def scales(self) -> Tensor:
        return self._tensors.read(self._name).float().reshape(self.size)[self.row_of]


def claim_float8(tensors: Tensors, name: str, shape: tuple[int, int], grid: ScaleGrid) -> Unpack:
    tensors.claim(name, shape, (E4M3,))

    def unpack() -> Quantized:
        codes, scales = tensors.read(name).view(torch.uint8), grid.scales()
        if (codes & 0x7F).max() == 0x7F:  # the kernels would take it for a number
            raise tensors.error(name, "has weights that are NaN")
        return Quantized(
            Codes.FLOAT8, codes, scales, torch.zeros_like(scales, dtype=torch.uint8), grid.group_of
        )

    return unpack
