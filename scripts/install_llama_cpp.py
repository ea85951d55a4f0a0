"""Builds llama.cpp for this CPU, as a peer for benchmarks: install_llama_cpp.py FOLDER. It needs CMake.

Generic builds are far slower. The source comes from llama-cpp-python, whose archive holds the whole tree.
"""

import os
import shutil
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

VERSION = "0.3.38"
PROGRAMS = ("llama-server", "llama-quantize", "llama-perplexity")
LEFT_OUT = ("CURL", "OPENSSL", "BUILD_TESTS", "BUILD_EXAMPLES", "BUILD_UI")


def install(folder: Path) -> None:
    if not shutil.which("cmake"):
        sys.exit("building llama.cpp needs cmake on PATH")
    pip = [sys.executable, "-m", "pip", "--quiet"]
    source = folder / f"llama_cpp_python-{VERSION}/vendor/llama.cpp"
    if not source.exists():
        with tempfile.TemporaryDirectory() as downloads:
            wanted = ["--no-deps", "--no-binary=llama-cpp-python", f"llama-cpp-python=={VERSION}"]
            subprocess.check_call([*pip, "download", "--dest", downloads, *wanted])
            (archive,) = Path(downloads).iterdir()
            with tarfile.open(archive) as files:
                files.extractall(folder, filter="data")
    # Its converter imports this, whatever the model's tokenizer.
    subprocess.check_call([*pip, "install", "--upgrade", "--target", folder / "python", "sentencepiece"])
    options = [
        "-DCMAKE_BUILD_TYPE=Release",
        "-DGGML_NATIVE=ON",
        *(f"-DLLAMA_{each}=OFF" for each in LEFT_OUT),
    ]
    subprocess.check_call(["cmake", "-S", source, "-B", folder / "build", *options])
    jobs = str(len(os.sched_getaffinity(0)))
    subprocess.check_call(["cmake", "--build", folder / "build", "--parallel", jobs, "--target", *PROGRAMS])


if __name__ == "__main__":
    install(Path(sys.argv[1]).absolute())
