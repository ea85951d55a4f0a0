"""Each engine on a workload. All get the same weights and threads, and KV room for every request at once."""

import json
import math
import shlex
import subprocess
import sys
from functools import partial
from pathlib import Path

import torch
from huggingface_hub import snapshot_download

from benchmarks.speed import peers, workloads
from benchmarks.speed.table import Server, Side
from testkit.engines.vllm import VLLM, fast_dtype
from testkit.processes import ROOT, running

LLAMA_CPP = ROOT / ".tools/llama.cpp"
# Without one KV buffer for all slots, it splits a batch wherever a slot is idle.
LLAMA_FLAGS = ["-fa on -kvu", "-fa on", "-fa off"]
TORCH_DTYPE = fast_dtype()
BLOCK_SIZE, MAX_MODEL_LEN = 16, 4096


def ours(setup, model, workload, *flags):
    """`flags` are for `setpoint serve`. Its knobs keep their defaults."""
    room = ["--num-gpu-blocks-override", _kv_tokens(setup) // BLOCK_SIZE, "--memory-limit", 16 << 30]
    settings = [
        "--device",
        "cpu",
        "--threads",
        setup.threads,
        "--max-model-len",
        MAX_MODEL_LEN,
        *room,
        *flags,
    ]
    server = Server(" ".join(["ours", Path(model).name, *flags]), partial(running, "serve", model, *settings))
    return _side(setup, server, model, workload)


def vllm(setup, model, workload):
    def start():
        config = json.loads((folder_of(model) / "config.json").read_text())
        head_dim = config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"]
        values = 2 * config["num_hidden_layers"] * config["num_key_value_heads"] * head_dim
        token_bytes = values * getattr(torch, TORCH_DTYPE).itemsize
        gibibytes = math.ceil(1.1 * token_bytes * _kv_tokens(setup) / 2**30)  # its blocks are larger
        command = [_installed(VLLM), "serve", model, "--dtype", TORCH_DTYPE, "--max-model-len", MAX_MODEL_LEN]
        environment = peers.vllm_environment(VLLM, setup.threads, gibibytes)
        return peers.started([*command, *shlex.split(setup.vllm_flags)], environment)

    return _side(setup, Server(f"vLLM {Path(model).name}", start), model, workload)


def llama_cpp(setup, workload, kind, flags):
    """It starts in a moment, so each reading has a server of its own, with slots that suit the workload."""

    def read():
        lengths = workloads.lengths(workload, setup.scale)
        settings = peers.llama_settings(lengths, workloads.concurrency(workload, setup.scale), setup.threads)
        command = [
            llama_program("server"),
            "-m",
            gguf(setup.model, kind),
            *shlex.split(f"{settings} {flags}"),
        ]
        with peers.started(command) as server:
            return workloads.send(server.url, setup.model, workload, setup.scale)

    return Side(f"llama.cpp {kind} `{flags}` on {workload}", read)


def transformers(setup, workload, batching):
    job = {"model": setup.model, "lengths": workloads.lengths(workload, setup.scale)}
    job |= {"threads": setup.threads, "batching": batching, "dtype": TORCH_DTYPE}

    def read():
        command = [sys.executable, "-m", "benchmarks.speed.transformers_peer"]
        output = subprocess.check_output(command, input=json.dumps(job), text=True, cwd=ROOT)
        return {"tokens/s": float(output.splitlines()[-1])}

    return Side(f"Transformers, {batching} batches in {TORCH_DTYPE}", read)


def llama_program(name):
    return _installed(LLAMA_CPP / f"build/bin/llama-{name}")


def gguf(model, kind):
    """The model in BF16, or quantized from that, by llama.cpp's own tools."""
    path = LLAMA_CPP / f"models/{Path(model).name}-{kind}.gguf"
    if not path.exists():
        unfinished = path.with_suffix(".part")
        _installed(LLAMA_CPP).joinpath("models").mkdir(exist_ok=True)
        if kind == "BF16":
            (convert,) = LLAMA_CPP.glob("*/vendor/llama.cpp/convert_hf_to_gguf.py")
            python = ["env", f"PYTHONPATH={LLAMA_CPP / 'python'}", sys.executable]
            output_of(*python, convert, folder_of(model), "--outtype", "bf16", "--outfile", unfinished)
        else:
            output_of(llama_program("quantize"), gguf(model, "BF16"), unfinished, kind)
        unfinished.rename(path)
    return path


def output_of(*command):
    ended = subprocess.run(
        list(map(str, command)), stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    )
    if ended.returncode:
        sys.exit(f"{shlex.join(map(str, command))} failed:\n{ended.stdout[-2000:]}")
    return ended.stdout


def folder_of(model):
    wanted = ["*.json", "*.txt", "model*.safetensors"]
    return Path(model if Path(model).is_dir() else snapshot_download(model, allow_patterns=wanted))


def _side(setup, server, model, workload):
    return Side(
        f"{server.name} on {workload}", lambda url: workloads.send(url, model, workload, setup.scale), server
    )


def _kv_tokens(setup):
    needs = (
        sum(sum(request) + BLOCK_SIZE for request in workloads.lengths(name, setup.scale))
        for name in workloads.WORKLOADS
    )
    return max(MAX_MODEL_LEN, *needs) + 1024


def _installed(program):
    if not program.exists():
        sys.exit(f"{program} is missing; `make speed` installs it")
    return program
