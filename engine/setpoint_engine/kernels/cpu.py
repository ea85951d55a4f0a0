"""The decoder on native CPU kernels. KV keeps its dtype, weights do unless `int8`, and sums are float32."""

import weakref

import torch
from torch import Tensor

from setpoint_engine.kernels.interface import DecoderShape, DecoderWeights, FlatBatch, LayerWeights
from setpoint_engine.kernels.library import DTYPE_CODES, Layer, Library, Linear, Model, Step, SumOverRanks
from setpoint_engine.kernels.packing import Format, Packed, pack, pack_gated
from setpoint_engine.kernels.ranks import ALONE, Ranks


class CpuDecoder:
    def __init__(
        self,
        shape: DecoderShape,
        weights: DecoderWeights,
        library: Library,
        threads: int,
        ranks: Ranks = ALONE,
        *,
        int8: bool = False,
    ) -> None:
        self.description = f"cpu ({library.name}{', int8 weights' if int8 else ''})"
        self._ranks = ranks
        self._format = Format(library.lanes, library.int8_group if int8 else None, library.pairs_bfloat16)
        self._shape = shape
        self._library = library
        self._referenced: list[Tensor | Packed] = []  # native code holds their addresses
        self._embedding = self._linear(pack(weights.embedding, self._format))
        head = self._embedding if weights.head is None else self._linear(pack(weights.head, self._format))
        self._model = Model(
            layers=(Layer * shape.num_layers)(*map(self._layer, weights.layers)),
            final_norm=self._floats(weights.final_norm),
            rotations=self._floats(weights.rotations),
            head=head,
            dtype=DTYPE_CODES[weights.embedding.dtype],
            num_layers=shape.num_layers,
            hidden_size=shape.hidden_size,
            num_heads=shape.num_heads,
            num_kv_heads=shape.num_kv_heads,
            head_dim=shape.head_dim,
            rank=ranks.rank,
            norm_eps=shape.norm_eps,
        )
        self._pool = library.open_pool(threads)
        # Not at exit: joining the workers there would wait for a step that is stuck.
        weakref.finalize(self, library.close_pool, self._pool).atexit = False

    @property
    def layers_run(self) -> int:
        return int(self._model.layers_run)

    def forward(self, batch: FlatBatch, cache: Tensor) -> Tensor:
        hidden = self._ranks.embed(self._embed, self._shape.vocab_size, batch.token_ids)
        workspace = torch.empty(len(hidden), self._shape.activations_per_token, dtype=torch.float32)
        step = Step(
            hidden=hidden.data_ptr(),
            workspace=workspace.data_ptr(),
            cache=cache.data_ptr(),
            positions=batch.positions.data_ptr(),
            sequence_of=batch.sequence_of.data_ptr(),
            query_starts=batch.query_starts.data_ptr(),
            block_starts=batch.block_starts.data_ptr(),
            blocks=batch.blocks.data_ptr(),
            tokens=len(hidden),
            sequences=len(batch.query_starts) - 1,
            block_size=cache.shape[-1] // self._shape.head_dim,
        )
        failures: list[Exception] = []

        def sum_over_ranks() -> bool:
            try:
                self._ranks.sum(hidden)
            except Exception as error:  # it can't be raised through native code
                failures.append(error)
            return not failures

        if self._ranks.size > 1:
            step.sum_over_ranks = SumOverRanks(sum_over_ranks)
        self._library.forward(self._pool, self._model, step)
        if failures:
            raise failures[0]
        return hidden

    def logits(self, hidden: Tensor) -> Tensor:
        scratch = hidden.clone(memory_format=torch.contiguous_format)
        logits = torch.empty(len(hidden), self._shape.vocab_size, dtype=torch.float32)
        self._library.logits(self._pool, self._model, scratch.data_ptr(), len(hidden), logits.data_ptr())
        return logits

    def _embed(self, token_ids: Tensor) -> Tensor:
        ids = token_ids.numpy()
        if ids.min() < 0 or ids.max() >= self._shape.vocab_size:  # native code would read what isn't its own
            raise IndexError("a token id is outside the vocabulary")
        hidden = torch.empty(len(ids), self._shape.hidden_size, dtype=torch.float32)
        self._library.embed(self._model, self._embedding, token_ids.data_ptr(), len(ids), hidden.data_ptr())
        return hidden

    def _layer(self, weights: LayerWeights) -> Layer:
        return Layer(
            attention_norm=self._floats(weights.attention_norm),
            mlp_norm=self._floats(weights.mlp_norm),
            query_norm=self._floats(weights.query_norm),
            key_norm=self._floats(weights.key_norm),
            qkv=self._linear(pack(weights.qkv, self._format), weights.qkv_bias),
            out=self._linear(pack(weights.out, self._format), weights.out_bias),
            gate_up=self._linear(pack_gated(weights.gate, weights.up, self._format)),
            down=self._linear(pack(weights.down, self._format)),
            window=weights.window or 0,
        )

    def _linear(self, weight: Packed, bias: Tensor | None = None) -> Linear:
        self._referenced.append(weight)
        scales = None if weight.scales is None else weight.scales.data_ptr()
        return Linear(weight.panels.data_ptr(), scales, self._floats(bias), weight.inputs, weight.outputs)

    def _floats(self, tensor: Tensor | None) -> int | None:
        if tensor is None:
            return None
        # A copy, because a view would keep the whole checkpoint file mapped.
        floats = tensor.to(torch.float32, copy=True, memory_format=torch.contiguous_format)
        self._referenced.append(floats)
        return floats.data_ptr()
