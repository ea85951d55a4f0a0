"""The decoder in plain PyTorch: what the other kernels are tested against, and what runs without them."""

from itertools import pairwise

import torch
from torch import Tensor
from torch.nn.functional import linear, scaled_dot_product_attention, silu

from setpoint_engine.kernels.interface import DecoderShape, DecoderWeights, FlatBatch, LayerWeights
from setpoint_engine.kernels.ranks import ALONE, Ranks


class ReferenceDecoder:
    description = "reference"

    def __init__(self, shape: DecoderShape, weights: DecoderWeights, ranks: Ranks = ALONE) -> None:
        self._ranks = ranks
        self._shape = shape
        self._weights = weights
        self._layers = list(weights.layers)
        self.layers_run = 0

    def forward(self, batch: FlatBatch, cache: Tensor) -> Tensor:
        ranks, embedding = self._ranks, self._weights.embedding
        hidden = ranks.embed(embedding.__getitem__, len(embedding), batch.token_ids)  # [tokens, hidden]
        for index, layer in enumerate(self._layers):
            x = self._norm(hidden, layer.attention_norm)
            hidden = hidden + ranks.sum(self._attention(x, layer, batch, cache[:, index]))
            x = self._norm(hidden, layer.mlp_norm)
            hidden = hidden + ranks.sum(linear(silu(linear(x, layer.gate)) * linear(x, layer.up), layer.down))
            self.layers_run += 1
        return hidden

    def logits(self, hidden: Tensor) -> Tensor:
        head = self._weights.embedding if self._weights.head is None else self._weights.head
        return linear(self._norm(hidden, self._weights.final_norm), head).float()

    def _norm(self, x: Tensor, weight: Tensor | None) -> Tensor:
        if weight is None:
            return x
        scale = torch.rsqrt(x.float().pow(2).mean(-1, keepdim=True) + self._shape.norm_eps)
        return weight * (x * scale).to(x.dtype)

    def _attention(self, x: Tensor, layer: LayerWeights, batch: FlatBatch, cache: Tensor) -> Tensor:
        shape = self._shape
        heads = linear(x, layer.qkv, layer.qkv_bias).unflatten(-1, (-1, shape.head_dim))
        query, key, value = heads.split([shape.num_heads, shape.num_kv_heads, shape.num_kv_heads], dim=1)
        rotations = self._weights.rotations[batch.positions].to(x.dtype)
        query = rotate(self._norm(query, layer.query_norm), rotations)
        key = rotate(self._norm(key, layer.key_norm), rotations)

        # Both as [blocks, slot, kv_heads, head_dim].
        keys = cache[:, :, 0].unflatten(-1, (shape.head_dim, -1)).permute(0, 3, 1, 2)
        values = cache[:, :, 1].unflatten(-1, (-1, shape.head_dim)).permute(0, 2, 1, 3)
        block_size = keys.shape[1]
        blocks = batch.blocks[batch.block_starts[batch.sequence_of] + batch.positions // block_size]
        keys[blocks, batch.positions % block_size] = key
        values[blocks, batch.positions % block_size] = value

        attended = paged_attention(query, keys, values, batch, layer.window)
        return linear(attended.flatten(1), layer.out, layer.out_bias)


def rotate(heads: Tensor, rotations: Tensor) -> Tensor:
    """RoPE on [tokens, heads, head_dim]."""
    cos, sin = rotations[:, None].chunk(2, dim=-1)
    first, second = heads.chunk(2, dim=-1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin], dim=-1)


def paged_attention(
    query: Tensor, keys: Tensor, values: Tensor, batch: FlatBatch, window: int | None
) -> Tensor:
    """Gathers each sequence's blocks and attends causally. Takes and gives [tokens, heads, head_dim]."""
    attended = torch.empty_like(query)
    tables = batch.blocks.tensor_split(batch.block_starts[1:-1])
    for (first, last), table in zip(pairwise(batch.query_starts.tolist()), tables, strict=True):
        length = int(batch.positions[last - 1]) + 1
        distance = batch.positions[first:last, None] - torch.arange(length)
        attended[first:last] = scaled_dot_product_attention(
            query[None, first:last].transpose(1, 2),
            keys[table].flatten(0, 1)[None, :length].transpose(1, 2),
            values[table].flatten(0, 1)[None, :length].transpose(1, 2),
            attn_mask=(distance >= 0) & (distance < (window or length)),
            enable_gqa=True,
        )[0].transpose(0, 1)
    return attended
