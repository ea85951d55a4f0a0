"""KV blocks in a device's memory, held as slabs that come and go while requests run.

Kernels find a block at `tensor`'s address plus its number times its size. Each slab is aligned to that
grid, wherever it lies, so its blocks have numbers too: far outside `tensor`, and maybe negative. The
address that graphs hold therefore never changes, and a resize moves only the blocks of slabs that go.
"""

import math
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from setpoint_engine.kernels.device import Device
from setpoint_engine.kernels.interface import CACHE_SLACK_BYTES, FlatBatch

SLAB_BYTES = 512 << 20
_FEWEST_SLAB_BLOCKS = 32
_NOWHERE = np.iinfo(np.int64).min


@dataclass(frozen=True)
class _Slab:
    blocks: Tensor
    numbers: range


class SlabPool:
    def __init__(
        self, block_shape: tuple[int, ...], dtype: torch.dtype, device: Device, slab_bytes: int = SLAB_BYTES
    ) -> None:
        self._device = device
        self.tensor = torch.empty(1, *block_shape, dtype=dtype, device=device.target)  # holds no block
        self.slab_blocks = max(_FEWEST_SLAB_BLOCKS, slab_bytes // self.tensor.nbytes)
        self.capacity = 0
        self._target = 0
        self._slabs: list[_Slab] = []
        self._free: list[int] = []
        self._number_of = np.full(0, _NOWHERE)  # by the scheduler's block id

    @property
    def bytes_per_block(self) -> int:
        """With its part of the block that each slab loses to alignment."""
        return math.ceil(self.tensor.nbytes * (1 + 1 / self.slab_blocks))

    def resize(self, blocks: int) -> int:
        """Returns how many of these the device had room for. Slabs in use go as their blocks come back."""
        self._target = blocks
        self._shed()
        if self.capacity < blocks:
            self._device.release_unused()
        try:
            while self.capacity < blocks:
                self._add_slab(min(self.slab_blocks, blocks - self.capacity))
        except torch.OutOfMemoryError:
            # The device is full to the brim, so leave steps a slab to work in.
            self._target = max(1, self.capacity - self.slab_blocks)
            self._shed()
        return self._target

    def give_back(self, blocks: list[int]) -> None:
        if blocks:
            ids = np.array(blocks)
            ids = ids[ids < len(self._number_of)]
            numbers = self._number_of[ids]
            self._free += numbers[numbers != _NOWHERE].tolist()
            self._number_of[ids] = _NOWHERE
            self._shed()

    def locate(self, batch: FlatBatch) -> FlatBatch:
        return replace(batch, blocks=torch.from_numpy(self._place(batch.blocks.numpy())))

    def block(self, block: int) -> Tensor:
        return self._numbered(int(self._place(np.array([block]))[0]))

    def _place(self, ids: np.ndarray) -> np.ndarray:
        """A block gets its memory when it is first named."""
        if (missing := int(ids.max()) + 1 - len(self._number_of)) > 0:
            self._number_of = np.append(self._number_of, np.full(missing + len(self._number_of), _NOWHERE))
        if len(new := np.unique(ids[self._number_of[ids] == _NOWHERE])):
            while len(self._free) < len(new):  # requests from before a cut may still grow past it
                try:
                    self._add_slab(self.slab_blocks)
                except torch.OutOfMemoryError:
                    self._add_slab(len(new) - len(self._free))
            self._number_of[new] = [self._free.pop() for _ in new]
        return np.asarray(self._number_of[ids])

    def _numbered(self, number: int) -> Tensor:
        slab = next(slab for slab in self._slabs if number in slab.numbers)
        return slab.blocks[number - slab.numbers.start]

    def _add_slab(self, blocks: int) -> None:
        size, element = self.tensor.numel(), self.tensor.element_size()
        memory = self.tensor.new_empty((blocks + 1) * size + CACHE_SLACK_BYTES // element)
        distance = (memory.data_ptr() - self.tensor.data_ptr()) // element
        first, skipped = -(-distance // size), -distance % size
        aligned = memory[skipped : skipped + blocks * size].view(blocks, *self.tensor.shape[1:])
        self._slabs.append(_Slab(aligned, range(first, first + blocks)))
        self._free[:0] = reversed(self._slabs[-1].numbers)  # older slabs fill first
        self.capacity += blocks

    def _shed(self) -> None:
        before, needed = self.capacity, max(self._target, self.capacity - len(self._free))
        leaving = []
        while self._slabs and self.capacity - len(self._slabs[-1].numbers) >= needed:
            leaving.append(self._slabs.pop())
            self.capacity -= len(leaving[-1].numbers)
        if self.capacity < before:
            free = np.array(self._free)
            for numbers in [slab.numbers for slab in leaving]:
                free = free[(free < numbers.start) | (free >= numbers.stop)]
            self._free = free.tolist()
            while leaving:
                self._evacuate(leaving.pop())
            self._device.release_unused()

    def _evacuate(self, slab: _Slab) -> None:
        first, end = slab.numbers.start, slab.numbers.stop
        for block in np.flatnonzero((self._number_of >= first) & (self._number_of < end)):
            number = self._free.pop()
            self._numbered(number).copy_(slab.blocks[int(self._number_of[block]) - first])
            self._number_of[block] = number
