"""One law for every kernel: a launch, and then the longer of moving its bytes and doing its arithmetic.

Sizes may be arrays, so that a whole table of timings is fitted at once.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

from setpoint_tuner.estimating import Precision

Sizes = Any  # a number, or an array of them
ACTIVATION_BYTES = 2


class Work(NamedTuple):
    bytes: Sizes
    operations: Sizes
    quantized_bytes: Sizes = 0  # of its input, which a pass of its own converts first


@dataclass(frozen=True)
class Efficiency:
    launch_seconds: float
    bandwidth: float  # the share of the rated figure that it reaches
    arithmetic: float
    overlap: float  # of the two, as the power of a norm: 1 adds their times, and more tends to the longer
    quantizing: float  # the share of the rated bandwidth that that pass reaches

    def seconds(self, work: Work, bytes_per_second: float, operations_per_second: float) -> Sizes:
        moving = work.bytes / (self.bandwidth * bytes_per_second)
        computing = work.operations / (self.arithmetic * operations_per_second)
        before = self.launch_seconds + work.quantized_bytes / (self.quantizing * bytes_per_second)
        return before + (moving**self.overlap + computing**self.overlap) ** (1 / self.overlap)


def matmul(tokens: Sizes, inputs: Sizes, outputs: Sizes, weights: Precision) -> Work:
    moved = inputs * outputs * weights.bytes + tokens * (inputs + outputs) * ACTIVATION_BYTES
    quantized = 0 if weights is Precision.BFLOAT16 else tokens * inputs * ACTIVATION_BYTES
    return Work(moved, 2 * tokens * inputs * outputs, quantized)


def experts(
    tokens: Sizes, hidden: Sizes, inner: Sizes, count: Sizes, per_token: Sizes, weights: Precision
) -> Work:
    """A step reads only the experts that its tokens choose."""
    in_use = count * (1 - (1 - per_token / count) ** tokens)
    rows, size = tokens * per_token, 3 * hidden * inner
    return Work(
        in_use * size * weights.bytes + rows * (2 * hidden + 3 * inner) * ACTIVATION_BYTES, 2 * rows * size
    )


def decode_attention(positions: Sizes, heads: Sizes, kv_heads: Sizes, size: Sizes, cache: Precision) -> Work:
    return Work(2 * positions * kv_heads * size * cache.bytes, 4 * positions * heads * size)


def prefill_attention(tokens: Sizes, positions: Sizes, heads: Sizes, kv_heads: Sizes, size: Sizes) -> Work:
    return Work(2 * tokens * (heads + kv_heads) * size * ACTIVATION_BYTES, 4 * positions * heads * size)


def all_reduce(values: Sizes, ranks: int) -> Work:
    """As a ring sends them."""
    return Work(2 * (ranks - 1) / ranks * values * ACTIVATION_BYTES, 0)
