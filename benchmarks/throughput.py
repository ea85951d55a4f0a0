"""The engine against its peers, in output tokens/s on load.py's workloads.

All get the same weights, threads and lengths, and take turns within each round. A peer that is given
several settings is judged by its fastest. Ratios are of medians, and range from our worst round against
its best to our best against its worst.
"""

import argparse
import statistics
import sys
import tempfile
from functools import partial
from itertools import product
from pathlib import Path

import torch

from benchmarks import hardware, peers
from setpoint_engine.model.host import read_host_limits
from tests.support.processes import REAL_MODEL

MODELS = [REAL_MODEL, "HuggingFaceTB/SmolLM2-360M-Instruct"]
WORKLOADS = ["chat", "rag", "single"]
OURS, OURS_INT8 = "setpoint", "setpoint-int8"
# For each peer: which of ours it is set against, and the ratio to reach on each workload.
TARGETS = {
    "llama.cpp": (OURS, {"chat": 1.5, "rag": 1.2, "single": 1}),
    "llama.cpp-q8": (OURS_INT8, dict.fromkeys(WORKLOADS, 1)),
    "transformers-static": (OURS, {"chat": 5.7}),
    "transformers-continuous": (OURS, {"chat": 3}),
    "vllm": (OURS, {"chat": 1.5}),
}
BANDWIDTH_TARGET = 0.8
# Without one KV buffer for all slots, it splits a batch wherever a slot is idle.
LLAMA_FLAGS = ["-fa on -kvu", "-fa on", "-fa off"]


def parse_arguments():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("load", type=Path, help="path of load.py, with to_gguf.py beside it")
    add("--models", "--model", nargs="+", default=MODELS)
    add("--workloads", nargs="+", choices=WORKLOADS, default=WORKLOADS)
    add("--peers", nargs="+", choices=TARGETS, help="by default, all that can run")
    add("--rounds", type=int, default=3)
    add("--scale", type=float, default=1.0, help="multiplies the number of requests")
    add("--threads", type=int, default=read_host_limits().threads)
    add("--dtype", default="bfloat16", choices=["bfloat16", "float16", "float32"], help="ours and vLLM's")
    add("--memory-limit", help="ours, in bytes, for a model that leaves the default budget little KV cache")
    add("--llama-cpp", type=Path, metavar="FOLDER", help="holds a native llama-server and llama-quantize")
    add("--llama-types", nargs="+", choices=["f16", "bf16", "f32"], default=["f16", "bf16"])
    add("--llama-flags", action="append", help="a setting to try; by default, three")
    add("--gguf-folder", type=Path, default=Path(tempfile.gettempdir()) / "setpoint-gguf")
    # Without BF16 instructions, torch's bfloat16 is far slower than its float32.
    faster = "bfloat16" if torch.cpu._is_avx512_bf16_supported() else "float32"
    add("--transformers-dtype", default=faster, choices=["bfloat16", "float32"])
    add("--vllm", metavar="PATH_OR_URL", help="the executable of its CPU build, or a server of the one model")
    args = parser.parse_args()

    needs = {"llama.cpp": "llama_cpp", "llama.cpp-q8": "llama_cpp", "vllm": "vllm"}
    absent = [peer for peer, option in needs.items() if not getattr(args, option)]
    for peer in set(args.peers or ()) & set(absent):
        parser.error(f"the peer {peer} needs --{needs[peer].replace('_', '-')}")
    if args.rounds < 1 or not args.load.is_file():
        parser.error("--rounds must be at least 1, and load the path of load.py")
    if not args.peers and absent:
        print(f"Not measured, for want of a path: {', '.join(absent)}.")
    args.peers = args.peers or [peer for peer in TARGETS if peer not in absent]
    return args


def contestants(args, model, workload):
    """What to call for each (name, setting), with each of ours next to the peers that it is set against."""
    common = (model, workload, args.threads)
    llama = peers.LlamaCpp(args.llama_cpp, args.load.with_name("to_gguf.py"), args.gguf_folder)

    def llama_settings(kinds):
        combinations = product(kinds, args.llama_flags or LLAMA_FLAGS)
        return {f"{kind} {flags}": partial(llama, *common, kind, flags) for kind, flags in combinations}

    limit = ["--memory-limit", args.memory_limit] if args.memory_limit else []
    ours, dtype = partial(peers.setpoint, *common, "--dtype", args.dtype, *limit), args.transformers_dtype
    settings = {
        OURS: {args.dtype: ours},
        OURS_INT8: {"int8": partial(ours, "--quantization", "int8")},
        "llama.cpp": llama_settings(args.llama_types),
        "llama.cpp-q8": llama_settings(["q8_0"]),
        "transformers-static": {dtype: partial(peers.transformers, *common, "static", dtype)},
        "transformers-continuous": {dtype: partial(peers.transformers, *common, "continuous", dtype)},
        "vllm": {args.dtype: partial(peers.vllm, *common, args.vllm, args.dtype)},
    }
    names = [
        name for peer in args.peers if workload.name in TARGETS[peer][1] for name in (TARGETS[peer][0], peer)
    ]
    return {(name, setting): run for name in names for setting, run in settings[name].items()}


def measure(args, model, workload):
    """By name, the runs of its fastest setting."""
    entries = contestants(args, model, workload)
    runs = {key: [] for key in entries}
    for turn in range(args.rounds):
        for key in list(entries)[:: -1 if turn % 2 else 1]:  # so that a drift in speed favours nobody
            runs[key].append(run := entries[key]())
            print(f"  {Path(model).name} {workload.name}: {' '.join(key)}: {describe([run])}", flush=True)
    return {name: each for (name, _), each in sorted(runs.items(), key=lambda item: median(item[1]))}


def median(runs):
    return statistics.median(run.tokens_per_second for run in runs)


def describe(runs):
    peak = max(run.peak_bytes or 0 for run in runs)
    return f"{median(runs):.1f} tokens/s" + (f", {peak / 1e6:.0f} MB" if peak else "")


def compare(ours, theirs, target):
    ratios = [a.tokens_per_second / b.tokens_per_second for a in ours for b in theirs]
    spread = f"{min(ratios):.2f} to {max(ratios):.2f}" if len(ratios) > 1 else "one round"
    ratio = median(ours) / median(theirs)
    return f"{describe(ours)} | {describe(theirs)} | {ratio:.2f} ({spread}) | {target}", ratio >= target


def against_bandwidth(args, model, ours):
    saved = sum(path.stat().st_size for path in peers.folder_of(model).glob("*.safetensors"))  # in 16 bits
    bandwidth = hardware.read_bandwidth(args.threads)
    limit = bandwidth / (saved * getattr(torch, args.dtype).itemsize / 2)
    share = median(ours) / limit
    figures = f"{describe(ours)} | {limit:.1f} tokens/s at {bandwidth / 1e9:.1f} GB/s | {share:.2f}"
    return f"{figures} | {BANDWIDTH_TARGET}", share >= BANDWIDTH_TARGET


def main():
    args = parse_arguments()
    print(f"{hardware.describe(args.threads)}; {args.rounds} rounds at scale {args.scale:g}", flush=True)
    rows = []
    for model, name in product(args.models, args.workloads):
        runs, where = (
            measure(args, model, peers.Workload(args.load, name, args.scale)),
            f"{Path(model).name} | {name}",
        )
        for peer, (ours, targets) in TARGETS.items():
            if peer in runs:
                rows.append((f"{where} | {peer}", *compare(runs[ours], runs[peer], targets[name])))
        if name == "single" and OURS in runs:
            rows.append((f"{where} | memory bandwidth", *against_bandwidth(args, model, runs[OURS])))
    print("\n| Model | Workload | Against | Ours | Theirs | Ratio | Target | |\n" + "|---" * 8 + "|")
    for what, figures, met in rows:
        print(f"| {what} | {figures} | {'met' if met else 'MISSED'} |")
    sys.exit(not (rows and all(met for *_, met in rows)))


if __name__ == "__main__":
    main()
