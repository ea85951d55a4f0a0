"""What tuning is worth on a real engine, from its defaults: capacity at the SLO, as a client measures it.

The traffic is short chats with some long prompts. Both targets are multiples of what a lone client gets, so
that they mean the same on any machine. Once the tuner has settled, `setpoint bench --sweep` measures the
defaults, the tuned knobs and the best of the eight cells of vLLM's tuning script, in alternating rounds.
"""

import argparse
import asyncio
import json
import statistics
import subprocess
import sys
import tempfile
import time
from dataclasses import replace
from itertools import product
from pathlib import Path

from setpoint_tuner.mixes import SyntheticMix, between, one_of
from setpoint_tuner.offline.bench.client import Client
from setpoint_tuner.offline.bench.run import open_session, send_all, summarise
from setpoint_tuner.state import Phase
from setpoint_tuner.workload import Arrival, Workload
from testkit import hardware
from testkit.engines.vllm import vllm_spec
from testkit.processes import REAL_MODEL, SETPOINT, wait_for
from testkit.sites import site
from testkit.traffic import say, sending

LONGEST_PROMPT = 1000
MIX = SyntheticMix(one_of((0.85, between(16, 96)), (0.15, between(500, LONGEST_PROMPT))), between(16, 64))
FIRST_TOKEN_TIMES, GAP_TIMES = 5, 8  # a lone longest prompt's first token, and a lone stream's gap
LOAD = 0.5  # while tuning, of the rate at which the defaults clear a burst
FEWEST_REQUESTS, LONGEST_TUNING_SECONDS = 500, 600
SHARE_OF_GRID = 0.95
CELLS = [
    {"maxNumSeqs": seqs, "maxNumBatchedTokens": budget, "chunkSize": budget}
    for budget, seqs in product((512, 1024, 2048, 4096), (128, 256))
]


class Rig:
    def __init__(self, where, runtime, folder):
        self.where, self.runtime, self.folder, self.slo = where, runtime, folder, {}
        self.apply({}, "Disabled")
        where.wait_until_ready()

    def apply(self, knobs, mode):
        spec = (
            vllm_spec(REAL_MODEL, **knobs)
            if self.runtime == "vllm"
            else {"model": REAL_MODEL, "engine": knobs}
        )
        spec |= {"slo": self.slo, "tuning": {"mode": mode}, "gateway": {"shedding": "Never"}}
        self.where.apply(spec | {"resources": {"requests": {"cpu": 2}}})

    async def calibrate(self):
        """Sets the targets, and gives the rate of requests to tune under."""
        async with open_session(None, patience=900) as session:
            # Past the gateway, or the tuner would take this burst for part of the traffic.
            client = Client(session, *self.where.engine_urls())
            lone = await send_all(client, Workload([Arrival(0, LONGEST_PROMPT, 32)] * 6, clients=1))
            burst = summarise(await send_all(client, replace(MIX.draw(64), clients=64)))
        first_token = statistics.median(each.stamps[0] - each.sent for each in lone)
        gap = statistics.median(gap for each in lone for gap in each.gaps)
        limits = {"timeToFirstToken": FIRST_TOKEN_TIMES * first_token, "interTokenLatency": GAP_TIMES * gap}
        self.slo = {name: f"{1000 * seconds:.0f}ms" for name, seconds in limits.items()}
        return LOAD * burst.requests / burst.seconds

    async def tune(self, rate, seed):
        self.apply({}, "Apply")
        start = time.monotonic()
        async with sending(self.where.url, MIX, rate, seed) as samples:
            while time.monotonic() < start + LONGEST_TUNING_SECONDS:
                await asyncio.sleep(1)
                tuning = self.where.status().tuning
                if tuning.phase is Phase.SETTLED and len(samples) >= FEWEST_REQUESTS:
                    break
        say(f"{tuning.trials_run} trials in {time.monotonic() - start:.0f} s gave {tuning.knobs}")
        say(f"{summarise(samples).failed} of {len(samples)} requests failed.")
        say(f"By the twin: {tuning.gain or 'no gain'}.")
        return {
            knob.value: tuning.knobs[knob] for knob in tuning.knobs if knob.whole or self.runtime != "vllm"
        }

    def bench(self, knobs, seed, *flags):
        self.apply(knobs, "Disabled")
        wait_for(lambda: self.where.status().observed_generation == self.where.generation, "the knobs")
        trace = self.folder / "trace.jsonl"
        rows = (
            {
                "timestamp": each.arrival,
                "prompt_tokens": each.prompt_tokens,
                "output_tokens": each.output_tokens,
            }
            for each in MIX.draw(2000, seed=seed).requests
        )
        trace.write_text("\n".join(map(json.dumps, rows)))
        targets = [
            "--time-to-first-token",
            self.slo["timeToFirstToken"],
            "--inter-token-latency",
            self.slo["interTokenLatency"],
        ]
        command = [
            *SETPOINT,
            "bench",
            self.where.url,
            "--trace",
            trace,
            "--time-unit",
            "s",
            "--json",
            *targets,
            *flags,
        ]
        done = subprocess.run(list(map(str, command)), capture_output=True, text=True)
        assert done.stdout, done.stderr
        return json.loads(done.stdout)

    def sweep(self, name, knobs, rate, seed):
        found = self.bench(knobs, seed, "--sweep", "--rate", rate)
        say(f"{name}: {found['tokensPerSecond']:.0f} tokens/s within the SLO, in {len(found['runs'])} runs.")
        return found

    def best_cell(self, rate, seed):
        """Each is swept only if it holds at the lowest rate that the best so far missed."""
        best, found = CELLS[0], self.sweep(CELLS[0], CELLS[0], rate, seed)
        for cell in CELLS[1:]:
            bar = found["missedAt"] or found["requestsPerSecond"]
            if self.bench(cell, seed, "--rate", bar, "--requests", max(64, round(20 * bar)))["slo"]["met"]:
                swept = self.sweep(cell, cell, bar, seed)
                best, found = max((best, found), (cell, swept), key=lambda pair: pair[1]["tokensPerSecond"])
        return best


def spread(values, digits):
    middle, low, high = (
        f"{each:.{digits}f}" for each in (statistics.median(values), min(values), max(values))
    )
    return middle if len(values) == 1 else f"{middle} ({low} to {high})"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runtime", choices=["setpoint", "vllm"], default="setpoint")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--no-grid", action="store_true", help="compare with the defaults alone")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()

    with tempfile.TemporaryDirectory() as folder, site("local", Path(folder), echo=True) as where:
        rig = Rig(where, args.runtime, Path(folder))
        rate = asyncio.run(rig.calibrate())
        say(f"Tuning from the defaults, at {rate:.1f} requests a second, for p95 targets of {rig.slo}.")
        settings = {"defaults": {}, "tuned": asyncio.run(rig.tune(rate, 100 * args.seed))}
        say("Measuring capacity from a client's side. Each sweep takes a few minutes.")
        if not args.no_grid:
            settings["best cell"] = rig.best_cell(rate, 100 * args.seed + 1)
        found = {name: [] for name in settings}
        for index in range(args.rounds):
            for name in list(settings)[:: -1 if index % 2 else 1]:
                found[name].append(
                    rig.sweep(name, settings[name], rate, 100 * args.seed + 2 + index)["tokensPerSecond"]
                )

    print(f"\n{hardware.describe()}; {REAL_MODEL}; runtime {args.runtime}; p95 {rig.slo}")
    for name, values in found.items():
        print(f"{name:10} {spread(values, 0)} tokens/s within the SLO  {settings[name] or ''}")
    ratios = {
        name: [
            ours / theirs if theirs else float("inf")
            for ours, theirs in zip(found["tuned"], values, strict=True)
        ]
        for name, values in found.items()
        if name != "tuned"
    }
    for name, values in ratios.items():
        print(f"Tuned over {name}: {spread(values, 2)} times.")
    sys.exit("best cell" in ratios and statistics.median(ratios["best cell"]) < SHARE_OF_GRID)


if __name__ == "__main__":
    main()
