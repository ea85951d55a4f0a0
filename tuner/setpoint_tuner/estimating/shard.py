"""One GPU's part of a model: what it holds, and how long its kernels take."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

from setpoint_tuner.estimating import EstimateError, Precision, kernels
from setpoint_tuner.estimating.architecture import Architecture
from setpoint_tuner.estimating.gpus import Gpu
from setpoint_tuner.estimating.kernels import ACTIVATION_BYTES, Efficiency, Sizes, Work

TENSOR_PARALLEL_SIZES = (1, 2, 4, 8)  # within one node
_MANY = 1e9  # positions, so that a kernel's launch is nothing beside them


class _Matrix(NamedTuple):
    layers: int
    inputs: float
    outputs: float


@dataclass(frozen=True)
class Shard:
    model: Architecture
    gpu: Gpu
    ranks: int = 1
    weights: Precision = Precision.BFLOAT16
    cache: Precision = Precision.BFLOAT16

    def __post_init__(self) -> None:
        heads, kv_heads, ranks = self.model.num_attention_heads, self.model.kv_heads, self.ranks
        if ranks not in TENSOR_PARALLEL_SIZES:
            raise EstimateError("the tensor-parallel size must be 1, 2, 4 or 8")
        if heads % ranks or max(kv_heads, ranks) % min(kv_heads, ranks):
            raise EstimateError(
                f"its {heads} heads and {kv_heads} KV heads can't be split among {ranks} GPUs"
            )

    @property
    def weight_bytes(self) -> float:
        model = self.model
        matrices = sum(each.layers * each.inputs * each.outputs for each in self._matrices)
        experts = model.expert_layers * model.experts * 3 * model.hidden_size * model.expert_size / self.ranks
        embeddings = (2 - model.shares_embeddings) * model.vocab_size * model.hidden_size / self.ranks
        return (
            matrices * self._dense_weights.bytes
            + experts * self.weights.bytes
            + embeddings * Precision.BFLOAT16.bytes
        )

    @property
    def kv_bytes_per_token(self) -> float:
        return 2 * self.model.num_hidden_layers * self._kv_heads * self.model.head_size * self.cache.bytes

    @property
    def activation_bytes_per_token(self) -> float:
        """In one layer: the residual stream through two norms, and the gated feed-forward layer."""
        model, inner = self.model, self.model.intermediate_size
        if model.expert_layers:
            inner = model.num_experts_per_tok * model.expert_size + model.shared_expert_size
        return (8 * model.hidden_size + 3 * inner / self.ranks) * ACTIVATION_BYTES

    def matmul_seconds(self, tokens: Sizes) -> Sizes:
        weights = self._dense_weights
        return sum(
            layers
            * self._seconds(
                self.gpu.kernels.matmul, weights, kernels.matmul(tokens, inputs, outputs, weights)
            )
            for layers, inputs, outputs in self._matrices
        )

    def expert_seconds(self, tokens: Sizes, experts_in_use: float) -> Sizes:
        model = self.model
        if not model.expert_layers:
            return 0 * tokens
        sizes = (model.hidden_size, model.expert_size / self.ranks, experts_in_use, model.num_experts_per_tok)
        work = kernels.experts(tokens, *sizes, self.weights)
        return model.expert_layers * self._seconds(self.gpu.kernels.experts, self.weights, work)

    def elementwise_seconds(self, tokens: Sizes) -> Sizes:
        bandwidth = self.gpu.kernels.matmul[Precision.BFLOAT16].bandwidth * self._bytes_per_second
        return self.model.num_hidden_layers * tokens * self.activation_bytes_per_token / bandwidth

    def all_reduce_seconds(self, tokens: Sizes) -> Sizes:
        if self.ranks == 1:
            return 0 * tokens
        work = kernels.all_reduce(tokens * self.model.hidden_size, self.ranks)
        each = self.gpu.kernels.all_reduce[self.ranks].seconds(work, 1e9 * self.gpu.rated.link_bandwidth, 1)
        return 2 * self.model.num_hidden_layers * each

    def logits_seconds(self, rows: Sizes) -> Sizes:
        plain = Precision.BFLOAT16
        work = kernels.matmul(rows, self.model.hidden_size, self.model.vocab_size / self.ranks, plain)
        return self._seconds(self.gpu.kernels.matmul, plain, work)

    def decode_attention(self) -> tuple[float, float]:
        """In one layer: the seconds of a launch, and of each position attended."""
        table, cache = self.gpu.kernels.decode_attention, self.cache
        work = kernels.decode_attention(_MANY, self._heads, self._kv_heads, self.model.head_size, cache)
        return self._seconds(table, cache, Work(0, 0)), self._seconds(table, cache, work) / _MANY

    def prefill_position_seconds(self) -> float:
        work = kernels.prefill_attention(0, _MANY, self._heads, self._kv_heads, self.model.head_size)
        return float(self._seconds(self.gpu.kernels.prefill_attention, self.cache, work) / _MANY)

    @property
    def _heads(self) -> int:
        return self.model.num_attention_heads // self.ranks

    @property
    def _kv_heads(self) -> int:
        """With fewer of them than ranks, each rank holds a copy of one."""
        return max(1, self.model.kv_heads // self.ranks)

    @property
    def _dense_weights(self) -> Precision:
        return Precision.BFLOAT16 if self.weights is Precision.MXFP4 else self.weights

    @property
    def _matrices(self) -> list[_Matrix]:
        model, hidden, layers = self.model, self.model.hidden_size, self.model.num_hidden_layers
        queries, keys = self._heads * model.head_size, self._kv_heads * model.head_size
        matrices = [_Matrix(layers, hidden, queries + 2 * keys), _Matrix(layers, queries, hidden)]
        for count, size in (
            (layers - model.expert_layers, model.intermediate_size / self.ranks),
            (model.expert_layers, model.shared_expert_size / self.ranks),
        ):
            matrices += [_Matrix(count, hidden, 2 * size), _Matrix(count, size, hidden)] if size else []
        return matrices

    @property
    def _bytes_per_second(self) -> float:
        return 1e9 * self.gpu.rated.memory_bandwidth

    def _seconds(self, table: Mapping[Precision, Efficiency], precision: Precision, work: Work) -> Sizes:
        """A GPU with no arithmetic in a precision still reads fewer bytes, and computes in 16 bits."""
        plain, rated = Precision.BFLOAT16, self.gpu.rated.teraflops
        is_unpacked = precision not in rated and precision is not Precision.MXFP4
        efficiency = table[plain] if is_unpacked else table.get(precision, table[plain])
        work = work._replace(quantized_bytes=0) if is_unpacked else work
        return efficiency.seconds(work, self._bytes_per_second, 1e12 * rated.get(precision, rated[plain]))
