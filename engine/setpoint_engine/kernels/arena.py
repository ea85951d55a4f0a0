"""Memory for weights, in huge pages where the system gives them.

Every step reads all the weights once. In ordinary pages that is a miss in the TLB for each 4 KiB.
"""

import contextlib
import math
import mmap

import torch
from torch import Tensor

_CHUNK_BYTES = 256 << 20  # of addresses. Only the pages that are filled take memory.
_ALIGNMENT = 64


class Arena:
    def __init__(self) -> None:
        self._free = torch.empty(0, dtype=torch.uint8)

    def empty(self, *shape: int, dtype: torch.dtype) -> Tensor:
        size = math.prod(shape) * dtype.itemsize
        if size > len(self._free):
            memory = mmap.mmap(-1, size + _CHUNK_BYTES, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
            with contextlib.suppress(AttributeError, OSError):  # advice that this system doesn't know
                memory.madvise(mmap.MADV_HUGEPAGE)
            self._free = torch.frombuffer(memory, dtype=torch.uint8)
        room, self._free = self._free[:size], self._free[size + -size % _ALIGNMENT :]
        return room.view(dtype).view(shape)
