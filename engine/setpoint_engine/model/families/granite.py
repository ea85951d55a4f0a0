"""Granite 3: a Llama whose embedding, attention scores, residual branches and logits have multipliers."""

from collections.abc import Iterator
from dataclasses import replace

from pydantic import FiniteFloat, PositiveFloat

from setpoint_engine.kernels.operations import Add, Attention, Operation, Program
from setpoint_engine.model.architecture import Architecture
from setpoint_engine.model.loading.weights import Reader


class Config(Architecture):
    attention_bias: bool
    embedding_multiplier: FiniteFloat
    attention_multiplier: FiniteFloat
    residual_multiplier: FiniteFloat
    logits_scaling: PositiveFloat

    def layer(self, index: int, read: Reader) -> Iterator[Operation]:
        yield read.norm("input_layernorm")
        yield read.qkv("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj", bias=self.attention_bias)
        yield Attention(index, read.rotations(self.rope_parameters), scale=self.attention_multiplier)
        yield read.attention_output("self_attn.o_proj", bias=self.attention_bias)
        yield Add(self.residual_multiplier)

        yield read.norm("post_attention_layernorm")
        yield read.gated("mlp.gate_proj", "mlp.up_proj")
        yield read.down("mlp.down_proj")
        yield Add(self.residual_multiplier)

    def program(self, read: Reader) -> Program:
        plain = super().program(read)
        # The head is linear, so dividing its input divides the logits.
        final_norm = plain.final_norm / self.logits_scaling
        return replace(plain, embedding_scale=self.embedding_multiplier, final_norm=final_norm)

    def check_length(self, max_model_len: int) -> None:
        super().check_length(max_model_len)
        self.check_no_window(max_model_len, "Granite")
