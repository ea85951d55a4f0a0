"""Mixtral: Mistral's attention, and routed experts in place of the MLP."""

from collections.abc import Iterator

from setpoint_engine.kernels.operations import Add, Attention, Experts, Operation
from setpoint_engine.model.architecture import MixtureArchitecture
from setpoint_engine.model.loading.tensors import Spellings
from setpoint_engine.model.loading.weights import Reader


class Config(MixtureArchitecture):
    has_one_kind_of_layer = True
    spellings = Spellings(
        renames=(
            (r"\.block_sparse_moe\.", ".mlp."),
            (r"\.w1\.", ".gate_proj."),
            (r"\.w3\.", ".up_proj."),
            (r"\.w2\.", ".down_proj."),
        )
    )

    def layer(self, index: int, read: Reader) -> Iterator[Operation]:
        yield read.norm("input_layernorm")
        yield read.qkv("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj")
        yield Attention(index, read.rotations(self.rope_parameters), self.window(index))
        yield read.attention_output("self_attn.o_proj")
        yield Add()

        yield read.norm("post_attention_layernorm")
        yield Experts(read.router("mlp.gate"), read.experts("mlp.experts"), self.num_experts_per_tok)
        yield Add()
