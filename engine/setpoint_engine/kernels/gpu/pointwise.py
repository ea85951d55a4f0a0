"""The fused operations between matrix multiplies. Each computes in float32, whatever it stores."""

# mypy: disable-error-code="import-untyped, untyped-decorator"

import torch
import triton
import triton.language as tl
from torch import Tensor

from setpoint_engine.kernels.gpu.batch import DeviceBatch
from setpoint_engine.kernels.interface import DecoderShape
from setpoint_engine.kernels.operations import Activation

_GATE_COLUMNS = 1024
_HEADS_PER_PROGRAM = 8


def add_and_norm(
    residual: Tensor, update: Tensor | None, weight: Tensor, eps: float, scale: float = 1.0
) -> Tensor:
    """Adds `update` times `scale` to `residual` in place, and returns the RMS norm of that."""
    rows, size = residual.shape
    normed, width = torch.empty_like(residual), triton.next_power_of_2(size)
    _add_and_norm[(rows,)](
        residual, update, weight, normed, eps, scale, size, width, num_warps=min(16, max(1, width // 512))
    )
    return normed


@triton.jit
def _add_and_norm(
    residual: tl.tensor,
    update: tl.tensor,
    weight: tl.tensor,
    normed: tl.tensor,
    eps: tl.constexpr,
    scale: tl.constexpr,
    size: tl.constexpr,
    width: tl.constexpr,
) -> None:
    column = tl.arange(0, width)
    inside = column < size
    at = tl.program_id(0).to(tl.int64) * size + column
    x = tl.load(residual + at, inside, 0.0).to(tl.float32)
    if update is not None:
        x += scale * tl.load(update + at, inside, 0.0).to(tl.float32)
        tl.debug_barrier()  # as in _rotate_and_cache
        tl.store(residual + at, x, inside)
    x *= tl.rsqrt(tl.sum(x * x) / size + eps)
    tl.store(normed + at, x * tl.load(weight + column, inside, 0.0).to(tl.float32), inside)


def gate(gate_up: Tensor, activation: Activation) -> Tensor:
    """The activation of each row's first half, times its second half."""
    rows, size = len(gate_up), gate_up.shape[1] // 2
    gated = gate_up.new_empty(rows, size)
    _gate[rows, triton.cdiv(size, _GATE_COLUMNS)](
        gate_up, gated, activation is Activation.GELU_TANH, size, _GATE_COLUMNS
    )
    return gated


@triton.jit
def _gate(
    gate_up: tl.tensor, gated: tl.tensor, by_gelu: tl.constexpr, size: tl.constexpr, width: tl.constexpr
) -> None:
    row = tl.program_id(0).to(tl.int64)
    column = tl.program_id(1) * width + tl.arange(0, width)
    inside = column < size
    x = tl.load(gate_up + row * 2 * size + column, inside, 0.0).to(tl.float32)
    up = tl.load(gate_up + row * 2 * size + size + column, inside, 0.0).to(tl.float32)
    # GELU's tanh form is also x * sigmoid(...).
    logit = x * (1.59576912 + 0.07135482 * x * x) if by_gelu else x
    tl.store(gated + row * size + column, x / (1 + tl.exp(tl.minimum(-logit, 80.0))) * up, inside)


def rotate_and_cache(
    qkv: Tensor,
    cache: Tensor,
    batch: DeviceBatch,
    shape: DecoderShape,
    rotations: Tensor,
    head_norms: Tensor | None,
) -> None:
    """Norms and rotates the queries in place. The keys, treated alike, and the values go to `cache`.

    `cache` is one layer's: [blocks, kv_heads, 2, slot * head_dim]. `head_norms` is [query or key, head_dim].
    """
    heads = shape.num_heads + 2 * shape.num_kv_heads
    _rotate_and_cache[len(qkv), triton.cdiv(heads, _HEADS_PER_PROGRAM)](
        qkv,
        cache,
        rotations,
        head_norms,
        batch.live_rows,
        batch.positions,
        batch.rope_rows,
        batch.homes,
        eps=shape.norm_eps,
        query_heads=shape.num_heads,
        kv_heads=shape.num_kv_heads,
        head_dim=shape.head_dim,
        rotated_pairs=rotations.shape[1] // 2,
        block_size=cache.shape[-1] // shape.head_dim,
        block_stride=cache.stride(0),
        height=_HEADS_PER_PROGRAM,
        width=triton.next_power_of_2(shape.head_dim // 2),
    )


@triton.jit
def _rotate_and_cache(
    qkv: tl.tensor,
    cache: tl.tensor,
    rotations: tl.tensor,
    head_norms: tl.tensor,
    live_rows: tl.tensor,
    positions: tl.tensor,
    rope_rows: tl.tensor,
    homes: tl.tensor,
    eps: tl.constexpr,
    query_heads: tl.constexpr,
    kv_heads: tl.constexpr,
    head_dim: tl.constexpr,
    rotated_pairs: tl.constexpr,
    block_size: tl.constexpr,
    block_stride: tl.constexpr,
    height: tl.constexpr,
    width: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    if row >= tl.load(live_rows):
        return
    head = tl.program_id(1) * height + tl.arange(0, height)[:, None]
    # Dims go in pairs. Those that RoPE leaves alone are paired too, and turned by no angle.
    pair = tl.arange(0, width)[None, :]
    turns = pair < rotated_pairs
    first_dim = tl.where(turns, pair, pair + rotated_pairs)
    second_dim = pair + tl.where(turns, rotated_pairs, head_dim // 2)
    inside = (head < query_heads + 2 * kv_heads) & (pair < head_dim // 2)
    is_query = head < query_heads
    is_value = head >= query_heads + kv_heads

    source = qkv + (row * (query_heads + 2 * kv_heads) + head) * head_dim
    raw_first = tl.load(source + first_dim, inside, 0.0).to(tl.float32)
    raw_second = tl.load(source + second_dim, inside, 0.0).to(tl.float32)
    a = raw_first
    b = raw_second
    if head_norms is not None:
        scale = tl.rsqrt(tl.sum(a * a + b * b, 1) / head_dim + eps)[:, None]
        norm = head_norms + tl.where(is_query, 0, head_dim)
        a *= scale * tl.load(norm + first_dim, inside, 0.0).to(tl.float32)
        b *= scale * tl.load(norm + second_dim, inside, 0.0).to(tl.float32)

    rotation = rotations + tl.load(rope_rows + row) * 2 * rotated_pairs + pair
    cos = tl.load(rotation, turns, 1.0)
    sin = tl.load(rotation + rotated_pairs, turns, 0.0)
    first = tl.where(is_value, raw_first, a * cos - b * sin)
    second = tl.where(is_value, raw_second, b * cos + a * sin)

    # The compiler may give an element to several threads. All must have read it before one overwrites it.
    tl.debug_barrier()
    tl.store(source + first_dim, first, inside & is_query)
    tl.store(source + second_dim, second, inside & is_query)
    plane = tl.where(is_value, 2 * (head - query_heads - kv_heads) + 1, 2 * (head - query_heads))
    slot = plane * block_size + tl.load(positions + row) % block_size
    target = cache + tl.load(homes + row) * block_stride + slot * head_dim
    tl.store(target + first_dim, first, inside & (head >= query_heads))
    tl.store(target + second_dim, second, inside & (head >= query_heads))
