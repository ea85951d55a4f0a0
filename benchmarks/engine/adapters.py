"""What eight LoRA adapters in use at once cost on the `chat` workload, against the base model.

PEFT writes them, at rank 16 on every projection, and requests take them in turn. One engine runs both
sides, in alternating order, and is stepped directly: HTTP would cost both alike, and so flatter the ratio.
"""

import argparse
import random
import statistics
import sys
import tempfile
import time

from benchmarks.speed import workloads
from setpoint_engine.model.loading.adapters import read_adapter
from setpoint_engine.model.memory.host import read_host_limits
from testkit import hardware
from testkit.engines.checkpoints import write_adapter
from testkit.engines.serving import make_engine, run_until_idle, submit
from testkit.processes import REAL_MODEL

ADAPTERS, RANK, TARGET = 8, 16, 0.8


def attach_adapters(engine, model, seed):
    for index in range(ADAPTERS):
        with tempfile.TemporaryDirectory() as folder:
            write_adapter(folder, model, seed=seed + index, r=RANK, lora_alpha=1)
            engine.steps.runner.attach(adapter := read_adapter(engine.model, folder))
        yield adapter.id


def tokens_per_second(engine, lengths, adapter_ids, rng):
    for index, (prompt, answer) in enumerate(lengths):
        (generation,) = submit(engine, prompt=rng.choices(range(1000, 30000), k=prompt), max_tokens=answer)
        generation.request.adapter = adapter_ids[index % len(adapter_ids)]
    start = time.perf_counter()
    run_until_idle(engine)
    return sum(answer for _, answer in lengths) / (time.perf_counter() - start)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=REAL_MODEL)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--scale", type=float, default=1.0, help="multiplies the number of requests")
    parser.add_argument("--threads", type=int, default=read_host_limits().threads)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    print(hardware.describe(args.threads), flush=True)

    engine = make_engine(args.model, device="cpu", dtype="bfloat16", threads=args.threads)
    sides = {"base": [0], "adapters": list(attach_adapters(engine, args.model, args.seed))}
    lengths, rng = workloads.lengths("chat", args.scale), random.Random(args.seed)
    tokens_per_second(engine, [(prompt, 2) for prompt, _ in lengths], [0], rng)  # touches the KV's pages
    ratios = []
    for turn in range(args.rounds):
        order = list(sides)[:: -1 if turn % 2 else 1]
        speeds = {name: tokens_per_second(engine, lengths, sides[name], rng) for name in order}
        ratios.append(speeds["adapters"] / speeds["base"])
        print(f"  base {speeds['base']:.1f} tokens/s, adapters {speeds['adapters']:.1f}", flush=True)
    ratio = statistics.median(ratios)
    spread = f"{min(ratios):.2f} to {max(ratios):.2f}"
    print(
        f"{ADAPTERS} adapters of rank {RANK} keep {ratio:.2f} of the throughput ({spread}; target {TARGET})"
    )
    sys.exit(ratio < TARGET)


if __name__ == "__main__":
    main()
