"""What the engine costs beside its arithmetic: time to start, memory, and Python's share of a step."""

import argparse
import gc
import logging
import random
import re
import statistics
import sys
import threading
import time
from pathlib import Path

from benchmarks.speed.contestants import folder_of
from testkit import hardware
from testkit.engines.serving import Http, make_engine, serving, submit
from testkit.processes import ADMIN_TOKEN, REAL_MODEL, running, wait_for

RUNNING = 64
PATIENCE = 600


def request(prompt_tokens, max_tokens):
    prompt = random.choices(range(1000, 30000), k=prompt_tokens)
    return {"prompt": prompt, "max_tokens": max_tokens, "temperature": 0, "ignore_eos": True}


class KernelClock:
    """The CPU time that the stepping thread has spent in the decoder."""

    def __init__(self, decoder):
        self.seconds = 0.0
        decoder.forward, decoder.logits = self._timed(decoder.forward), self._timed(decoder.logits)

    def _timed(self, call):
        def timed(*arguments):
            start = time.thread_time()
            result = call(*arguments)
            self.seconds += time.thread_time() - start
            return result

        return timed


def peak_bytes(pid):
    return int(re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())[1]) << 10


def start_and_memory(model):
    weights = sum(path.stat().st_size for path in folder_of(model).glob("*.safetensors"))
    start = time.monotonic()
    with running("serve", model, "--device", "cpu") as engine:
        ready, http = time.monotonic() - start, Http(engine.url)
        # Enough prompt to fill the token budget, and no request ends before the last has its blocks.
        for connection in [http.send("POST", "/v1/completions", request(40, 16)) for _ in range(RUNNING)]:
            connection.sock.settimeout(PATIENCE)
            assert connection.getresponse().status == 200
        report = http.call("GET", "/admin/records", token=ADMIN_TOKEN).json
        blocks = (
            max(step["blocks"] for step in report["steps"]) * report["config"]["memory"]["bytes_per_block"]
        )
        beyond = (peak_bytes(engine.process.pid) - weights - blocks) / 1e6
    print(f"Ready in {ready:.1f} s (target 10)")
    print(
        f"Peak memory beyond the weights and the KV blocks in use: {beyond:.0f} MB (target under 600)",
        flush=True,
    )
    return [ready <= 10, beyond < 600]


def share_outside_the_kernels(model, steps):
    """HTTP runs beside the kernels, but all its time is counted as if the step had waited for it."""
    with serving(model, device="cpu", served_model_names=(model,)) as server:
        loop, kernels = server.engine.steps, KernelClock(server.engine.model.decoder)
        gc.freeze()  # as `setpoint serve` does
        # Nobody reads these streams, so that no client competes. The sockets' buffers hold them.
        streams = [
            server.send("POST", "/v1/completions", request(8, 2 * steps) | {"stream": True})
            for _ in range(RUNNING)
        ]
        threads = [
            each for each in threading.enumerate() if each.name == "step-loop" or each is server.thread
        ]

        def reading():
            busy = sum(time.clock_gettime(time.pthread_getcpuclockid(each.ident)) for each in threads)
            return busy - kernels.seconds, time.perf_counter(), loop.turns

        def turn_and_read():
            results = turn()
            if results.step and results.step.decodes == RUNNING:
                readings.append(reading())
            return results

        readings, turn, loop.turn = [], loop.turn, turn_and_read
        wait_for(lambda: len(readings) > steps, "the steps", seconds=PATIENCE, every=0.5)
        for stream in streams:
            stream.close()
        wait_for(lambda: not loop.scheduler.running, "the hang-ups to be noticed", seconds=PATIENCE)
    outside, seconds, turns = (b - a for a, b in zip(readings[0], readings[steps], strict=True))
    print(f"Scheduling, sampling, detokenising and HTTP at {RUNNING} running: ", end="")
    print(f"{1000 * outside / turns:.1f} ms of a step's {1000 * seconds / turns:.0f}, ", end="")
    print(f"{outside / seconds:.1%} (target under 10%)", flush=True)
    return outside / seconds < 0.1


def cost_of_waiting(model, steps):
    """Two engines take turns, so that a drift in the machine's speed reaches both."""
    engines = {waiting: make_engine(model, device="cpu", seqs=8) for waiting in (400, 4000)}
    clocks, costs = (
        {key: KernelClock(each.model.decoder) for key, each in engines.items()},
        {400: [], 4000: []},
    )
    for waiting, engine in engines.items():
        for _ in range(8 + waiting):
            submit(engine, **request(8, 2 * steps))
        engine.steps.turn()
    for _ in range(steps):
        for waiting, engine in engines.items():
            start = time.thread_time() - clocks[waiting].seconds
            assert engine.steps.turn().step.waiting == waiting
            costs[waiting].append(time.thread_time() - clocks[waiting].seconds - start)
    few, many = (1000 * statistics.median(each) for each in costs.values())
    print(
        f"A step's time outside the kernels: {few:.2f} ms with 400 waiting, {many:.2f} ms with 4,000; ",
        end="",
    )
    print(f"{many / few:.2f} times (target 1, with 0.1 for noise)")
    return many / few <= 1.1


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=REAL_MODEL)
    parser.add_argument("--steps", type=int, default=50, choices=range(10, 101), metavar="N", help="to time")
    args = parser.parse_args()
    logging.getLogger("uvicorn.error").disabled = True  # it complains of being stopped at once
    print(f"{hardware.describe()}; {args.model}")
    met = [
        *start_and_memory(args.model),
        share_outside_the_kernels(args.model, args.steps),
        cost_of_waiting(args.model, args.steps),
    ]
    sys.exit(not all(met))


if __name__ == "__main__":
    main()
