"""The contestants of the throughput benchmark. Each runs one workload in a process of its own."""

import json
import os
import random
import runpy
import shlex
import subprocess
import sys
from contextlib import contextmanager
from ctypes.util import find_library
from dataclasses import dataclass
from pathlib import Path

import psutil
from huggingface_hub import hf_hub_download

from tests.support.processes import ROOT, running, status_of, wait_for
from tests.support.vllm import LOOPBACK_ONLY


@dataclass(frozen=True)
class Run:
    tokens_per_second: float
    peak_bytes: int | None


@dataclass(frozen=True)
class Workload:
    load: Path
    name: str
    scale: float

    def lengths(self):
        """Of each prompt and answer, as load.py draws them."""
        count, prompt, answer = runpy.run_path(str(self.load))["WORKLOADS"][self.name]
        rng = random.Random(0)
        return [(prompt(rng), answer(rng)) for _ in range(max(1, round(count * self.scale)))]

    @property
    def concurrency(self):
        return 1 if self.name == "single" else len(self.lengths())

    def send(self, url, model, pid=None):
        command = [sys.executable, self.load, url, model, self.name, "--scale", str(self.scale)]
        result = json.loads(subprocess.check_output(command))
        if result["errors"]:
            sys.exit(f"requests to {url} failed: {result['errors']}")
        return Run(result["output_tokens"] / result["seconds"], pid and peak_bytes(pid))


def peak_bytes(pid):
    """The high-water marks of a process and its children, where Linux tells them."""
    process, total = psutil.Process(pid), 0
    for member in [process, *process.children(recursive=True)]:
        status = Path(f"/proc/{member.pid}/status")
        lines = status.read_text().splitlines() if status.exists() else []
        total += sum(int(line.split()[1]) << 10 for line in lines if line.startswith("VmHWM"))
    return total or None


def folder_of(model):
    if Path(model).is_dir():
        return Path(model)
    paths = [hf_hub_download(model, name) for name in ("config.json", "tokenizer.json", "model.safetensors")]
    return Path(paths[0]).parent


def setpoint(model, workload, threads, *flags):
    with running("serve", model, "--device", "cpu", "--threads", threads, *flags) as engine:
        return workload.send(engine.url, model, engine.process.pid)


def llama_settings(lengths, slots, threads):
    """A slot for each request, just long enough, and no copying of finished prompts to a host cache."""
    context = -(-(max(map(sum, lengths)) + 1) // 256) * 256 * slots
    return f"-t {threads} -tb {threads} -np {slots} -c {context} --cache-ram 0"


@dataclass(frozen=True)
class LlamaCpp:
    binaries: Path
    to_gguf: Path
    gguf_folder: Path

    def __call__(self, model, workload, threads, kind, flags):
        settings = f"{llama_settings(workload.lengths(), workload.concurrency, threads)} {flags}"
        command = [self.binaries / "llama-server", "-m", self._gguf(model, kind), *shlex.split(settings)]
        return _serve(command, model, workload)

    def _gguf(self, model, kind):
        path = self.gguf_folder / f"{Path(model).name}-{kind}.gguf"
        if not path.exists():
            self.gguf_folder.mkdir(parents=True, exist_ok=True)
            unfinished = path.with_suffix(".part")
            if kind == "q8_0":
                command = [self.binaries / "llama-quantize", self._gguf(model, "f16"), unfinished, "Q8_0"]
            else:
                folder = folder_of(model)
                command = [sys.executable, self.to_gguf, folder, unfinished, kind]
            if (made := subprocess.run(command, capture_output=True, text=True)).returncode:
                sys.exit(f"can't write {path}:\n{made.stderr[-2000:]}")
            unfinished.rename(path)
        return path


def vllm(model, workload, threads, where, dtype):
    """`where` is its executable, or the URL of a server that has this model."""
    if where.startswith("http://"):
        return workload.send(where, model)
    command = [where, "serve", model, "--dtype", dtype, "--max-model-len", 4096]
    return _serve(command, model, workload, vllm_environment(where, threads, 4))


def vllm_environment(where, threads, kv_gibibytes):
    cores = ",".join(map(str, sorted(os.sched_getaffinity(0))[:threads]))
    environment = LOOPBACK_ONLY | {
        "VLLM_CPU_KVCACHE_SPACE": str(kv_gibibytes),
        "VLLM_CPU_OMP_THREADS_BIND": cores,
    }
    # It is slower without these, and its docs say to preload them.
    libraries = [
        *Path(where).parents[1].glob("lib/libiomp5.so"),
        *filter(None, [find_library("tcmalloc_minimal")]),
    ]
    return environment | {"LD_PRELOAD": ":".join(map(str, libraries))}


def transformers(model, workload, threads, batching, dtype):
    job = {
        "model": model,
        "lengths": workload.lengths(),
        "threads": threads,
        "batching": batching,
        "dtype": dtype,
    }
    command = [sys.executable, "-m", "benchmarks.transformers_peer"]
    return Run(
        *json.loads(
            subprocess.check_output(command, input=json.dumps(job), text=True, cwd=ROOT).splitlines()[-1]
        )
    )


def _serve(command, model, workload, environment=None):
    with started(command, environment) as peer:
        return workload.send(peer.url, model, peer.process.pid)


@contextmanager
def started(command, environment=None):
    with running(
        *command[1:], "--host", "127.0.0.1", command=[command[0]], env=environment, ready=False
    ) as peer:

        def healthy():
            if peer.process.poll() is not None:
                sys.exit(f"{command[0]} exited:\n{peer.log[-2000:]}")
            return status_of(f"{peer.url}/health") == 200

        wait_for(healthy, f"{command[0]} to start", seconds=1800, every=0.2)
        yield peer
