"""Gemma 3: a norm on each side of a branch, GELU, and local and global layers, with a RoPE for each kind."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any, Literal

import torch
from pydantic import AliasPath, Field, PositiveFloat

from setpoint_engine.kernels.operations import Activation, Add, Attention, Operation, Program
from setpoint_engine.model.architecture import Architecture
from setpoint_engine.model.loading.weights import Reader
from setpoint_engine.model.rope import Rope


class Config(Architecture):
    attention_bias: bool
    query_pre_attn_scalar: PositiveFloat
    layer_types: list[Literal["full_attention", "sliding_attention"]]
    rope_parameters: Rope = Field(validation_alias=AliasPath("rope_parameters", "full_attention"))
    local_rope: Rope = Field(validation_alias=AliasPath("rope_parameters", "sliding_attention"))
    hidden_activation: Literal["gelu_pytorch_tanh"]
    hidden_act: Any = None  # some fine-tunes carry this too, and Transformers ignores it
    attn_logit_softcapping: None = None
    final_logit_softcapping: None = None
    use_bidirectional_attention: Literal[False] | None = None

    def layer(self, index: int, read: Reader) -> Iterator[Operation]:
        # Its norms are saved as their difference from 1.
        yield read.norm("input_layernorm", plus=1)
        yield read.qkv("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj", bias=self.attention_bias)
        yield Attention(
            index,
            read.rotations(self.local_rope if self.window(index) else self.rope_parameters),
            self.window(index),
            scale=self.query_pre_attn_scalar**-0.5,
            head_norms=read.head_norms("self_attn.q_norm", "self_attn.k_norm", plus=1),
        )
        yield read.attention_output("self_attn.o_proj", bias=self.attention_bias)
        yield read.norm("post_attention_layernorm", plus=1)
        yield Add()

        yield read.norm("pre_feedforward_layernorm", plus=1)
        yield read.gated("mlp.gate_proj", "mlp.up_proj", activation=Activation.GELU_TANH)
        yield read.down("mlp.down_proj")
        yield read.norm("post_feedforward_layernorm", plus=1)
        yield Add()

    def program(self, read: Reader) -> Program:
        plain = super().program(read)
        # Rounded to the model's dtype, as it was in training.
        scale = torch.tensor(self.hidden_size**0.5).to(read.dtype).item()
        return replace(plain, embedding_scale=scale, final_norm=plain.final_norm + 1)

    @property
    def context_length(self) -> int:
        """Its config states the length after stretching."""
        return self.max_position_embeddings
