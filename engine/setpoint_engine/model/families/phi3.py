"""Phi-3, 3.5 and 4: fused projections, RoPE on part of a head, and LongRoPE."""

import logging
from collections.abc import Iterator
from typing import Self

from pydantic import model_validator

from setpoint_engine.kernels.operations import Add, Attention, Operation
from setpoint_engine.model.architecture import Architecture
from setpoint_engine.model.reader import Reader
from setpoint_engine.model.rope import PhiRope

logger = logging.getLogger(__name__)


class Config(Architecture):
    rope_parameters: PhiRope
    layer_types: None = None  # its window is on every layer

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

    @property
    def default_length(self) -> int:
        """As far as LongRoPE's short factors go, which are the ones that Transformers uses up to there."""
        rope = self.rope_parameters
        short = rope.original_max_position_embeddings if rope.rope_type == "longrope" else self.context_length
        return min(short, self.context_length)

    def check_length(self, max_model_len: int) -> None:
        super().check_length(max_model_len)
        if max_model_len > (short := self.default_length):
            logger.warning(
                "maxModelLen is over %d, so LongRoPE's long factors apply to short requests too.", short
            )
        elif short < self.context_length:
            logger.info(
                "A maxModelLen (--max-model-len) over %d, up to %d, turns LongRoPE on.",
                short,
                self.context_length,
            )
