"""Decode steps as CUDA graphs, one for each rung of a ladder of batch sizes.

A graph repeats fixed launches on fixed addresses. All that differs between steps, block tables included,
is data in one input buffer, so no knob ever needs a new capture.
"""

from bisect import bisect_left
from collections.abc import Callable

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from setpoint_engine.kernels.device import Device
from setpoint_engine.kernels.gpu.batch import DeviceBatch, Layout
from setpoint_engine.kernels.interface import FlatBatch


def ladder(most: int) -> list[int]:
    """1, 2, 4, 8, then four rungs to each doubling, at least 8 apart."""
    sizes = [1]
    while (size := sizes[-1]) < most:
        sizes.append(min(most, size + max(min(size, 8), (1 << size.bit_length()) // 8)))
    return sizes


class DecodeGraphs:
    def __init__(
        self,
        run: Callable[[DeviceBatch, Tensor], Tensor],
        cache: Tensor,
        hidden: Tensor,
        most_blocks: int,
        device: Device,
    ) -> None:
        self.sizes = ladder(len(hidden))
        self.replays = 0
        self._cache = cache
        self._hidden = hidden
        self._most_blocks = most_blocks
        self._device = device
        # Zeros are all padding, so the runs that capturing takes leave the cache alone.
        length = Layout.of_decodes(len(hidden)).length(most_blocks)
        self._inputs = torch.zeros(length, dtype=torch.int64, device=device.target)

        def capture(rows: int) -> Callable[[], object]:
            batch = DeviceBatch.over(self._inputs, Layout.of_decodes(rows))
            return device.capture(lambda: hidden[:rows].copy_(run(batch, cache)))

        # The largest first, so that the others fit in its workspace.
        self._graphs = {rows: capture(rows) for rows in reversed(self.sizes)}

    def rows_for(self, batch: FlatBatch, cache: Tensor) -> int | None:
        """The rung that holds this batch, if a graph can run it."""
        rows = len(batch.token_ids)
        fits = rows <= self.sizes[-1] and len(batch.blocks) <= self._most_blocks
        if fits and rows == len(batch.query_starts) - 1 and cache.data_ptr() == self._cache.data_ptr():
            return self.sizes[bisect_left(self.sizes, rows)]
        return None

    def replay(self, rows: int, inputs: NDArray[np.int64]) -> Tensor:
        self._device.upload_into(self._inputs, inputs)
        self._graphs[rows]()
        self.replays += 1
        return self._hidden
