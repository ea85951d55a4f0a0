"""Finds oneDNN's AMX products in torch's library, for native/onednn.hpp to call from the kernels' threads.

Torch declares them in ATen/native/CPUBlas.h. Its own operators would need a second copy of the weights, a
return to Python for each product, and OpenMP's threads beside ours.
"""

import ctypes
from ctypes import Structure, c_bool, c_int8, c_void_p
from functools import cache
from pathlib import Path

import torch

# A C++ name spells out its arguments, so one that changes is not found.
_PREFIX = "_ZN2at6native7cpublas"
_PRODUCTS = {
    "bfloat16": "6brgemmEllllllbPKN3c108BFloat16ES5_Pfb",
    "int8": "6brgemmEllllllbPKaS3_Pib",
    "release": "14brgemm_releaseEb",
}
_COULD_PACK = "10could_packEN3c1010ScalarTypeE"
_INT8, _BFLOAT16 = 1, 15  # in c10::ScalarType


class OneDnn(Structure):
    _fields_ = tuple((name, c_void_p) for name in _PRODUCTS)


@cache
def find_amx_products() -> OneDnn | None:
    """None unless the CPU, the operating system and this torch all offer them."""
    try:
        library = ctypes.CDLL(str(Path(torch.__file__).with_name("lib") / "libtorch_cpu.so"))
        could_pack = ctypes.CFUNCTYPE(c_bool, c_int8)((_PREFIX + _COULD_PACK, library))
        addresses = [ctypes.cast(library[_PREFIX + name], c_void_p) for name in _PRODUCTS.values()]
    except (OSError, AttributeError):
        return None
    return OneDnn(*addresses) if could_pack(_BFLOAT16) and could_pack(_INT8) else None
