"""Causal attention over paged KV, with an online softmax.

A program takes one tile and one KV head. Its rows are the tile's tokens times the query heads that share
that KV head, so keys and values are read once for all of them. Decodes have too few tiles to fill a GPU,
so they are also split along the context, and a second kernel merges the parts.
"""

# mypy: disable-error-code="import-untyped, untyped-decorator"

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from setpoint_engine.kernels.gpu.batch import TILE_FIELDS, DeviceBatch
from setpoint_engine.kernels.interface import DecoderShape

_SMALLEST_DOT = 16
_TILE_BYTES = 16 << 10  # of queries, keys or values. A few of these must fit in shared memory.
_FEWEST_SPLITS, _MOST_SPLITS = 4, 32
_PROGRAMS_PER_PROCESSOR = 4
_BUSY_SPLIT = 512  # once the GPU is full, only a context longer than this is worth splitting
_TILE_FIELDS = tl.constexpr(TILE_FIELDS)


class PagedAttention:
    def __init__(self, shape: DecoderShape, dtype: torch.dtype, processors: int) -> None:
        self._shape = shape
        self._processors = processors
        self._group = shape.num_heads // shape.num_kv_heads
        self._width = max(_SMALLEST_DOT, triton.next_power_of_2(shape.head_dim))
        self._keys_per_turn = max(_SMALLEST_DOT, min(64, _TILE_BYTES // (self._width * dtype.itemsize)))
        self._decode_rows = max(_SMALLEST_DOT, triton.next_power_of_2(self._group))
        self._prefill_rows = max(self._decode_rows, self._keys_per_turn)
        self.tile_tokens: int = self._prefill_rows // self._group
        # The interpreter would multiply bfloat16's bits as integers.
        self._widens = dtype == torch.bfloat16 and triton.knobs.runtime.interpret

    def __call__(
        self, qkv: Tensor, cache: Tensor, batch: DeviceBatch, window: int | None, scale: float
    ) -> Tensor:
        """Takes rotated queries in `qkv` and one layer's cache. Returns [rows, heads * head_dim]."""
        shape = self._shape
        attended = qkv.new_empty(len(qkv), shape.num_heads * shape.head_dim)
        constants = {
            "window": window or 0,
            "scale": math.log2(math.e) * scale,
            "kv_heads": shape.num_kv_heads,
            "group": self._group,
            "head_dim": shape.head_dim,
            "block_size": cache.shape[-1] // shape.head_dim,
            "block_stride": cache.stride(0),
            "width": self._width,
            "keys_per_turn": self._keys_per_turn,
            "widens": self._widens,
        }
        if tiles := len(batch.prefill_tiles) // TILE_FIELDS:
            _attend[tiles, shape.num_kv_heads](
                *(qkv, cache, batch.prefill_tiles, batch.blocks, attended, None, 0),
                height=self._prefill_rows,
                **constants,
            )
        if tiles := len(batch.decode_tiles) // TILE_FIELDS:
            wanted = triton.cdiv(_PROGRAMS_PER_PROCESSOR * self._processors, tiles * shape.num_kv_heads)
            splits = min(_MOST_SPLITS, max(_FEWEST_SPLITS, triton.next_power_of_2(wanted)))
            shortest = self._keys_per_turn if wanted > 1 else _BUSY_SPLIT
            parts = qkv.new_empty(tiles, shape.num_heads, splits, shape.head_dim, dtype=torch.float32)
            masses = qkv.new_empty(tiles, shape.num_heads, splits, dtype=torch.float32)
            _attend[tiles, shape.num_kv_heads, splits](
                *(qkv, cache, batch.decode_tiles, batch.blocks, parts, masses, shortest),
                height=self._decode_rows,
                **constants,
            )
            _merge[tiles, shape.num_heads](
                parts, masses, batch.decode_tiles, attended, splits, shape.head_dim, self._width
            )
        return attended


@triton.jit
def _attend(
    qkv: tl.tensor,
    cache: tl.tensor,
    tiles: tl.tensor,
    blocks: tl.tensor,
    out: tl.tensor,
    masses: tl.tensor,  # None unless the context is split: log2 of each part's sum of weights
    shortest_split: tl.tensor,
    window: tl.constexpr,
    scale: tl.constexpr,
    kv_heads: tl.constexpr,
    group: tl.constexpr,
    head_dim: tl.constexpr,
    block_size: tl.constexpr,
    block_stride: tl.constexpr,
    height: tl.constexpr,
    width: tl.constexpr,
    keys_per_turn: tl.constexpr,
    widens: tl.constexpr,
) -> None:
    tile = tiles + tl.program_id(0) * _TILE_FIELDS
    tokens = tl.load(tile + 1).to(tl.int32)
    if tokens == 0:
        return
    first_position = tl.load(tile + 2).to(tl.int32)
    table = blocks + tl.load(tile + 3)
    kv_head = tl.program_id(1)

    token = tl.arange(0, height) // group
    head = kv_head * group + tl.arange(0, height) % group
    row = tl.load(tile) + token
    position = first_position + token
    dim = tl.arange(0, width)[None, :]
    inside = (token < tokens)[:, None] & (dim < head_dim)
    queries = tl.load(qkv + ((row * (group + 2) * kv_heads + head) * head_dim)[:, None] + dim, inside, 0.0)
    if widens:
        queries = queries.to(tl.float32)

    end = first_position + tokens
    begin = tl.maximum(0, first_position + 1 - window) if window else 0
    if masses is not None:
        turns = (end - begin + keys_per_turn - 1) // keys_per_turn
        span = (turns + tl.num_programs(2) - 1) // tl.num_programs(2) * keys_per_turn
        span = tl.maximum(span, shortest_split)
        begin += tl.program_id(2) * span
        end = tl.minimum(end, begin + span)

    # A finite floor keeps a row that has seen no key yet from computing inf - inf.
    peak = tl.full([height], -1e30, tl.float32)
    total = tl.full([height], 0, tl.float32)
    mixed = tl.full([height, width], 0, tl.float32)
    for start in range(begin, end, keys_per_turn):
        at = start + tl.arange(0, keys_per_turn)
        # Block numbers are int64, so offsets hold in a pool of any size. Unwritten slots are never read.
        block = tl.load(table + at // block_size, at < end, 0)
        slot = block * block_stride + (2 * kv_head * block_size + at % block_size) * head_dim
        written = (at < end)[:, None] & (dim < head_dim)
        keys = tl.load(cache + slot[:, None] + dim, written, 0.0)
        values = tl.load(cache + slot[:, None] + block_size * head_dim + dim, written, 0.0)
        if widens:
            keys = keys.to(tl.float32)
            values = values.to(tl.float32)

        scores = tl.dot(queries, tl.trans(keys), input_precision="ieee") * scale
        distance = position[:, None] - at[None, :]
        visible = (distance >= 0) & (at < end)[None, :]
        if window:
            visible &= distance < window
        scores = tl.where(visible, scores, -math.inf)

        new_peak = tl.maximum(peak, tl.max(scores, 1))
        fade = tl.exp2(peak - new_peak)
        weights = tl.exp2(scores - new_peak[:, None])
        total = total * fade + tl.sum(weights, 1)
        mixed = tl.dot(weights.to(values.dtype), values, mixed * fade[:, None], input_precision="ieee")
        peak = new_peak

    total = tl.where(total == 0, 1.0, total)
    if masses is None:
        index = row * group * kv_heads + head
    else:
        index = tl.program_id(0).to(tl.int64) * group * kv_heads + head
        index = index * tl.num_programs(2) + tl.program_id(2)
        tl.store(masses + index, tl.where(begin < end, peak + tl.log2(total), -math.inf), token < tokens)
        inside &= begin < end
    tl.store(out + index[:, None] * head_dim + dim, mixed / total[:, None], inside)


@triton.jit
def _merge(
    parts: tl.tensor,
    masses: tl.tensor,
    tiles: tl.tensor,
    attended: tl.tensor,
    splits: tl.constexpr,
    head_dim: tl.constexpr,
    width: tl.constexpr,
) -> None:
    tile = tiles + tl.program_id(0) * _TILE_FIELDS
    heads = tl.num_programs(1)
    dim = tl.arange(0, width)
    if tl.load(tile + 1) == 0:  # padding, whose row has its tile's number
        tl.store(
            attended + (tl.program_id(0) * heads + tl.program_id(1)) * head_dim + dim, 0.0, dim < head_dim
        )
        return
    index = (tl.program_id(0).to(tl.int64) * heads + tl.program_id(1)) * splits + tl.arange(0, splits)
    mass = tl.load(masses + index)
    filled = (mass > -math.inf)[:, None] & (dim < head_dim)[None, :]
    part = tl.load(parts + index[:, None] * head_dim + dim[None, :], filled, 0.0)
    share = tl.exp2(mass - tl.max(mass))
    merged = tl.sum(part * share[:, None], 0) / tl.sum(share)
    tl.store(attended + (tl.load(tile) * heads + tl.program_id(1)) * head_dim + dim, merged, dim < head_dim)
