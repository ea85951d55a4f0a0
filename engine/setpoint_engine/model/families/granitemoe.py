"""Granite's mixture of experts: its multipliers, and routed experts in place of the MLP."""

from collections.abc import Iterator

from setpoint_engine.kernels.operations import Add, Attention, Experts, Operation
from setpoint_engine.model.architecture import MixtureArchitecture
from setpoint_engine.model.families import granite
from setpoint_engine.model.loading.tensors import Spellings
from setpoint_engine.model.loading.weights import Reader


class Config(MixtureArchitecture, granite.Config):
    spellings = Spellings(
        renames=(
            (r"\.input_linear\.weight$", ".experts.gate_up_proj"),
            (r"\.output_linear\.weight$", ".experts.down_proj"),
            (r"\.router\.layer\.", ".router."),
        )
    )

    def layer(self, index: int, read: Reader) -> Iterator[Operation]:
        yield read.norm("input_layernorm")
        yield read.qkv("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj", bias=self.attention_bias)
        yield Attention(index, read.rotations(self.rope_parameters), scale=self.attention_multiplier)
        yield read.attention_output("self_attn.o_proj", bias=self.attention_bias)
        yield Add(self.residual_multiplier)

        yield read.norm("post_attention_layernorm")
        mixture = read.under("block_sparse_moe")
        yield Experts(mixture.router("router"), mixture.experts("experts"), self.num_experts_per_tok)
        yield Add(self.residual_multiplier)
