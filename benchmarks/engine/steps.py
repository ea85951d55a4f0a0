"""Times a model's steps on the CPU kernels against those of another checkout, which must be built too.

Each checkout holds the model in a process of its own, and they take turns step by step, so that both meet
the same machine. A ratio is the median over those pairs of our speed to theirs.
"""

import argparse
import json
import os
import random
import statistics
import subprocess
import sys
import time
from pathlib import Path

ROOT = Path(__file__).parents[2]
# Sequences, the tokens that each adds, and those that it has already.
CASES = {"one decode": (1, 1, 128), "32 decodes": (32, 1, 256), "a prompt of 256": (1, 256, 0)}
PRECISIONS = {"bfloat16": ("bfloat16", None), "float32": ("float32", None), "int8": ("bfloat16", "int8")}
BLOCK_SIZE, TARGET = 16, 0.97


def work(model, precision, threads, seed):
    """Runs the case that each line of stdin names, with whichever engine is on PYTHONPATH."""
    from setpoint_engine.kernels.interface import FlatBatch, Span
    from setpoint_engine.model.loading.checkpoint import Checkpoint
    from setpoint_engine.model.loading.model import load_model
    from setpoint_engine.model.memory.host_blocks import BlockStorage

    dtype, quantization = PRECISIONS[precision]
    settings = {"dtype": dtype, "quantization": quantization, "kernels": "cpu", "max_model_len": 512}
    loaded, rng, each = load_model(Checkpoint(model), threads=threads, **settings), random.Random(seed), 17
    cache = BlockStorage(32 * each, loaded.shape.block_shape(BLOCK_SIZE), loaded.dtype).tensor.fill_(0.1)
    for line in sys.stdin:
        sequences, tokens, start = CASES[line.strip()]
        spans = [
            Span(rng.choices(range(loaded.shape.vocab_size), k=tokens), start, range(first, first + each))
            for first in range(0, sequences * each, each)
        ]
        began = time.perf_counter()
        loaded.decoder.logits(loaded.decoder.forward(FlatBatch.of(spans), cache)[-sequences:])
        print(time.perf_counter() - began, flush=True)


def start_worker(checkout, *job):
    environment = os.environ | {"PYTHONPATH": str(checkout / "engine")}
    command = [sys.executable, "-P", __file__, "--work", json.dumps(job)]
    return subprocess.Popen(
        command, env=environment, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
    )


def seconds(worker, case):
    print(case, file=worker.stdin, flush=True)
    return float(worker.stdout.readline())


def compare(ours, theirs, case, pairs):
    turns = [(ours, theirs)[:: -1 if turn % 2 else 1] for turn in range(pairs + 2)]
    times = [{worker: seconds(worker, case) for worker in turn} for turn in turns][2:]  # the first warm it up
    low, ratio, high = statistics.quantiles([each[theirs] / each[ours] for each in times], n=4)
    milliseconds = (
        f"{1000 * statistics.median(each[side] for each in times):.1f} ms" for side in (ours, theirs)
    )
    return f"{' | '.join(milliseconds)} | {ratio:.3f} ({low:.2f} to {high:.2f})", ratio >= TARGET


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("other", type=Path, help="the root of the other checkout")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--precisions", nargs="+", choices=PRECISIONS, default=list(PRECISIONS))
    parser.add_argument("--pairs", type=int, default=40)
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--seed", type=int, default=0)
    args, met = parser.parse_args(), True
    if not (args.other / "engine/setpoint_engine").is_dir():
        parser.error(f"{args.other} is not a checkout of Setpoint")
    print(f"| Precision | Step | Ours | Theirs | Ratio (quartiles) | Target {TARGET} |\n" + "|---" * 6 + "|")
    for precision in args.precisions:
        job = (args.model, precision, args.threads, args.seed)
        with start_worker(ROOT, *job) as ours, start_worker(args.other, *job) as theirs:
            for case in CASES:
                figures, is_met = compare(ours, theirs, case, args.pairs)
                print(f"| {precision} | {case} | {figures} | {'met' if is_met else 'MISSED'} |", flush=True)
                met &= is_met
    sys.exit(not met)


if __name__ == "__main__":
    work(*json.loads(sys.argv[2])) if sys.argv[1:2] == ["--work"] else main()
