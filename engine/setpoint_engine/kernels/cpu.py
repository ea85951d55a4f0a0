"""The operations on native CPU kernels. KV keeps its dtype, and sums are float32."""

import ctypes
import logging
from collections.abc import Sequence
from typing import Any, assert_never

import numpy as np
import torch
from torch import Tensor

from setpoint_engine.kernels import library as native
from setpoint_engine.kernels.interface import DecoderShape, FlatBatch
from setpoint_engine.kernels.library import Epilogue, Kind, Library, Pool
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
from setpoint_engine.kernels.packing import Joining, Packer, gate_beside_up, side_by_side
from setpoint_engine.kernels.ranks import ALONE, Ranks
from setpoint_engine.kernels.weights import AdapterWeights, Quantized, Weight, widened

logger = logging.getLogger(__name__)

_GATES = {Activation.SILU: Epilogue.GATE_BY_SILU, Activation.GELU_TANH: Epilogue.GATE_BY_GELU}


class CpuDecoder:
    def __init__(
        self,
        shape: DecoderShape,
        program: Program,
        library: Library,
        threads: int,
        ranks: Ranks = ALONE,
        *,
        quantization: str | None = None,
    ) -> None:
        self.description = f"cpu ({library.name}{f', {quantization} weights' if quantization else ''})"
        self._shape = shape
        self._library = library
        self._ranks = ranks
        self._embedding_scale = program.embedding_scale
        self._pool = Pool(library, threads)
        packer = Packer(self._pool, rounds_activations=program.dtype != torch.float32)
        self._recording = recording = _Recording(shape, program.dtype, packer, ranks, quantization)
        self._embedding = recording.vocabulary(program.embedding)
        head = recording.vocabulary(program.head) if program.head else self._embedding
        for operation in program.operations:
            recording.add(operation)
        self._model = native.Model(
            operations=_array(native.Operation, recording.operations),
            final_norm=recording.packer.floats(program.final_norm),
            head=head,
            num_operations=len(recording.operations),
            cache_format=native.FLOAT_FORMATS[program.dtype],
            num_layers=shape.num_layers,
            hidden_size=shape.hidden_size,
            num_heads=shape.num_heads,
            num_kv_heads=shape.num_kv_heads,
            head_dim=shape.head_dim,
            norm_eps=shape.norm_eps,
        )
        self._adapters: dict[int, tuple[ctypes.Array[native.LowRank], Packer]] = {}

    @property
    def layers_run(self) -> int:
        return int(self._model.layers_run)

    def attach(self, adapter: int, weights: AdapterWeights) -> None:
        parts, packer = (native.LowRank * self._model.num_operations)(), Packer(self._pool)
        for index, operation in self._recording.projections.items():
            low_ranks = [weight.adapted_by(weights) for weight in operation.weights]
            if any(low_ranks):
                parts[index] = packer.pack_adapter(operation, low_ranks)
        self._adapters[adapter] = parts, packer

    def detach(self, adapter: int) -> None:
        del self._adapters[adapter]

    def forward(self, batch: FlatBatch, cache: Tensor) -> Tensor:
        hidden = self._ranks.embed(self._embed, self._shape.vocab_size, batch.token_ids)
        if self._embedding_scale != 1:
            hidden *= self._embedding_scale
        step = native.Step(
            hidden=hidden.data_ptr(),
            cache=cache.data_ptr(),
            positions=batch.positions.data_ptr(),
            rope_rows=batch.rope_rows.data_ptr(),
            sequence_of=batch.sequence_of.data_ptr(),
            query_starts=batch.query_starts.data_ptr(),
            block_starts=batch.block_starts.data_ptr(),
            blocks=batch.blocks.data_ptr(),
            tokens=len(hidden),
            sequences=len(batch.query_starts) - 1,
            block_size=cache.shape[-1] // self._shape.head_dim,
        )
        if any(adapters := batch.adapters.tolist()):
            addresses = [each and ctypes.addressof(self._adapters[each][0]) for each in adapters]
            step.adapters = _array(ctypes.c_void_p, addresses)
        failures: list[Exception] = []

        def sum_over_ranks(partial: Any) -> bool:
            try:
                self._ranks.sum(torch.from_numpy(np.ctypeslib.as_array(partial, hidden.shape)))
            except Exception as error:  # it can't be raised through native code
                failures.append(error)
            return not failures

        if self._ranks.size > 1:
            step.sum_over_ranks = native.SumOverRanks(sum_over_ranks)
        self._library.run_operations(self._pool.address, self._model, step)
        if failures:
            raise failures[0]
        return hidden

    def logits(self, hidden: Tensor) -> Tensor:
        scratch = hidden.clone(memory_format=torch.contiguous_format)
        logits = torch.empty(len(hidden), self._shape.vocab_size, dtype=torch.float32)
        self._library.logits(
            self._pool.address, self._model, scratch.data_ptr(), len(hidden), logits.data_ptr()
        )
        return logits

    def _embed(self, token_ids: Tensor) -> Tensor:
        ids = token_ids.numpy()
        if ids.min() < 0 or ids.max() >= self._shape.vocab_size:  # native code would read what isn't its own
            raise IndexError("a token id is outside the vocabulary")
        hidden = torch.empty(len(ids), self._shape.hidden_size, dtype=torch.float32)
        self._library.embed(self._embedding, token_ids.data_ptr(), len(ids), hidden.data_ptr())
        return hidden


class _Recording:
    """A program as native/decoder.cpp reads it, with its weights packed."""

    def __init__(
        self, shape: DecoderShape, dtype: torch.dtype, packer: Packer, ranks: Ranks, quantization: str | None
    ) -> None:
        self.packer = packer
        self.operations: list[native.Operation] = []
        self.projections: dict[int, Linear | Gated] = {}  # by their place among the operations
        self._shape, self._dtype, self._ranks, self._quantization = shape, dtype, ranks, quantization
        self._rotations: list[Tensor] = []  # layers share them, so they stay where they are

    def add(self, operation: Operation) -> None:
        if isinstance(operation, Linear | Gated):
            self.projections[len(self.operations)] = operation
        match operation:
            case Norm(weight):
                self._append(Kind.NORM, vector=self.packer.floats(weight))
            case Linear(weights, bias, is_partial):
                self._append(
                    Kind.LINEAR, is_partial, matrix=self.matrix(weights), vector=self.packer.floats(bias)
                )
            case Gated(gate, up, activation):
                self._append(
                    Kind.LINEAR, matrix=self.matrix([gate, up], gate_beside_up), epilogue=_GATES[activation]
                )
            case Attention():
                scale = operation.scale_for(self._shape.head_dim)
                self._append(Kind.ATTENTION, attention=self._attention(operation), scale=scale)
            case Experts():
                experts, epilogue = self._experts(operation), _GATES[operation.activation]
                self._append(Kind.EXPERTS, True, experts=experts, epilogue=epilogue)
            case Add(scale):
                last = self.operations[-1]
                if (last.kind, last.epilogue) == (Kind.LINEAR, Epilogue.STORE):  # it can add as it goes
                    last.epilogue, last.scale = Epilogue.ADD_TO_RESIDUAL, scale
                else:
                    self._append(Kind.ADD, scale=scale)
            case _:
                assert_never(operation)

    def matrix(self, weights: Sequence[Weight], join: Joining = side_by_side) -> native.Matrix:
        parts = [weight.read() for weight in weights]
        if any(isinstance(part, Quantized) and not all(map(part.is_like, parts)) for part in parts):
            names = " and ".join(weight.name for weight in weights)
            logger.warning("%s run as one matrix, but aren't quantized alike, so they are widened.", names)
            parts = [widened(part, self._dtype) for part in parts]
        return self.packer.pack(parts, join, quantization=self._quantization)

    def vocabulary(self, weight: Weight) -> native.Matrix:
        """Keeps at least 8 bits, because no later layer averages a head's errors out."""
        return self.packer.pack([weight.read()], quantization=self._quantization and "int8")

    def _append(self, kind: Kind, is_partial: bool = False, **fields: object) -> None:
        self.operations.append(native.Operation(kind=kind, **fields))
        if is_partial and self._ranks.size > 1:
            self._append(Kind.SUM_OVER_RANKS)

    def _attention(self, attention: Attention) -> native.Attention:
        self._rotations.append(attention.rotations.contiguous())
        query_norm, key_norm = (None, None) if attention.head_norms is None else attention.head_norms
        return native.Attention(
            rotations=self._rotations[-1].data_ptr(),
            query_norm=self.packer.floats(query_norm),
            key_norm=self.packer.floats(key_norm),
            layer=attention.layer,
            rotated_dims=attention.rotations.shape[1],
            window=attention.window or 0,
        )

    def _experts(self, routed: Experts) -> native.Experts:
        experts = routed.experts
        return native.Experts(
            router=self.packer.pack([routed.router.read()]),  # never rounded: it is small, and decides much
            gate_up=_array(
                native.Matrix, [self.matrix([each.gate, each.up], gate_beside_up) for each in experts]
            ),
            down=_array(native.Matrix, [self.matrix([each.down]) for each in experts]),
            per_token=routed.per_token,
            normalizes=routed.normalizes,
        )


def _array(kind: Any, items: Sequence[object]) -> Any:
    return (kind * len(items))(*items)
