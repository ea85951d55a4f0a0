import ctypes
import os
import subprocess
from hashlib import sha256
from pathlib import Path

import pytest

from setpoint_engine.kernels.library import Library, load_library, runnable_variants
from setpoint_engine.kernels.onednn import OneDnn
from testkit.processes import ROOT

NATIVE = ROOT / "engine/setpoint_engine/kernels/native"
# AVX-512's tile shapes and layouts, in instructions that any CPU has, for the builds that this CPU can't run.
WIDE = ("-DSETPOINT_WIDE_VECTORS",)
PAIRED = (*WIDE, "-DSETPOINT_DOTS_BYTES", "-DSETPOINT_PAIRED_BFLOAT16")
EMULATED = {"avx512": WIDE, "avx512bf16": PAIRED, "amx": PAIRED}
RUNNABLE = runnable_variants()
if "amx" in RUNNABLE:  # it is not chosen there, but runs
    RUNNABLE.insert(1, "avx512bf16")


def compiled(source, *flags):
    """Kept from run to run, by a digest of the sources and the flags."""
    options = ["-std=c++17", "-shared", "-fPIC", "-pthread", "-Wno-psabi", f"-I{NATIVE}", *flags]
    inputs = [options, *(each.read_text() for each in (source, *sorted(NATIVE.iterdir())))]
    path = ROOT / f".tools/cache/{source.stem}-{sha256(repr(inputs).encode()).hexdigest()[:16]}.so"
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        subprocess.run(
            ["c++", *options, source, "-o", draft := path.with_suffix(f".{os.getpid()}")], check=True
        )
        draft.replace(path)
    return str(path)


_TO_BUILD = [pytest.param(name, marks=pytest.mark.slow) for name in EMULATED if name not in RUNNABLE]


@pytest.fixture(scope="session", params=[*RUNNABLE, *_TO_BUILD])
def library(request):
    name, onednn = request.param, None
    if name in RUNNABLE:
        return load_library([name])
    if name == "amx":
        stand_in = ctypes.CDLL(compiled(Path(__file__).with_name("amx_stand_in.cpp"), "-O2"))
        onednn = OneDnn(*(ctypes.cast(stand_in[field], ctypes.c_void_p) for field, _ in OneDnn._fields_))
    return Library(name, compiled(NATIVE / "decoder.cpp", "-O0", *EMULATED[name]), onednn)
