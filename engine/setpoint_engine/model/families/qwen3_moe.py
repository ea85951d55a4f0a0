"""Qwen3-MoE: Qwen3's attention, and routed experts in every layer that the config doesn't keep dense."""

from collections.abc import Iterator

from pydantic import AliasChoices, Field, PositiveInt

from setpoint_engine.kernels.operations import Add, Attention, Experts, Operation
from setpoint_engine.model.architecture import MixtureArchitecture
from setpoint_engine.model.loading.weights import Reader


class Config(MixtureArchitecture):
    has_one_kind_of_layer = True

    num_local_experts: PositiveInt = Field(validation_alias=AliasChoices("num_experts", "num_local_experts"))
    moe_intermediate_size: PositiveInt
    norm_topk_prob: bool
    decoder_sparse_step: PositiveInt
    mlp_only_layers: list[int]
    attention_bias: bool

    @property
    def expert_size(self) -> int:
        return self.moe_intermediate_size

    def layer(self, index: int, read: Reader) -> Iterator[Operation]:
        yield read.norm("input_layernorm")
        yield read.qkv("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj", bias=self.attention_bias)
        norms = read.head_norms("self_attn.q_norm", "self_attn.k_norm")
        yield Attention(index, read.rotations(self.rope_parameters), self.window(index), head_norms=norms)
        yield read.attention_output("self_attn.o_proj", bias=self.attention_bias)
        yield Add()

        yield read.norm("post_attention_layernorm")
        if index in self.mlp_only_layers or (index + 1) % self.decoder_sparse_step:
            yield read.gated("mlp.gate_proj", "mlp.up_proj")
            yield read.down("mlp.down_proj")
        else:
            router, experts = read.router("mlp.gate"), read.experts("mlp.experts")
            yield Experts(router, experts, self.num_experts_per_tok, normalizes=self.norm_topk_prob)
        yield Add()
