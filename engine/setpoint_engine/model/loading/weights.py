"""Gives a family its weights by their Hugging Face names, as one rank's part, in any stored format."""

from dataclasses import dataclass, replace
from itertools import accumulate
from typing import Self

import torch
from torch import Tensor
from torch.nn.functional import pad

from setpoint_engine.core.errors import SettingError
from setpoint_engine.kernels.interface import DecoderShape
from setpoint_engine.kernels.operations import Activation, Expert, Gated, Linear, Norm
from setpoint_engine.kernels.ranks import Ranks
from setpoint_engine.kernels.weights import ALL, Matrix, Quantized, Weight
from setpoint_engine.model.loading.quantized.format import QuantizedFormat
from setpoint_engine.model.loading.tensors import FLOATS, Tensors
from setpoint_engine.model.rope import Rope, RotationTables

EMBEDDING, HEAD = "model.embed_tokens", "lm_head"


def shard_shape(shape: DecoderShape, ranks: Ranks) -> DecoderShape:
    """With more ranks than KV heads, several hold a copy of one."""
    heads, kv_heads = shape.num_heads, shape.num_kv_heads
    sizes = [n for n in range(1, heads + 1) if heads % n == 0 and (kv_heads % n == 0 or n % kv_heads == 0)]
    if ranks.size not in sizes:
        raise SettingError(
            f"--tensor-parallel-size must be one of {', '.join(map(str, sizes))} for this model, "
            f"which has {heads} heads and {kv_heads} KV heads, not {ranks.size}"
        )
    return replace(
        shape,
        vocab_size=-(-shape.vocab_size // ranks.size),
        intermediate_size=len(_share(shape.intermediate_size, ranks)),
        expert_size=len(_share(shape.expert_size, ranks)),
        num_heads=heads // ranks.size,
        num_kv_heads=max(1, kv_heads // ranks.size),
    )


@dataclass(frozen=True)
class Reader:
    """Where a method takes several names, one name may stand for a matrix that holds them all."""

    tensors: Tensors
    quantization: QuantizedFormat | None
    tables: RotationTables
    shape: DecoderShape  # of the whole model
    dtype: torch.dtype
    ranks: Ranks
    prefix: str = ""

    def under(self, name: str) -> Self:
        return replace(self, prefix=f"{self.prefix}{name}.")

    def rotations(self, rope: Rope) -> Tensor:
        return self.tables.of(rope)

    def norm(self, name: str, *, plus: float = 0) -> Norm:
        return Norm(self._vector(f"{name}.weight", self.shape.hidden_size).float() + plus)

    def head_norms(self, query: str, key: str, *, plus: float = 0) -> Tensor:
        norms = [self._vector(f"{name}.weight", self.shape.head_dim) for name in (query, key)]
        return torch.stack(norms).float() + plus

    def qkv(self, *names: str, bias: bool = False) -> Linear:
        shape = self.shape
        counts = (shape.num_heads, shape.num_kv_heads, shape.num_kv_heads)
        weights = self._side_by_side(names, [(n * shape.head_dim, self._head_dims(n)) for n in counts])
        if not bias:
            return Linear(weights)
        whole = replace(self, prefix="")
        biases = [whole._vector(f"{each.name}.bias", each.stored_shape[0])[each.rows] for each in weights]
        return Linear(weights, torch.cat(biases))

    def attention_output(self, name: str, *, bias: bool = False) -> Linear:
        hidden, heads = self.shape.hidden_size, self.shape.num_heads
        weight = self._weight(name, (hidden, heads * self.shape.head_dim), columns=self._head_dims(heads))
        # A Qwen2 saved as a Llama has no output bias, which Transformers then takes as zero.
        is_stored = bias and f"{weight.name}.bias" in self.tensors
        vector = self._vector(f"{name}.bias", hidden) if is_stored else None
        # The ranks' outputs are summed, so only one of them adds the bias.
        return Linear((weight,), None if self.ranks.rank else vector, is_partial=True)

    def gated(self, *names: str, activation: Activation = Activation.SILU) -> Gated:
        size = self.shape.intermediate_size
        gate, up = self._side_by_side(names, [(size, _share(size, self.ranks))] * 2)
        return Gated(gate, up, activation)

    def down(self, name: str) -> Linear:
        hidden, size = self.shape.hidden_size, self.shape.intermediate_size
        return Linear(
            (self._weight(name, (hidden, size), columns=_share(size, self.ranks)),), is_partial=True
        )

    def router(self, name: str) -> Weight:
        return self._weight(name, (self.shape.experts, self.shape.hidden_size))

    def experts(self, name: str) -> list[Expert]:
        """Saved as an MLP each, or as two tensors that hold them all."""
        read, shape = self.under(name), self.shape
        hidden, size = shape.hidden_size, shape.expert_size
        held = _share(size, self.ranks)
        if f"{read.prefix}gate_up_proj" not in self.tensors:
            mlp = replace(read, shape=replace(shape, intermediate_size=size))
            return [
                Expert(*each.gated("gate_proj", "up_proj").weights, *each.down("down_proj").weights)
                for each in (mlp.under(str(index)) for index in range(shape.experts))
            ]
        return [
            Expert(
                read._one_of("gate_up_proj", index, (2 * size, hidden), _span(held), ALL),
                read._one_of("gate_up_proj", index, (2 * size, hidden), _span(held, size), ALL),
                read._one_of("down_proj", index, (hidden, size), ALL, _span(held)),
            )
            for index in range(shape.experts)
        ]

    def embedding_and_head(self, *, tied: bool) -> tuple[Weight, Weight | None]:
        stored = [name for name in (EMBEDDING, HEAD) if self._has_matrix(name)]
        # Either of a tied pair stands for both. As in Transformers, a saved head that differs is used.
        embedding, *heads = map(self._vocabulary, stored if tied and stored else (EMBEDDING, HEAD))
        pair = [f"{name}.weight" for name in (EMBEDDING, HEAD)]
        if all(name in self.tensors and self.tensors.dtype(name) in FLOATS for name in pair):
            first, second = map(self.tensors.read, pair)
            if first.dtype == second.dtype and torch.equal(first, second):
                return embedding, None
        return embedding, heads[0] if heads else None

    def _vocabulary(self, name: str) -> Weight:
        """Every rank has as many rows, so the last may end in zeros."""
        size, held = self.shape.vocab_size, shard_shape(self.shape, self.ranks).vocab_size
        rows = range(size)[self.ranks.rank * held :][:held]
        weight = self._weight(name, (size, self.shape.hidden_size), rows=rows)
        missing = held - len(rows)
        return replace(weight, read=lambda: _with_zero_rows(weight.read(), missing)) if missing else weight

    def _side_by_side(self, names: tuple[str, ...], parts: list[tuple[int, range]]) -> tuple[Weight, ...]:
        """Each part is its outputs, and those of them that this rank holds."""
        hidden = self.shape.hidden_size
        if len(names) > 1:
            pairs = zip(names, parts, strict=True)
            return tuple(self._weight(name, (size, hidden), rows=held) for name, (size, held) in pairs)
        *starts, total = accumulate((size for size, _ in parts), initial=0)
        return tuple(
            self._weight(names[0], (total, hidden), rows=range(start + held.start, start + held.stop))
            for start, (_, held) in zip(starts, parts, strict=True)
        )

    def _has_matrix(self, name: str) -> bool:
        is_quantized = self.quantization and self.quantization.holds(self.tensors, name)
        return is_quantized or f"{name}.weight" in self.tensors

    def _weight(
        self, name: str, shape: tuple[int, int], *, rows: range | None = None, columns: range | None = None
    ) -> Weight:
        name, tensors, part = self.prefix + name, self.tensors, (_span(rows), _span(columns))
        if self.quantization and self.quantization.holds(tensors, name):
            unpack = self.quantization.claim(tensors, name, shape)
            return Weight(name, shape, lambda: unpack().part(*part), *part)
        tensors.claim(f"{name}.weight", shape)
        return Weight(name, shape, lambda: tensors.read(f"{name}.weight")[part].to(self.dtype), *part)

    def _one_of(self, name: str, expert: int, shape: tuple[int, int], rows: slice, columns: slice) -> Weight:
        name = self.prefix + name
        self.tensors.claim(name, (self.shape.experts, *shape))
        return Weight(
            name, shape, lambda: self.tensors.read(name)[expert, rows, columns].to(self.dtype), rows, columns
        )

    def _vector(self, name: str, size: int) -> Tensor:
        self.tensors.claim(self.prefix + name, (size,))
        # A view would keep the whole file mapped.
        return self.tensors.read(self.prefix + name).to(self.dtype, copy=True)

    def _head_dims(self, heads: int) -> range:
        first, held = self.ranks.rank * heads // self.ranks.size, max(1, heads // self.ranks.size)
        return range(first * self.shape.head_dim, (first + held) * self.shape.head_dim)


def _share(size: int, ranks: Ranks) -> range:
    return range(size * ranks.rank // ranks.size, size * (ranks.rank + 1) // ranks.size)


def _span(indices: range | None, offset: int = 0) -> slice:
    return ALL if indices is None else slice(indices.start + offset, indices.stop + offset)


def _with_zero_rows(matrix: Matrix, count: int) -> Matrix:
    def longer(tensor: Tensor) -> Tensor:
        return pad(tensor, (0, 0, 0, count))

    if isinstance(matrix, Quantized):
        return replace(
            matrix, codes=longer(matrix.codes), scales=longer(matrix.scales), zeros=longer(matrix.zeros)
        )
    return longer(matrix)
