"""compressed-tensors, which LLM Compressor writes: integers of 4 or 8 bits, packed or not, and FP8."""

from typing import Any, Literal

import torch
from pydantic import BaseModel, PositiveInt, field_validator
from torch import Tensor

from setpoint_engine.kernels.weights import Quantized
from setpoint_engine.model.loading.quantized.format import (
    INTEGERS,
    WORDS,
    QuantizedFormat,
    Unpack,
    ceil_div,
    claim_order,
    packed_bits,
    skip_activation_scales,
    unpack_words,
)
from setpoint_engine.model.loading.quantized.fp8 import E4M3, ScaleGrid, claim_float8
from setpoint_engine.model.loading.tensors import FLOATS, Tensors
from setpoint_engine.model.refusal import unsupported

_Layout = Literal["pack-quantized", "int-quantized", "float-quantized", "naive-quantized", "dense"]


class _Weights(BaseModel):
    num_bits: Literal[4, 8]
    strategy: Literal["tensor", "channel", "group", "block"] | None = None
    group_size: int | None = None
    block_structure: tuple[PositiveInt, PositiveInt] | None = None


class _Scheme(BaseModel):
    weights: _Weights | None = None
    input_activations: dict[str, Any] | None = None
    format: _Layout | None = None


class _Sparsity(BaseModel):
    format: Literal["dense"] = "dense"


class CompressedTensors(QuantizedFormat):
    format: Literal[_Layout, "mixed-precision"]
    config_groups: dict[str, _Scheme]
    quantization_status: Literal["compressed", "frozen"] = "compressed"  # either way, the tensors tell
    kv_cache_scheme: dict[str, Any] | None = None
    sparsity_config: _Sparsity | None = None
    transform_config: None = None  # rotations that would have to run beside the weights

    @field_validator("transform_config", mode="before")
    @classmethod
    def _empty_is_none(cls, value: object) -> object:
        return value or None

    @property
    def quantizes_activations(self) -> bool:
        return bool(self.kv_cache_scheme) or any(
            each.input_activations for each in self.config_groups.values()
        )

    def holds(self, tensors: Tensors, module: str) -> bool:
        plain = f"{module}.weight"
        if plain in tensors and tensors.dtype(plain) in FLOATS and f"{plain}_scale" in tensors:
            raise unsupported(str(tensors.error(plain, "has scales, but was saved before it was rounded")))
        return f"{plain}_packed" in tensors or (plain in tensors and tensors.dtype(plain) not in FLOATS)

    def claim(self, tensors: Tensors, module: str, shape: tuple[int, int]) -> Unpack:
        weight = f"{module}.weight"
        schemes = [each.weights for each in self.config_groups.values() if each.weights]
        blocks = [each.block_structure or (1, each.group_size or shape[1]) for each in schemes]
        grid = ScaleGrid(tensors, f"{weight}_scale", shape, blocks)
        skip_activation_scales(tensors, module)
        tensors.skip(f"{weight}_shape")
        if weight in tensors and tensors.dtype(weight) == E4M3:
            return claim_float8(tensors, weight, shape, grid)
        return _claim_integers(tensors, weight, shape, grid)


def _claim_integers(tensors: Tensors, weight: str, shape: tuple[int, int], grid: ScaleGrid) -> Unpack:
    """Its integers are signed. Packing adds half their range, and so does this to the unpacked."""
    (outputs, inputs), (rows, groups) = shape, grid.size
    packed, zero_point, order = (f"{weight}_{name}" for name in ("packed", "zero_point", "g_idx"))
    if is_packed := packed in tensors:
        bits = packed_bits(tensors, packed, 1, inputs)
        tensors.claim(packed, (outputs, ceil_div(inputs * bits, 32)), WORDS)
    else:
        bits = 8
        tensors.claim(weight, shape, ("I8",))
    half = 1 << bits - 1
    has_packed_zeros = zero_point in tensors and tensors.dtype(zero_point) in WORDS
    if has_packed_zeros:
        tensors.claim(zero_point, (ceil_div(rows * bits, 32), groups), WORDS)
    elif zero_point in tensors:
        tensors.claim(zero_point, grid.size[: len(tensors.shape(zero_point))], ("I8",))
    group_of = claim_order(tensors, order, inputs, groups) if order in tensors else grid.group_of

    def unsigned(name: str) -> Tensor:
        return tensors.read(name).view(torch.uint8) + half

    def unpack() -> Quantized:
        codes = unpack_words(tensors.read(packed), bits)[:, :inputs] if is_packed else unsigned(weight)
        if has_packed_zeros:
            zeros = unpack_words(tensors.read(zero_point).T, bits)[:, :rows].T
        elif zero_point in tensors:
            zeros = unsigned(zero_point).reshape(grid.size)
        else:
            zeros = torch.full(grid.size, half, dtype=torch.uint8)
        return Quantized(INTEGERS[bits], codes, grid.scales(), zeros[grid.row_of], group_of)

    return unpack
