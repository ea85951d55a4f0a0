"""A flat batch as the Triton kernels read it: one int64 array, so that one copy takes it to the device."""

from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from setpoint_engine.kernels.interface import FlatBatch

# A tile is some tokens of one sequence: its first row, their count, its first position, its block table.
TILE_FIELDS = 4


@dataclass(frozen=True)
class Layout:
    rows: int
    decode_tiles: int
    prefill_tiles: int

    @classmethod
    def of_decodes(cls, rows: int) -> Self:
        return cls(rows, rows, 0)

    def divide(self) -> list[slice]:
        """Where each field of a DeviceBatch lies. Only the last has a length that the layout leaves open."""
        parts, start = [], 0
        tiles = (TILE_FIELDS * self.decode_tiles, TILE_FIELDS * self.prefill_tiles)
        for size in (1, self.rows, self.rows, self.rows, self.rows, *tiles):
            parts.append(slice(start, start + size))
            start += size + size % 2  # Triton compiles again for a pointer that is off 16 bytes
        return [*parts, slice(start, None)]

    def length(self, blocks: int) -> int:
        return int(self.divide()[-1].start) + blocks


@dataclass(frozen=True)
class DeviceBatch:
    """Padding is all zeros: rows past `live_rows` and tiles of no tokens touch no KV block."""

    live_rows: Tensor  # [1]
    token_ids: Tensor  # [rows]
    positions: Tensor  # [rows]
    rope_rows: Tensor  # [rows]
    homes: Tensor  # [rows], the block that takes each token's key and value
    decode_tiles: Tensor  # of one token each
    prefill_tiles: Tensor
    blocks: Tensor

    @classmethod
    def over(cls, buffer: Tensor, layout: Layout) -> Self:
        return cls(*(buffer[part] for part in layout.divide()))


def lay_out(
    batch: FlatBatch, block_size: int, tile_tokens: int, *, padded: Layout | None = None
) -> tuple[Layout, NDArray[np.int64]]:
    positions = batch.positions.numpy()
    starts = batch.query_starts.numpy()
    tables = batch.block_starts.numpy()
    sequence_of, blocks = batch.sequence_of.numpy(), batch.blocks.numpy()

    rows = np.arange(len(positions))
    firsts = rows[(rows - starts[sequence_of]) % tile_tokens == 0]
    owners = sequence_of[firsts]
    counts = np.minimum(tile_tokens, starts[owners + 1] - firsts)
    tiles = np.stack([firsts, counts, positions[firsts], tables[owners]], axis=1)
    tiles = tiles[np.argsort(-tiles[:, 2], kind="stable")]  # the longest first, so that none starts late
    decodes, prefills = tiles[tiles[:, 1] == 1], tiles[tiles[:, 1] > 1]

    layout = padded or Layout(len(rows), len(decodes), len(prefills))
    homes = blocks[tables[sequence_of] + positions // block_size]
    fields = (
        np.array([len(rows)]),
        batch.token_ids.numpy(),
        positions,
        batch.rope_rows.numpy(),
        homes,
        decodes.ravel(),
        prefills.ravel(),
        blocks,
    )
    array = np.zeros(layout.length(len(blocks)), np.int64)
    for part, values in zip(layout.divide(), fields, strict=True):
        array[part][: len(values)] = values
    return layout, array
