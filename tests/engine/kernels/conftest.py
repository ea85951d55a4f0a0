import ctypes
import subprocess
from functools import cache
from pathlib import Path

import pytest

from setpoint_engine.kernels.library import Library, load_library, runnable_variants
from setpoint_engine.kernels.onednn import OneDnn
from tests.support.processes import ROOT

NATIVE = ROOT / "engine/setpoint_engine/kernels/native"
# AVX-512's tile shapes and layouts, in instructions that any CPU has, for the builds that this CPU can't run.
WIDE = ("-DSETPOINT_WIDE_VECTORS",)
PAIRED = (*WIDE, "-DSETPOINT_DOTS_BYTES", "-DSETPOINT_PAIRED_BFLOAT16")
EMULATED = {"avx512": WIDE, "avx512bf16": PAIRED, "amx": PAIRED}
RUNNABLE = runnable_variants()
if "amx" in RUNNABLE:  # it is not chosen there, but runs
    RUNNABLE.insert(1, "avx512bf16")


@cache
def compiled(folder, source, *flags):
    path = folder / f"{source.stem}-{len(flags)}.so"
    options = ["-std=c++17", "-shared", "-fPIC", "-pthread", "-Wno-psabi", f"-I{NATIVE}", *flags]
    subprocess.run(["c++", *options, source, "-o", path], check=True)
    return str(path)


@pytest.fixture(scope="session", params=[*RUNNABLE, *(name for name in EMULATED if name not in RUNNABLE)])
def library(request, tmp_path_factory):
    name, folder, onednn = request.param, tmp_path_factory.getbasetemp(), None
    if name in RUNNABLE:
        return load_library([name])
    if name == "amx":
        stand_in = ctypes.CDLL(compiled(folder, Path(__file__).with_name("amx_stand_in.cpp"), "-O2"))
        onednn = OneDnn(*(ctypes.cast(stand_in[field], ctypes.c_void_p) for field, _ in OneDnn._fields_))
    return Library(name, compiled(folder, NATIVE / "decoder.cpp", "-O0", *EMULATED[name]), onednn)
