"""Mistral: no biases, and a sliding window on every layer or on those that `layer_types` names."""

from collections.abc import Iterator

from setpoint_engine.kernels.operations import Add, Attention, Operation
from setpoint_engine.model.architecture import Architecture
from setpoint_engine.model.loading.weights import Reader


class Config(Architecture):
    def layer(self, index: int, read: Reader) -> Iterator[Operation]:
        yield read.norm("input_layernorm")
        yield read.qkv("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj")
        yield Attention(index, read.rotations(self.rope_parameters), self.window(index))
        yield read.attention_output("self_attn.o_proj")
        yield Add()

        yield read.norm("post_attention_layernorm")
        yield read.gated("mlp.gate_proj", "mlp.up_proj")
        yield read.down("mlp.down_proj")
        yield Add()
