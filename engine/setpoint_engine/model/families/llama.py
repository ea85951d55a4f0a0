"""Llama 2 and 3.x, and models in their shape such as SmolLM2."""

from collections.abc import Iterator

from setpoint_engine.kernels.operations import Add, Attention, Operation
from setpoint_engine.model.architecture import Architecture
from setpoint_engine.model.loading.weights import Reader


class Config(Architecture):
    attention_bias: bool

    def layer(self, index: int, read: Reader) -> Iterator[Operation]:
        yield read.norm("input_layernorm")
        yield read.qkv("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj", bias=self.attention_bias)
        yield Attention(
            index,
            read.rotations(self.rope_parameters),
        )
        yield read.attention_output("self_attn.o_proj", bias=self.attention_bias)
        yield Add()

        yield read.norm("post_attention_layernorm")
        yield read.gated("mlp.gate_proj", "mlp.up_proj")
        yield read.down("mlp.down_proj")
        yield Add()

    def check_length(self, max_model_len: int) -> None:
        super().check_length(max_model_len)
        self.check_no_window(max_model_len, "Llama")
