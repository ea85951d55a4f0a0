"""The operations on Triton kernels and torch's matrix multiplies. Nothing here waits for the device."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import assert_never

import torch
from torch import Tensor
from torch.nn.functional import embedding, linear

from setpoint_engine.kernels.device import Device
from setpoint_engine.kernels.gpu.adapters import Adapters
from setpoint_engine.kernels.gpu.attention import PagedAttention
from setpoint_engine.kernels.gpu.batch import DeviceBatch, Layout, lay_out
from setpoint_engine.kernels.gpu.graphs import DecodeGraphs
from setpoint_engine.kernels.gpu.grouped import Grouping, grouped_linear
from setpoint_engine.kernels.gpu.pointwise import add_and_norm, gate, rotate_and_cache
from setpoint_engine.kernels.interface import DecoderShape, FlatBatch
from setpoint_engine.kernels.operations import (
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
from setpoint_engine.kernels.reference import route
from setpoint_engine.kernels.weights import AdapterWeights, Weight, stacked


@dataclass
class _Step:
    batch: DeviceBatch
    cache: Tensor
    by_adapter: Grouping | None
    residual: Tensor
    # An Add is put off, so that the norm after it does both in one kernel.
    update: Tensor | None = None
    update_scale: float = 1.0


# An operation whose weights are on the device.
_Launch = Callable[[Tensor, _Step], Tensor]


class TritonDecoder:
    """In a KV block, it keeps both keys and values as [slot, head_dim]."""

    def __init__(self, shape: DecoderShape, program: Program, device: Device, ranks: Ranks = ALONE) -> None:
        self.description = "triton" if device.target.type == "cuda" else "triton (interpreted)"
        self.layers_run = 0
        self.graphs: DecodeGraphs | None = None
        self._shape = shape
        self._program = program
        self._device = device
        self._ranks = ranks
        self._embedding = self._matrix(program.embedding)
        self._head = self._matrix(program.head) if program.head else self._embedding
        self._final_norm = self._moved(program.final_norm)
        tables = {each.rotations for each in program.operations if isinstance(each, Attention)}
        self._rotations = {table: self._moved(table) for table in tables}
        self._launches = [self._load(operation) for operation in program.operations]
        self._paged_attention = PagedAttention(shape, program.dtype, device.processors)
        self._adapters = Adapters(program, device)

    def attach(self, adapter: int, weights: AdapterWeights) -> None:
        self._adapters.attach(adapter, weights)

    def detach(self, adapter: int) -> None:
        self._adapters.detach(adapter)

    def capture(self, cache: Tensor, sequences: int) -> None:
        """From now on, a step of up to this many decodes over `cache`, with no adapter, is one graph."""
        blocks_per_sequence = -(-max(map(len, self._rotations)) // self._block_size(cache))
        hidden = self._embedding.new_empty(sequences, self._shape.hidden_size)
        self.graphs = DecodeGraphs(self._run, cache, hidden, sequences * blocks_per_sequence, self._device)

    def forward(self, batch: FlatBatch, cache: Tensor) -> Tensor:
        """What it returns lasts until the next call."""
        sizes = (batch, self._block_size(cache), self._paged_attention.tile_tokens)
        by_adapter = self._adapters.group(batch)
        if self.graphs and not by_adapter and (rows := self.graphs.rows_for(batch, cache)):
            _, array = lay_out(*sizes, padded=Layout.of_decodes(rows))
            self.layers_run += self._shape.num_layers
            return self.graphs.replay(rows, array)[: len(batch.token_ids)]
        layout, array = lay_out(*sizes)
        return self._run(DeviceBatch.over(self._device.upload(array), layout), cache, by_adapter)

    def logits(self, hidden: Tensor) -> Tensor:
        normed = add_and_norm(hidden.contiguous(), None, self._final_norm, self._shape.norm_eps)
        return linear(normed, self._head).float()

    def _run(self, batch: DeviceBatch, cache: Tensor, by_adapter: Grouping | None = None) -> Tensor:
        x = self._ranks.embed(
            partial(embedding, weight=self._embedding), len(self._embedding), batch.token_ids
        )
        if self._program.embedding_scale != 1:
            x *= self._program.embedding_scale
        step = _Step(batch, cache, by_adapter, x)
        for launch in self._launches:
            x = launch(x, step)
        return x if step.update is None else x.add_(step.update, alpha=step.update_scale)

    def _load(self, operation: Operation) -> _Launch:
        match operation:
            case Norm(weight):
                return partial(self._norm, self._moved(weight))
            case Linear(weights, bias):
                moved_bias = None if bias is None else self._moved(bias)
                return partial(self._linear, operation, self._matrix(*weights), moved_bias)
            case Gated():
                return partial(self._gated, operation, self._matrix(*operation.weights))
            case Attention(head_norms=norms):
                return partial(self._attention, operation, None if norms is None else self._moved(norms))
            case Experts(router, experts):
                gate_up = torch.stack([self._matrix(each.gate, each.up) for each in experts])
                down = torch.stack([self._matrix(each.down) for each in experts])
                return partial(self._experts, operation, self._matrix(router), gate_up, down)
            case Add(scale):
                return partial(self._add, scale)
            case _:
                assert_never(operation)

    def _norm(self, weight: Tensor, x: Tensor, step: _Step) -> Tensor:
        update, step.update = step.update, None
        return add_and_norm(x, update, weight, self._shape.norm_eps, step.update_scale)

    def _linear(
        self, operation: Linear, matrix: Tensor, bias: Tensor | None, x: Tensor, step: _Step
    ) -> Tensor:
        result = linear(x, matrix, bias)
        if step.by_adapter:
            self._adapters.add(operation, x, result, step.by_adapter)
        return self._ranks.sum(result) if operation.is_partial else result

    def _gated(self, operation: Gated, matrix: Tensor, x: Tensor, step: _Step) -> Tensor:
        gate_up = linear(x, matrix)
        if step.by_adapter:
            self._adapters.add(operation, x, gate_up, step.by_adapter)
        return gate(gate_up, operation.activation)

    def _attention(self, operation: Attention, head_norms: Tensor | None, qkv: Tensor, step: _Step) -> Tensor:
        cache, shape = step.cache[:, operation.layer], self._shape
        rotate_and_cache(qkv, cache, step.batch, shape, self._rotations[operation.rotations], head_norms)
        self.layers_run += 1
        return self._paged_attention(
            qkv, cache, step.batch, operation.window, operation.scale_for(shape.head_dim)
        )

    def _experts(
        self, operation: Experts, router: Tensor, gate_up: Tensor, down: Tensor, x: Tensor, step: _Step
    ) -> Tensor:
        shares, chosen = route(linear(x, router), operation)
        by_expert = Grouping.of(chosen.flatten(), len(router))
        gated = gate(grouped_linear(x, gate_up, by_expert), operation.activation)
        results = grouped_linear(gated, down, by_expert).unflatten(0, shares.shape)  # [rows, choice, hidden]
        return self._ranks.sum(torch.bmm(shares[:, None], results)[:, 0])

    def _add(self, scale: float, x: Tensor, step: _Step) -> Tensor:
        step.update, step.update_scale = x, scale
        return step.residual

    def _block_size(self, cache: Tensor) -> int:
        return cache.shape[-1] // self._shape.head_dim

    def _matrix(self, *weights: Weight) -> Tensor:
        return self._moved(stacked(weights, self._program.dtype))

    def _moved(self, tensor: Tensor) -> Tensor:
        return tensor.to(self._device.target).contiguous()
