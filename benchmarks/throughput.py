"""The engine over HTTP against Transformers' `generate` in static batches of 8, on the `chat` workload.

Both get the same weights, precision, threads and lengths. The engine runs before and after each
Transformers round, so that a drift in the machine's speed shows in the spread.
"""

import argparse
import json
import random
import runpy
import statistics
import subprocess
import sys
import time

import torch
import transformers

from benchmarks import hardware
from setpoint_engine.model.host import read_host_limits
from tests.support.processes import REAL_MODEL, running

BATCH = 8


def run_engine(url, args):
    command = [sys.executable, args.load, url, args.model, "chat", "--scale", str(args.scale)]
    result = json.loads(subprocess.check_output(command))
    if result["errors"]:
        sys.exit(f"requests failed: {result['errors']}")
    return result["output_tokens"], result["seconds"]


def run_transformers(model, args):
    count, prompt_length, output_length = runpy.run_path(args.load)["WORKLOADS"]["chat"]
    rng = random.Random(0)
    lengths = [(prompt_length(rng), output_length(rng)) for _ in range(max(1, round(count * args.scale)))]
    model.generate(torch.full((1, 16), 1000), max_new_tokens=8, do_sample=False)
    start = time.perf_counter()
    for first in range(0, len(lengths), BATCH):
        prompts, outputs = torch.tensor(lengths[first : first + BATCH]).T
        width, steps = int(prompts.max()), int(outputs.max())
        model.generate(
            torch.randint(1000, 30000, (len(prompts), width)),
            attention_mask=(torch.arange(width) >= width - prompts[:, None]).long(),
            max_new_tokens=steps,
            min_new_tokens=steps,
            do_sample=False,
        )
    return sum(output for _, output in lengths), time.perf_counter() - start


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("load", help="path of load.py, which defines the workload and drives the engine")
    parser.add_argument("--model", default=REAL_MODEL)
    parser.add_argument("--dtype", default="float32", choices=["float32", "bfloat16"])
    parser.add_argument("--rounds", type=int, default=1)
    parser.add_argument("--scale", type=float, default=1.0, help="multiplies the number of requests")
    args = parser.parse_args()

    torch.set_num_threads(read_host_limits().threads)
    peer = transformers.AutoModelForCausalLM.from_pretrained(args.model, dtype=getattr(torch, args.dtype))
    print(f"{hardware.describe()}; {args.model} in {args.dtype}; Transformers {transformers.__version__}")
    speeds = {"setpoint": [], "transformers": []}
    with running("serve", args.model, "--dtype", args.dtype) as engine:
        for name in ["setpoint", *["transformers", "setpoint"] * args.rounds]:
            tokens, seconds = (
                run_engine(engine.url, args) if name == "setpoint" else run_transformers(peer, args)
            )
            speeds[name].append(tokens / seconds)
            print(
                f"{name:>12}: {tokens} tokens in {seconds:.1f} s, {tokens / seconds:.1f} tokens/s", flush=True
            )
    ours, theirs = speeds.values()
    ratio = statistics.median(ours) / statistics.median(theirs)
    print(
        f"ratio {ratio:.2f} (from {min(ours) / max(theirs):.2f} to {max(ours) / min(theirs):.2f}); target 3"
    )
    sys.exit(ratio < 3)


if __name__ == "__main__":
    main()
