"""GPTQ, as AutoGPTQ and GPTQModel save it: codes packed along the inputs, and zeros along the outputs."""

from typing import Literal

from pydantic import AliasChoices, Field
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
    runs_of,
    skip_zero_bias,
    unpack_words,
)
from setpoint_engine.model.loading.tensors import Tensors

_ONE_IN_EACH_PLACE = {4: 0x11111111, 8: 0x01010101}


class Gptq(QuantizedFormat):
    bits: Literal[4, 8]
    group_size: int = -1
    sym: bool = False
    checkpoint_format: Literal["gptq", "gptq_v2"] = Field(
        "gptq", validation_alias=AliasChoices("checkpoint_format", "format")
    )
    is_marlin_format: Literal[False] = False

    def holds(self, tensors: Tensors, module: str) -> bool:
        return f"{module}.qweight" in tensors

    def claim(self, tensors: Tensors, module: str, shape: tuple[int, int]) -> Unpack:
        (outputs, inputs), codes, zeros, scales = (
            shape,
            *(f"{module}.{n}" for n in ("qweight", "qzeros", "scales")),
        )
        bits, (groups, *_) = packed_bits(tensors, codes, 0, inputs), [*tensors.shape(scales), 1]
        tensors.claim(codes, (ceil_div(inputs * bits, 32), outputs), WORDS)
        tensors.claim(zeros, (groups, ceil_div(outputs * bits, 32)), WORDS)
        tensors.claim(scales, (groups, outputs))
        skip_zero_bias(tensors, module)
        if (order := f"{module}.g_idx") in tensors:
            group_of = claim_order(tensors, order, inputs, groups)
        else:
            group_of = runs_of(tensors, scales, inputs, groups, [self.group_size])
        # The first version of the format saves each zero less one.
        offset = _ONE_IN_EACH_PLACE[bits] if self.checkpoint_format == "gptq" else 0

        def unpack_zeros() -> Tensor:
            stored = unpack_words(tensors.read(zeros), bits)[:, :outputs]
            # A symmetric matrix's zeros are all the middle code. Some save just that under the old label.
            if self.sym and (stored == 1 << bits - 1).all():
                return stored
            return unpack_words(tensors.read(zeros) + offset, bits)[:, :outputs]

        return lambda: Quantized(
            INTEGERS[bits],
            codes=unpack_words(tensors.read(codes).T, bits)[:, :inputs],
            scales=tensors.read(scales).T.float(),
            zeros=unpack_zeros().T,
            group_of=group_of,
        )
