"""Maps a checkpoint's tensors, by their Hugging Face names, onto the decoder's weights."""

import torch
from torch import Tensor

from setpoint_engine.kernels.interface import DecoderWeights, LayerWeights
from setpoint_engine.model.architecture import Architecture
from setpoint_engine.model.checkpoint import Checkpoint


def read_weights(
    checkpoint: Checkpoint, architecture: Architecture, dtype: torch.dtype, positions: int
) -> DecoderWeights:
    shape = architecture.shape
    hidden, inner, head_dim = shape.hidden_size, shape.intermediate_size, shape.head_dim
    widths = {"q": shape.num_heads * head_dim} | dict.fromkeys("kv", shape.num_kv_heads * head_dim)

    def read(name: str, *size: int) -> Tensor:
        return checkpoint.tensor(name, *size).to(dtype, copy=True)

    def read_layer(index: int) -> LayerWeights:
        layer = f"model.layers.{index}"
        attention = f"{layer}.self_attn"

        def qkv(kind: str, *inputs: int) -> Tensor:
            return torch.cat([read(f"{attention}.{x}_proj.{kind}", n, *inputs) for x, n in widths.items()])

        def head_norm(of: str) -> Tensor | None:
            return read(f"{attention}.{of}_norm.weight", head_dim) if architecture.has_head_norms else None

        out_bias = f"{attention}.o_proj.bias"
        return LayerWeights(
            attention_norm=read(f"{layer}.input_layernorm.weight", hidden),
            qkv=qkv("weight", hidden),
            qkv_bias=qkv("bias") if architecture.has_qkv_bias else None,
            query_norm=head_norm("q"),
            key_norm=head_norm("k"),
            out=read(f"{attention}.o_proj.weight", hidden, widths["q"]),
            out_bias=read(out_bias, hidden) if checkpoint.has_tensor(out_bias) else None,
            mlp_norm=read(f"{layer}.post_attention_layernorm.weight", hidden),
            gate=read(f"{layer}.mlp.gate_proj.weight", inner, hidden),
            up=read(f"{layer}.mlp.up_proj.weight", inner, hidden),
            down=read(f"{layer}.mlp.down_proj.weight", hidden, inner),
            window=architecture.window(index),
        )

    return DecoderWeights(
        embedding=read("model.embed_tokens.weight", shape.vocab_size, hidden),
        layers=map(read_layer, range(shape.num_layers)),
        final_norm=read("model.norm.weight", hidden),
        head=None if architecture.tie_word_embeddings else read("lm_head.weight", shape.vocab_size, hidden),
        rotations=architecture.rope.rotations(
            head_dim=head_dim, positions=positions, default_theta=architecture.rope_theta
        ),
    )
