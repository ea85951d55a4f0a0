"""AWQ, in AutoAWQ's GEMM layout: codes and zeros are both packed along the outputs."""

from typing import Literal

import torch
from pydantic import AliasChoices, Field
from torch import Tensor

from setpoint_engine.kernels.weights import Quantized
from setpoint_engine.model.loading.quantized.format import (
    INTEGERS,
    WORDS,
    QuantizedFormat,
    Unpack,
    ceil_div,
    packed_bits,
    runs_of,
    skip_zero_bias,
    unpack_words,
)
from setpoint_engine.model.loading.tensors import Tensors


class Awq(QuantizedFormat):
    bits: Literal[4, 8] = Field(4, validation_alias=AliasChoices("bits", "w_bit"))
    group_size: int = Field(128, validation_alias=AliasChoices("group_size", "q_group_size"))
    version: Literal["gemm", "GEMM"] = Field("gemm", validation_alias=AliasChoices("version", "format"))

    def holds(self, tensors: Tensors, module: str) -> bool:
        return f"{module}.qweight" in tensors

    def claim(self, tensors: Tensors, module: str, shape: tuple[int, int]) -> Unpack:
        (outputs, inputs), codes, zeros, scales = (
            shape,
            *(f"{module}.{n}" for n in ("qweight", "qzeros", "scales")),
        )
        bits, (groups, *_) = packed_bits(tensors, codes, 1, outputs), [*tensors.shape(scales), 1]
        tensors.claim(codes, (inputs, ceil_div(outputs * bits, 32)), WORDS)
        tensors.claim(zeros, (groups, ceil_div(outputs * bits, 32)), WORDS)
        tensors.claim(scales, (groups, outputs))
        skip_zero_bias(tensors, module)
        group_of = runs_of(tensors, scales, inputs, groups, [self.group_size])

        def unpack(name: str) -> Tensor:
            """A word holds its even outputs, and then its odd ones."""
            values = torch.unflatten(unpack_words(tensors.read(name), bits), 1, (-1, 2, 16 // bits))
            return values.transpose(2, 3).flatten(1)[:, :outputs].T

        return lambda: Quantized(
            INTEGERS[bits], unpack(codes), tensors.read(scales).T.float(), unpack(zeros), group_of
        )
