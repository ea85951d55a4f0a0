"""One matrix, packed for the native kernels."""

import torch

from setpoint_engine.kernels.library import Pool
from setpoint_engine.kernels.packing import Packer


class PackedMatrix:
    def __init__(self, library, parts, quantization=None, threads=1, **options):
        self._library, self._pool = library, Pool(library, threads)
        self._packer = Packer(self._pool, **options)
        self.native = self._packer.pack(parts, quantization=quantization)

    @property
    def values(self):
        """As the kernels read them back."""
        rows, values = torch.arange(self.native.outputs), torch.empty(self.native.outputs, self.native.inputs)
        self._library.embed(self.native, rows.data_ptr(), len(rows), values.data_ptr())
        return values

    def times(self, x):
        x, result = x.contiguous(), torch.empty(len(x), self.native.outputs)
        self._library.multiply(self._pool.address, self.native, x.data_ptr(), len(x), result.data_ptr())
        return result
