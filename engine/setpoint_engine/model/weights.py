"""Maps a checkpoint's tensors, by their Hugging Face names, onto one rank's part of the decoder's weights."""

from dataclasses import replace

import torch
from torch import Tensor
from torch.nn.functional import pad

from setpoint_engine.core.errors import SettingError
from setpoint_engine.kernels.interface import DecoderShape, DecoderWeights, LayerWeights
from setpoint_engine.kernels.ranks import ALONE, Ranks
from setpoint_engine.model.architecture import Architecture
from setpoint_engine.model.checkpoint import Checkpoint

_ALL = slice(None)


def shard_shape(shape: DecoderShape, ranks: Ranks) -> DecoderShape:
    """With more ranks than KV heads, several hold a copy of one."""
    heads, kv_heads = shape.num_heads, shape.num_kv_heads
    sizes = [n for n in range(1, heads + 1) if heads % n == 0 and (kv_heads % n == 0 or n % kv_heads == 0)]
    if ranks.size not in sizes:
        raise SettingError(
            f"--tensor-parallel-size must be one of {', '.join(map(str, sizes))} for this model, "
            f"which has {heads} heads and {kv_heads} KV heads, not {ranks.size}"
        )
    columns = _mlp_columns(shape, ranks)
    return replace(
        shape,
        vocab_size=-(-shape.vocab_size // ranks.size),
        intermediate_size=columns.stop - columns.start,
        num_heads=heads // ranks.size,
        num_kv_heads=max(1, kv_heads // ranks.size),
    )


def read_weights(
    checkpoint: Checkpoint,
    architecture: Architecture,
    dtype: torch.dtype,
    positions: int,
    ranks: Ranks = ALONE,
) -> DecoderWeights:
    shape, part = architecture.shape, shard_shape(architecture.shape, ranks)
    hidden, inner, head_dim = shape.hidden_size, shape.intermediate_size, shape.head_dim
    columns = _mlp_columns(shape, ranks)

    def head_rows(heads: int, held: int) -> tuple[int, slice]:
        first = ranks.rank * heads // ranks.size
        return heads * head_dim, slice(first * head_dim, (first + held) * head_dim)

    projections = {"q": head_rows(shape.num_heads, part.num_heads)}
    projections |= dict.fromkeys("kv", head_rows(shape.num_kv_heads, part.num_kv_heads))

    def read(name: str, *size: int, at: slice | tuple[slice, slice] = _ALL) -> Tensor:
        # The file is mapped, so only the part that is copied is read.
        return checkpoint.tensor(name, *size)[at].to(dtype, copy=True, memory_format=torch.contiguous_format)

    def read_vocabulary(name: str) -> Tensor:
        first = ranks.rank * part.vocab_size
        rows = read(name, shape.vocab_size, hidden, at=slice(first, first + part.vocab_size))
        return pad(rows, (0, 0, 0, part.vocab_size - len(rows))) if len(rows) < part.vocab_size else rows

    def read_layer(index: int) -> LayerWeights:
        layer = f"model.layers.{index}"
        attention = f"{layer}.self_attn"

        def qkv(kind: str, *inputs: int) -> Tensor:
            return torch.cat(
                [
                    read(f"{attention}.{x}_proj.{kind}", n, *inputs, at=at)
                    for x, (n, at) in projections.items()
                ]
            )

        def head_norm(of: str) -> Tensor | None:
            return read(f"{attention}.{of}_norm.weight", head_dim) if architecture.has_head_norms else None

        out_bias, (width, heads) = f"{attention}.o_proj.bias", projections["q"]
        return LayerWeights(
            attention_norm=read(f"{layer}.input_layernorm.weight", hidden),
            qkv=qkv("weight", hidden),
            qkv_bias=qkv("bias") if architecture.has_qkv_bias else None,
            query_norm=head_norm("q"),
            key_norm=head_norm("k"),
            out=read(f"{attention}.o_proj.weight", hidden, width, at=(_ALL, heads)),
            # The ranks' outputs are summed, so only one of them adds the bias.
            out_bias=read(out_bias, hidden) if checkpoint.has_tensor(out_bias) and not ranks.rank else None,
            mlp_norm=read(f"{layer}.post_attention_layernorm.weight", hidden),
            gate=read(f"{layer}.mlp.gate_proj.weight", inner, hidden, at=columns),
            up=read(f"{layer}.mlp.up_proj.weight", inner, hidden, at=columns),
            down=read(f"{layer}.mlp.down_proj.weight", hidden, inner, at=(_ALL, columns)),
            window=architecture.window(index),
        )

    return DecoderWeights(
        embedding=read_vocabulary("model.embed_tokens.weight"),
        layers=map(read_layer, range(shape.num_layers)),
        final_norm=read("model.norm.weight", hidden),
        head=None if architecture.tie_word_embeddings else read_vocabulary("lm_head.weight"),
        rotations=architecture.rope.rotations(
            head_dim=head_dim, positions=positions, default_theta=architecture.rope_theta
        ),
    )


def _mlp_columns(shape: DecoderShape, ranks: Ranks) -> slice:
    return slice(*(shape.intermediate_size * rank // ranks.size for rank in (ranks.rank, ranks.rank + 1)))
