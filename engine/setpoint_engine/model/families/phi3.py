"""Phi-3, 3.5 and 4: fused projections, RoPE on part of a head, and LongRoPE."""

from collections.abc import Iterator
from typing import Self

from pydantic import model_validator

from setpoint_engine.kernels.operations import Add, Attention, Operation
from setpoint_engine.model.architecture import Architecture
from setpoint_engine.model.loading.weights import Reader
from setpoint_engine.model.rope import PhiRope


class Config(Architecture):
    has_one_kind_of_layer = True

    rope_parameters: PhiRope

    def layer(self, index: int, read: Reader) -> Iterator[Operation]:
        yield read.norm("input_layernorm")
        yield read.qkv("self_attn.qkv_proj")
        yield Attention(index, read.rotations(self.rope_parameters), self.window(index))
        yield read.attention_output("self_attn.o_proj")
        yield Add()

        yield read.norm("post_attention_layernorm")
        yield read.gated("mlp.gate_up_proj")
        yield read.down("mlp.down_proj")
        yield Add()

    @model_validator(mode="after")
    def _check_rope(self) -> Self:
        rope = self.rope_parameters
        pairs, odd = divmod(rope.rotated_dims(self.shape.head_dim), 2)
        if odd or not pairs:
            raise ValueError("partial_rotary_factor must leave an even number of a head's dims")
        if rope.rope_type == "longrope" and {len(rope.short_factor), len(rope.long_factor)} != {pairs}:
            raise ValueError(f"short_factor and long_factor must each have {pairs} entries")
        return self
