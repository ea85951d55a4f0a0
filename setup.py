"""Builds the CPU kernels once for each instruction set. Everything else is in pyproject.toml."""

import platform
from pathlib import Path

from setuptools import Extension, setup

NATIVE = Path("engine/setpoint_engine/kernels/native")

VARIANTS: dict[str, list[str]] = {"portable": []}
if platform.machine() in ("x86_64", "AMD64"):
    VARIANTS["avx2"] = ["-mavx2", "-mfma", "-mf16c"]
    VARIANTS["avx512"] = [*VARIANTS["avx2"], "-mavx512f", "-mavx512bw"]
    VARIANTS["avx512vnni"] = [*VARIANTS["avx512"], "-mavx512vnni"]
    VARIANTS["avx512bf16"] = [*VARIANTS["avx512vnni"], "-mavx512bf16"]

setup(
    ext_modules=[
        Extension(
            f"setpoint_engine.kernels._{name}",
            sources=[str(NATIVE / "decoder.cpp")],
            depends=sorted(map(str, NATIVE.glob("*.hpp"))),
            extra_compile_args=["-std=c++17", "-O3", "-g0", "-fno-wrapv", "-pthread", *flags],
            extra_link_args=["-pthread"],
            py_limited_api=True,  # loaded by ctypes, so one wheel serves every Python
            optional=True,  # with no compiler, the engine runs its reference kernels and says so
        )
        for name, flags in VARIANTS.items()
    ],
    options={"bdist_wheel": {"py_limited_api": "cp311"}},
)
