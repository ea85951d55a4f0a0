"""KV blocks in host memory. Pages are touched only when used, and can be given back."""

import math
import mmap

import torch

from setpoint_engine.kernels.interface import CACHE_SLACK_BYTES


class BlockStorage:
    def __init__(self, blocks: int, block_shape: tuple[int, ...], dtype: torch.dtype) -> None:
        self._block_bytes = math.prod(block_shape) * dtype.itemsize
        size = max(1, blocks) * self._block_bytes
        self._memory = mmap.mmap(-1, size + CACHE_SLACK_BYTES, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
        if hasattr(mmap, "MADV_NOHUGEPAGE"):
            # Huge pages span blocks, and the kernel would fill the holes that `give_back` leaves.
            self._advise(mmap.MADV_NOHUGEPAGE, 0, size)
        elements = torch.frombuffer(self._memory, dtype=dtype, count=size // dtype.itemsize)
        self.tensor = elements.view(-1, *block_shape)

    def give_back(self, blocks: list[int]) -> None:
        """Only whole pages go, so neighbours are joined first, and no live block loses a byte."""
        leaving = set(blocks)
        for first in leaving - {block + 1 for block in leaving}:
            last = first
            while last + 1 in leaving:
                last += 1
            start = -(-first * self._block_bytes // mmap.PAGESIZE) * mmap.PAGESIZE
            end = (last + 1) * self._block_bytes // mmap.PAGESIZE * mmap.PAGESIZE
            if end > start:
                self._advise(mmap.MADV_DONTNEED, start, end - start)

    def block(self, block: int) -> torch.Tensor:
        return self.tensor[block]

    def _advise(self, advice: int, start: int, length: int) -> None:
        try:
            self._memory.madvise(advice, start, length)
        except OSError:  # advice that this kernel doesn't know
            return
