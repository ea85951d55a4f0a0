"""Finds the native library that suits this CPU, and mirrors the structs of native/decoder.cpp."""

import ctypes
import weakref
from ctypes import POINTER, Structure, c_bool, c_double, c_float, c_int64, c_void_p
from enum import IntEnum, auto
from importlib.util import find_spec

import torch

from setpoint_engine.kernels.onednn import OneDnn, find_amx_products


class KernelsUnavailableError(Exception):
    pass


class Format(IntEnum):
    FLOAT32 = 0
    BFLOAT16 = auto()
    FLOAT16 = auto()
    AMX_BFLOAT16 = auto()
    ROUNDED_INT8 = auto()
    ROUNDED_INT4 = auto()
    BLOCK_INT4 = auto()
    BLOCK_INT8 = auto()
    INT4 = auto()
    INT8 = auto()
    FLOAT8 = auto()


FLOAT_FORMATS = {
    torch.float32: Format.FLOAT32,
    torch.bfloat16: Format.BFLOAT16,
    torch.float16: Format.FLOAT16,
}


class Kind(IntEnum):
    NORM = 0
    LINEAR = auto()
    ATTENTION = auto()
    EXPERTS = auto()
    ADD = auto()
    SUM_OVER_RANKS = auto()


class Epilogue(IntEnum):
    STORE = 0
    ADD_TO_RESIDUAL = auto()
    GATE_BY_SILU = auto()
    GATE_BY_GELU = auto()


class Matrix(Structure):
    _fields_ = (
        ("panels", c_void_p),
        ("onednn", POINTER(OneDnn)),
        *((name, c_void_p) for name in ("scales", "zeros", "group_of", "order")),
        *((name, c_int64) for name in ("format", "inputs", "outputs", "groups")),
    )


class Strips(Structure):
    _fields_ = (("at", c_void_p), ("vectors", c_int64), ("inputs", c_int64))


class Expand(Structure):
    _fields_ = (("strips", Strips), ("first_vector", c_int64), ("first_rank", c_int64))


class LowRank(Structure):
    _fields_ = (("shrink", Strips), ("expand", Expand * 3))


class Attention(Structure):
    _fields_ = (
        *((name, c_void_p) for name in ("rotations", "query_norm", "key_norm")),
        *((name, c_int64) for name in ("layer", "rotated_dims", "window")),
    )


class Experts(Structure):
    _fields_ = (
        ("router", Matrix),
        *((name, POINTER(Matrix)) for name in ("gate_up", "down")),
        *((name, c_int64) for name in ("per_token", "normalizes")),
    )


class Operation(Structure):
    _fields_ = (
        *((name, c_int64) for name in ("kind", "epilogue")),
        ("scale", c_double),
        ("vector", c_void_p),
        ("matrix", Matrix),
        ("attention", Attention),
        ("experts", Experts),
    )


class Model(Structure):
    _fields_ = (
        ("operations", POINTER(Operation)),
        ("final_norm", c_void_p),
        ("head", Matrix),
        *((name, c_int64) for name in ("num_operations", "cache_format", "num_layers", "hidden_size")),
        *((name, c_int64) for name in ("num_heads", "num_kv_heads", "head_dim")),
        ("norm_eps", c_double),
        ("layers_run", c_int64),
    )


SumOverRanks = ctypes.CFUNCTYPE(c_bool, POINTER(c_float))


class Step(Structure):
    _fields_ = (
        *((name, c_void_p) for name in ("hidden", "cache", "positions", "rope_rows", "sequence_of")),
        *((name, c_void_p) for name in ("query_starts", "block_starts", "blocks")),
        ("adapters", POINTER(c_void_p)),
        *((name, c_int64) for name in ("tokens", "sequences", "block_size")),
        ("sum_over_ranks", SumOverRanks),
    )


class Library:
    def __init__(self, name: str, path: str, onednn: OneDnn | None = None) -> None:
        self.name = name
        self.onednn = onednn
        native = ctypes.CDLL(path)
        self.lanes: int = ctypes.CFUNCTYPE(c_int64)(("setpoint_lanes", native))()
        self.pairs_bfloat16 = bool(ctypes.CFUNCTYPE(c_int64)(("setpoint_pairs_bfloat16", native))())
        self.open_pool = ctypes.CFUNCTYPE(c_void_p, c_int64)(("setpoint_open_pool", native))
        self.close_pool = ctypes.CFUNCTYPE(None, c_void_p)(("setpoint_close_pool", native))
        self.panel_bytes = ctypes.CFUNCTYPE(c_int64, POINTER(Matrix))(("setpoint_panel_bytes", native))
        self.pack = ctypes.CFUNCTYPE(None, c_void_p, POINTER(Matrix), c_int64, c_void_p, c_int64)(
            ("setpoint_pack", native)
        )
        self.multiply = ctypes.CFUNCTYPE(None, c_void_p, POINTER(Matrix), c_void_p, c_int64, c_void_p)(
            ("setpoint_multiply", native)
        )
        self.embed = ctypes.CFUNCTYPE(None, POINTER(Matrix), c_void_p, c_int64, c_void_p)(
            ("setpoint_embed", native)
        )
        self.run_operations = ctypes.CFUNCTYPE(None, c_void_p, POINTER(Model), POINTER(Step))(
            ("setpoint_run_operations", native)
        )
        self.logits = ctypes.CFUNCTYPE(None, c_void_p, POINTER(Model), c_void_p, c_int64, c_void_p)(
            ("setpoint_logits", native)
        )


class Pool:
    """A library's threads, which last as long as this does."""

    def __init__(self, library: Library, threads: int) -> None:
        self.library = library
        self.address: int = library.open_pool(threads)
        # Not at exit: joining the workers there would wait for a step that is stuck.
        weakref.finalize(self, library.close_pool, self.address).atexit = False


def runnable_variants() -> list[str]:
    """The instruction sets that this CPU has, best first."""
    wide = {"AVX512": ["avx512", "avx2"], "AVX2": ["avx2"]}
    if torch.cpu._is_vnni_supported():
        wide["AVX512"].insert(0, "avx512vnni")
        # Only AMD's have SSE4a. On Intel's, the bfloat16 instruction is slower than float32's.
        features = torch.cpu.get_capabilities() if hasattr(torch.cpu, "get_capabilities") else {}
        if features.get("avx512_bf16") and features.get("sse4a"):
            wide["AVX512"].insert(0, "avx512bf16")
        if features.get("avx512_bf16") and find_amx_products():
            wide["AVX512"].insert(0, "amx")
    return [*wide.get(torch.backends.cpu.get_cpu_capability(), []), "portable"]


def load_library(variants: list[str] | None = None) -> Library:
    cause = "they were not built, which needs a C++17 compiler when Setpoint is installed"
    for name in variants or runnable_variants():
        build, onednn = ("avx512bf16", find_amx_products()) if name == "amx" else (name, None)
        spec = find_spec(f"setpoint_engine.kernels._{build}")
        if spec and spec.origin:
            try:
                return Library(name, spec.origin, onednn)
            except OSError as error:
                cause = str(error)
            except AttributeError:  # a function is missing
                cause = "they were built from an older version, so install Setpoint again"
    raise KernelsUnavailableError(f"the native CPU kernels can't be loaded: {cause}")
