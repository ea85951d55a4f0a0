"""Builds the twin, and the CPU kernels for each instruction set. Everything else is in pyproject.toml."""

import platform
from pathlib import Path

from setuptools import Extension, setup

KERNELS = Path("engine/setpoint_engine/kernels/native")
TWIN = Path("tuner/setpoint_tuner/twin/native")

VARIANTS: dict[str, list[str]] = {"portable": []}
if platform.machine() in ("x86_64", "AMD64"):
    VARIANTS["avx2"] = ["-mavx2", "-mfma", "-mf16c"]
    VARIANTS["avx512"] = [*VARIANTS["avx2"], "-mavx512f", "-mavx512bw"]
    VARIANTS["avx512vnni"] = [*VARIANTS["avx512"], "-mavx512vnni"]
    VARIANTS["avx512bf16"] = [*VARIANTS["avx512vnni"], "-mavx512bf16"]


def library(name: str, source: Path, flags: list[str], *, optional: bool) -> Extension:
    return Extension(
        name,
        sources=[str(source)],
        depends=sorted(map(str, source.parent.glob("*.hpp"))),
        extra_compile_args=["-std=c++17", "-O3", "-g0", "-fno-wrapv", "-pthread", *flags],
        extra_link_args=["-pthread"],
        py_limited_api=True,  # loaded by ctypes, so one wheel serves every Python
        optional=optional,
    )


setup(
    ext_modules=[
        library("setpoint_tuner.twin._native", TWIN / "replay.cpp", [], optional=False),
        # Without one that the compiler can't build, the engine runs another and says so.
        *(
            library(f"setpoint_engine.kernels._{name}", KERNELS / "decoder.cpp", flags, optional=True)
            for name, flags in VARIANTS.items()
        ),
    ],
    options={"bdist_wheel": {"py_limited_api": "cp311"}},
)
