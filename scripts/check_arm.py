"""Runs the CPU kernels' tests on the Arm build, under qemu-user: check_arm.py FOLDER [PYTEST ARGUMENTS].

Python and torch are Arm's too, and are kept in FOLDER. Emulation shows results, and nothing about speed.
"""

import os
import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[1]
COMPILER, EMULATOR, SYSTEM = "aarch64-linux-gnu-g++", "qemu-aarch64", "/usr/aarch64-linux-gnu"
NEEDED = {COMPILER: "g++-aarch64-linux-gnu", EMULATOR: "qemu-user", "micromamba": "micromamba"}
PYTHON_VERSION = "3.11"
# Later wheels of torch for Arm need CUDA's libraries. It is only the reference here.
TORCH = "torch==2.10.0"
PACKAGES = ("numpy", "psutil", "pytest", "pytest-asyncio", "pytest-timeout", "sympy", "typing-extensions")
TESTS = ("tests/engine/kernels/test_products.py", "tests/engine/kernels/test_cpu.py")


def install(prefix: Path) -> None:
    shutil.rmtree(prefix, ignore_errors=True)
    source = ["--platform", "linux-aarch64", "--override-channels", "--channel", "conda-forge"]
    create = ["micromamba", "create", "--yes", "--quiet", "--no-pyc", "--prefix", prefix, *source]
    subprocess.check_call([*create, f"python={PYTHON_VERSION}", "libstdcxx"])
    wheels = [f"--platform=manylinux{tag}_aarch64" for tag in ("_2_28", "2014")]
    wheels += ["--only-binary=:all:", f"--python-version={PYTHON_VERSION}"]
    target = ["--upgrade", "--target", prefix / f"lib/python{PYTHON_VERSION}/site-packages"]
    pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-compile", *wheels, *target]
    subprocess.check_call([*pip, "--no-deps", TORCH])  # pip would choose its requirements for x86
    subprocess.check_call([*pip, *PACKAGES])
    (prefix / ".installed").touch()


def build(engine: Path) -> None:
    """A copy of the engine, whose only native library is Arm's."""
    shutil.copytree(ROOT / "engine", engine, ignore=shutil.ignore_patterns("*.so"), dirs_exist_ok=True)
    kernels = engine / "setpoint_engine/kernels"
    flags = ["-std=c++17", "-O3", "-fno-wrapv", "-pthread", "-fPIC", "-shared", "-Wno-psabi"]
    subprocess.check_call(
        [COMPILER, *flags, kernels / "native/decoder.cpp", "-o", kernels / "_portable.abi3.so"]
    )


def main(folder: Path, arguments: list[str]) -> int:
    if missing := [package for program, package in NEEDED.items() if not shutil.which(program)]:
        sys.exit(f"checking the Arm build needs {' and '.join(missing)}")
    prefix = folder / "python"
    if not (prefix / ".installed").exists():
        install(prefix)
    build(folder / "engine")
    python = [EMULATOR, "-cpu", "neoverse-n1", "-L", SYSTEM, prefix / f"bin/python{PYTHON_VERSION}"]
    # The other builds that the tests try are x86's.
    chosen = [*TESTS, "--confcutdir=tests/engine/kernels", "-k", "not avx and not amx"]
    environment = os.environ | {"PYTHONPATH": str(folder / "engine"), "OMP_NUM_THREADS": "1"}
    return subprocess.call([*python, "-m", "pytest", *chosen, *arguments], cwd=ROOT, env=environment)


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1]).absolute(), sys.argv[2:]))
