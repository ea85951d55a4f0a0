"""What paging, chunked prefill and the prefix cache each buy."""

import argparse
import csv
import random
import statistics
import sys
import threading
import time
from itertools import pairwise
from pathlib import Path

from openai import OpenAI

from setpoint_engine.core.config import SchedulerConfig
from setpoint_engine.core.knobs import Knobs
from setpoint_engine.core.memory import MemoryPlan
from setpoint_engine.core.request import Request
from setpoint_engine.core.scheduler import Scheduler
from testkit import hardware
from testkit.processes import REAL_MODEL, running, wait_for


def kv_waste(trace):
    """The engine's scheduler on a trace's lengths, with no model: waste depends on lengths alone."""
    with trace.open(newline="") as file:
        rows = [(int(row["ContextTokens"]), int(row["GeneratedTokens"])) for row in csv.DictReader(file)]
    longest, block_size = 16384, 16
    memory = MemoryPlan(1 << 20, 0, 0, 0, 1, block_size)
    scheduler = Scheduler(SchedulerConfig(memory, longest, prefix_caching=False), Knobs())
    pending = (Request(index, [0] * prompt, output) for index, (prompt, output) in enumerate(rows))
    known = paged = reserved = 0
    while True:
        while scheduler.num_waiting < 64 and (request := next(pending, None)):
            scheduler.add(request)
        if not (plan := scheduler.schedule()).chunks:
            break
        known += sum(len(request.tokens) for request in scheduler.running)
        paged += scheduler.kv.pool.used * block_size
        reserved += len(scheduler.running) * longest
        scheduler.complete(plan, {chunk.request_id: 0 for chunk in plan.chunks})
    waste = 1 - known / paged
    print(f"KV waste over {len(rows)} requests: {waste:.2%} paged (target under 4%), ", end="")
    print(f"{1 - known / reserved:.1%} reserving {longest} tokens each", flush=True)
    return waste < 0.04


def connect(engine):
    return OpenAI(base_url=f"{engine.url}/v1", api_key="none", max_retries=0)


def stream(client, prompt, max_tokens):
    return client.completions.create(
        model=REAL_MODEL, prompt=prompt, max_tokens=max_tokens, stream=True, extra_body={"ignore_eos": True}
    )


def random_prompt(length):
    return random.choices(range(1000, 30000), k=length)


def worst_gap(client):
    """In four running streams, from before a 7,000-token prompt arrives until after its answer."""
    stamps, done = [[] for _ in range(4)], threading.Event()

    def follow(times):
        with stream(client, random_prompt(32), 4000) as chunks:
            for _ in chunks:
                times.append(time.perf_counter())
                if done.is_set():
                    return

    threads = [threading.Thread(target=follow, args=(times,)) for times in stamps]
    for thread in threads:
        thread.start()
    wait_for(lambda: all(len(times) > 10 for times in stamps), "the streams to run")
    list(stream(client, random_prompt(7000), 2))
    done.set()
    for thread in threads:
        thread.join()
    return max(later - earlier for times in stamps for earlier, later in pairwise(times))


def first_token_seconds(client, prompt):
    start = time.perf_counter()
    client.completions.create(model=REAL_MODEL, prompt=prompt, max_tokens=1)
    return time.perf_counter() - start


def chunking():
    with running("serve", REAL_MODEL) as engine:
        chunked = worst_gap(connect(engine))
    with running("serve", REAL_MODEL, "--no-enable-chunked-prefill") as engine:
        whole = worst_gap(connect(engine))
    print(f"Worst gap beside a 7,000-token prompt: {chunked:.2f} s chunked, {whole:.2f} s whole; ", end="")
    print(f"{whole / chunked:.1f} times smaller (target 5)", flush=True)
    return whole / chunked >= 5


def prefix_cache():
    with running("serve", REAL_MODEL) as engine:
        client = connect(engine)
        prefixes = [random_prompt(2000) for _ in range(3)]
        pairs = [
            [first_token_seconds(client, each + random_prompt(16)) for _ in range(2)] for each in prefixes
        ]
    cold, warm = (statistics.median(times) for times in zip(*pairs, strict=True))
    ratios = [first / second for first, second in pairs]
    print(
        f"First token after a 2,000-token prefix: {cold:.2f} s cold, {warm:.3f} s repeated; ",
        end="",
    )
    print(f"{cold / warm:.0f} times sooner (from {min(ratios):.0f} to {max(ratios):.0f}; target 10)")
    return cold / warm >= 10


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("trace", type=Path, help="path of AzureLLMInferenceTrace_conv.csv")
    trace = parser.parse_args().trace
    print(hardware.describe())
    sys.exit(not all([kv_waste(trace), chunking(), prefix_cache()]))


if __name__ == "__main__":
    main()
