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
from setpoint_engine.model.tensor_check import EMBEDDING, HEAD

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
    """The checkpoint has passed `check_tensors`."""
    shape, part = architecture.shape, shard_shape(architecture.shape, ranks)
    stored, columns = checkpoint.tensors(), _mlp_columns(shape, ranks)

    def head_rows(heads: int, held: int) -> slice:
        first = ranks.rank * heads // ranks.size
        return slice(first * shape.head_dim, (first + held) * shape.head_dim)

    rows_of = {"q": head_rows(shape.num_heads, part.num_heads)}
    rows_of |= dict.fromkeys("kv", head_rows(shape.num_kv_heads, part.num_kv_heads))

    def read(name: str, at: slice | tuple[slice, slice] = _ALL) -> Tensor:
        # The file is mapped, so only the part that is copied is read.
        return checkpoint.tensor(name)[at].to(dtype, copy=True, memory_format=torch.contiguous_format)

    def read_if_stored(name: str) -> Tensor | None:
        return read(name) if name in stored else None

    def read_vocabulary(name: str) -> Tensor:
        first = ranks.rank * part.vocab_size
        rows = read(name, slice(first, first + part.vocab_size))
        return pad(rows, (0, 0, 0, part.vocab_size - len(rows))) if len(rows) < part.vocab_size else rows

    def read_layer(index: int) -> LayerWeights:
        layer = f"model.layers.{index}"
        attention = f"{layer}.self_attn"

        def qkv(kind: str) -> Tensor:
            return torch.cat([read(f"{attention}.{x}_proj.{kind}", rows) for x, rows in rows_of.items()])

        return LayerWeights(
            attention_norm=read(f"{layer}.input_layernorm.weight"),
            qkv=qkv("weight"),
            qkv_bias=qkv("bias") if architecture.has_qkv_bias else None,
            query_norm=read_if_stored(f"{attention}.q_norm.weight"),
            key_norm=read_if_stored(f"{attention}.k_norm.weight"),
            out=read(f"{attention}.o_proj.weight", (_ALL, rows_of["q"])),
            # The ranks' outputs are summed, so only one of them adds the bias.
            out_bias=None if ranks.rank else read_if_stored(f"{attention}.o_proj.bias"),
            mlp_norm=read(f"{layer}.post_attention_layernorm.weight"),
            gate=read(f"{layer}.mlp.gate_proj.weight", columns),
            up=read(f"{layer}.mlp.up_proj.weight", columns),
            down=read(f"{layer}.mlp.down_proj.weight", (_ALL, columns)),
            window=architecture.window(index),
        )

    # As in Transformers, a saved head that differs from the embedding wins over `tie_word_embeddings`.
    embedding, *heads = (read_vocabulary(name) for name in (EMBEDDING, HEAD) if name in stored)
    return DecoderWeights(
        embedding=embedding,
        layers=map(read_layer, range(shape.num_layers)),
        final_norm=read("model.norm.weight"),
        head=next((head for head in heads if not torch.equal(head, embedding)), None),
        rotations=architecture.rope_parameters.rotations(head_dim=shape.head_dim, positions=positions),
    )


def _mlp_columns(shape: DecoderShape, ranks: Ranks) -> slice:
    return slice(*(shape.intermediate_size * rank // ranks.size for rank in (ranks.rank, ranks.rank + 1)))
