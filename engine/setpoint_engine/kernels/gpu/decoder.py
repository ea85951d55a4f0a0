"""The decoder on Triton kernels and torch's matrix multiplies. Nothing here waits for the device."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import embedding, linear

from setpoint_engine.kernels.device import Device
from setpoint_engine.kernels.gpu.attention import PagedAttention
from setpoint_engine.kernels.gpu.batch import DeviceBatch, Layout, lay_out
from setpoint_engine.kernels.gpu.graphs import DecodeGraphs
from setpoint_engine.kernels.gpu.pointwise import add_and_norm, gate, rotate_and_cache
from setpoint_engine.kernels.interface import DecoderShape, DecoderWeights, FlatBatch, LayerWeights
from setpoint_engine.kernels.ranks import ALONE, Ranks


@dataclass(frozen=True)
class _Layer:
    attention_norm: Tensor
    qkv: Tensor
    qkv_bias: Tensor | None
    head_norms: Tensor | None
    out: Tensor
    out_bias: Tensor | None
    mlp_norm: Tensor
    gate_up: Tensor
    down: Tensor
    window: int | None


class TritonDecoder:
    """In a KV block, it keeps both keys and values as [slot, head_dim]."""

    def __init__(
        self, shape: DecoderShape, weights: DecoderWeights, device: Device, ranks: Ranks = ALONE
    ) -> None:
        self.description = "triton" if device.target.type == "cuda" else "triton (interpreted)"
        self.layers_run = 0
        self.graphs: DecodeGraphs | None = None
        self._shape = shape
        self._device = device
        self._ranks = ranks
        self._embedding = self._moved(weights.embedding)
        self._head = self._embedding if weights.head is None else self._moved(weights.head)
        self._final_norm = self._moved(weights.final_norm)
        self._rotations = self._moved(weights.rotations)
        self._layers = [self._layer(layer) for layer in weights.layers]
        self._attention = PagedAttention(shape, self._embedding.dtype, device.processors)

    def capture(self, cache: Tensor, sequences: int) -> None:
        """From now on, a step of up to this many decodes over `cache` is one graph."""
        blocks_per_sequence = -(-len(self._rotations) // self._block_size(cache))
        hidden = self._embedding.new_empty(sequences, self._shape.hidden_size)
        self.graphs = DecodeGraphs(self._run, cache, hidden, sequences * blocks_per_sequence, self._device)

    def forward(self, batch: FlatBatch, cache: Tensor) -> Tensor:
        """What it returns lasts until the next call."""
        sizes = (batch, self._block_size(cache), self._attention.tile_tokens)
        if self.graphs and (rows := self.graphs.rows_for(batch, cache)):
            _, array = lay_out(*sizes, padded=Layout.of_decodes(rows))
            self.layers_run += len(self._layers)
            return self.graphs.replay(rows, array)[: len(batch.token_ids)]
        layout, array = lay_out(*sizes)
        return self._run(DeviceBatch.over(self._device.upload(array), layout), cache)

    def logits(self, hidden: Tensor) -> Tensor:
        normed = add_and_norm(hidden.contiguous(), None, self._final_norm, self._shape.norm_eps)
        return linear(normed, self._head).float()

    def _run(self, batch: DeviceBatch, cache: Tensor) -> Tensor:
        shape, ranks = self._shape, self._ranks
        hidden = ranks.embed(lambda ids: embedding(ids, self._embedding), shape.vocab_size, batch.token_ids)
        update = None
        for layer, layer_cache in zip(self._layers, cache.unbind(1), strict=True):
            x = add_and_norm(hidden, update, layer.attention_norm, shape.norm_eps)
            x = linear(x, layer.qkv, layer.qkv_bias)  # [rows, (heads + 2 * kv_heads) * head_dim]
            rotate_and_cache(x, layer_cache, batch, shape, self._rotations, layer.head_norms)
            x = self._attention(x, layer_cache, batch, layer.window)
            update = ranks.sum(linear(x, layer.out, layer.out_bias))
            x = add_and_norm(hidden, update, layer.mlp_norm, shape.norm_eps)
            update = ranks.sum(linear(gate(linear(x, layer.gate_up)), layer.down))
            self.layers_run += 1
        return hidden if update is None else hidden.add_(update)

    def _block_size(self, cache: Tensor) -> int:
        return cache.shape[-1] // self._shape.head_dim

    def _layer(self, weights: LayerWeights) -> _Layer:
        norms = [norm for norm in (weights.query_norm, weights.key_norm) if norm is not None]
        return _Layer(
            attention_norm=self._moved(weights.attention_norm),
            qkv=self._moved(weights.qkv),
            qkv_bias=None if weights.qkv_bias is None else self._moved(weights.qkv_bias),
            head_norms=self._moved(torch.stack(norms)) if norms else None,
            out=self._moved(weights.out),
            out_bias=None if weights.out_bias is None else self._moved(weights.out_bias),
            mlp_norm=self._moved(weights.mlp_norm),
            gate_up=self._moved(torch.cat([weights.gate, weights.up])),
            down=self._moved(weights.down),
            window=weights.window,
        )

    def _moved(self, tensor: Tensor) -> Tensor:
        return tensor.to(self._device.target).contiguous()
