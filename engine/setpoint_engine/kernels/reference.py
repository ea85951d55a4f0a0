"""The operations in plain PyTorch: what the other kernels are tested against, and what runs without them."""

from collections.abc import Sequence
from itertools import pairwise
from typing import assert_never

import torch
from torch import Tensor
from torch.nn.functional import gelu, linear, scaled_dot_product_attention, silu

from setpoint_engine.kernels.interface import DecoderShape, FlatBatch
from setpoint_engine.kernels.operations import (
    Activation,
    Add,
    Attention,
    Experts,
    Gated,
    Linear,
    Norm,
    Operation,
    Program,
)
from setpoint_engine.kernels.ranks import ALONE, Ranks
from setpoint_engine.kernels.weights import AdapterWeights, Weight, widened


class ReferenceDecoder:
    description = "reference"

    def __init__(self, shape: DecoderShape, program: Program, ranks: Ranks = ALONE) -> None:
        self.layers_run = 0
        self._ranks = ranks
        self._shape = shape
        self._program = program
        self._head = program.head or program.embedding
        weights = {program.embedding, self._head}.union(*map(_weights_of, program.operations))
        self._matrices = {weight: widened(weight.read(), program.dtype) for weight in weights}
        self._adapters: dict[int, AdapterWeights] = {}

    def attach(self, adapter: int, weights: AdapterWeights) -> None:
        self._adapters[adapter] = weights

    def detach(self, adapter: int) -> None:
        del self._adapters[adapter]

    def forward(self, batch: FlatBatch, cache: Tensor) -> Tensor:
        ranks, embedding = self._ranks, self._matrices[self._program.embedding]
        embedded = ranks.embed(embedding.__getitem__, len(embedding), batch.token_ids)
        x = residual = embedded * self._program.embedding_scale  # [tokens, hidden]
        for operation in self._program.operations:
            match operation:
                case Norm(weight):
                    x = self._norm(x, weight)
                case Linear(weights, bias, is_partial):
                    x = torch.cat([self._project(x, weight, batch) for weight in weights], dim=1)
                    x = x if bias is None else x + bias
                    x = ranks.sum(x) if is_partial else x
                case Gated(gate, up, activation):
                    x = activate(self._project(x, gate, batch), activation) * self._project(x, up, batch)
                case Attention():
                    x = self._attention(x, operation, batch, cache[:, operation.layer])
                    self.layers_run += 1
                case Experts():
                    x = ranks.sum(self._experts(x, operation))
                case Add(scale):
                    x = residual = residual + scale * x
                case _:
                    assert_never(operation)
        return residual

    def logits(self, hidden: Tensor) -> Tensor:
        return linear(self._norm(hidden, self._program.final_norm), self._matrices[self._head]).float()

    def _norm(self, x: Tensor, weight: Tensor) -> Tensor:
        scale = torch.rsqrt(x.float().pow(2).mean(-1, keepdim=True) + self._shape.norm_eps)
        return (x * scale * weight).to(x.dtype)

    def _project(self, x: Tensor, weight: Weight, batch: FlatBatch) -> Tensor:
        result = linear(x, self._matrices[weight])
        for adapter in set(batch.adapters.tolist()) - {0}:
            if low_rank := weight.adapted_by(self._adapters[adapter]):
                rows = batch.adapters[batch.sequence_of] == adapter
                result[rows] += linear(linear(x[rows], low_rank.shrink), low_rank.expand)
        return result

    def _attention(self, qkv: Tensor, attention: Attention, batch: FlatBatch, cache: Tensor) -> Tensor:
        shape = self._shape
        heads = qkv.unflatten(-1, (-1, shape.head_dim))
        query, key, value = heads.split([shape.num_heads, shape.num_kv_heads, shape.num_kv_heads], dim=1)
        if (norms := attention.head_norms) is not None:
            query, key = self._norm(query, norms[0]), self._norm(key, norms[1])
        rotations = attention.rotations[batch.rope_rows].to(qkv.dtype)
        query, key = rotate(query, rotations), rotate(key, rotations)

        # Both as [blocks, slot, kv_heads, head_dim].
        keys = cache[:, :, 0].unflatten(-1, (shape.head_dim, -1)).permute(0, 3, 1, 2)
        values = cache[:, :, 1].unflatten(-1, (-1, shape.head_dim)).permute(0, 2, 1, 3)
        block_size = keys.shape[1]
        blocks = batch.blocks[batch.block_starts[batch.sequence_of] + batch.positions // block_size]
        keys[blocks, batch.positions % block_size] = key
        values[blocks, batch.positions % block_size] = value
        return paged_attention(query, keys, values, batch, attention.window, attention.scale).flatten(1)

    def _experts(self, x: Tensor, routed: Experts) -> Tensor:
        matrices, mixed = self._matrices, torch.zeros_like(x)
        shares, chosen = route(linear(x, matrices[routed.router]), routed)
        for index in chosen.unique().tolist():
            expert, (rows, choices) = routed.experts[index], torch.where(chosen == index)
            gate, up = linear(x[rows], matrices[expert.gate]), linear(x[rows], matrices[expert.up])
            result = linear(activate(gate, routed.activation) * up, matrices[expert.down])
            mixed[rows] += shares[rows, choices, None] * result
        return mixed


def _weights_of(operation: Operation) -> Sequence[Weight]:
    if isinstance(operation, Experts):
        return [operation.router, *(weight for each in operation.experts for weight in vars(each).values())]
    return operation.weights if isinstance(operation, Linear | Gated) else ()


def activate(x: Tensor, activation: Activation) -> Tensor:
    return silu(x) if activation is Activation.SILU else gelu(x, approximate="tanh")


def route(logits: Tensor, routed: Experts) -> tuple[Tensor, Tensor]:
    """Each token's shares, and the experts that have them. Both are [tokens, per_token]."""
    shares, chosen = logits.softmax(-1, dtype=torch.float32).topk(routed.per_token)
    return (shares / shares.sum(-1, keepdim=True) if routed.normalizes else shares).to(logits.dtype), chosen


def rotate(heads: Tensor, rotations: Tensor) -> Tensor:
    """RoPE on [tokens, heads, head_dim]."""
    cos, sin = rotations[:, None].chunk(2, dim=-1)
    first, second, rest = heads.tensor_split([cos.shape[-1], rotations.shape[-1]], dim=-1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin, rest], dim=-1)


def paged_attention(
    query: Tensor,
    keys: Tensor,
    values: Tensor,
    batch: FlatBatch,
    window: int | None,
    scale: float | None = None,
) -> Tensor:
    """Gathers each sequence's blocks and attends causally. Takes and gives [tokens, heads, head_dim]."""
    attended = torch.empty_like(query)
    tables = batch.blocks.tensor_split(batch.block_starts[1:-1])
    for (first, last), table in zip(pairwise(batch.query_starts.tolist()), tables, strict=True):
        length = int(batch.positions[last - 1]) + 1
        # Blocks that are behind every token's window may have been given back.
        oldest = max(0, int(batch.positions[first]) + 1 - (window or length))
        distance = batch.positions[first:last, None] - torch.arange(oldest, length)
        attended[first:last] = scaled_dot_product_attention(
            query[None, first:last].transpose(1, 2),
            keys[table].flatten(0, 1)[None, oldest:length].transpose(1, 2),
            values[table].flatten(0, 1)[None, oldest:length].transpose(1, 2),
            attn_mask=(distance >= 0) & (distance < (window or length)),
            scale=scale,
            enable_gqa=True,
        )[0].transpose(0, 1)
    return attended
