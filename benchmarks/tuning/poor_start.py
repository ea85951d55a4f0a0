"""Runs the real model from bad knobs, and measures before and after from a client's side.

raise  From one sequence and a budget of 32, under steady arrivals that those knobs can't keep up with.
lower  From knobs so large that each long prompt stalls the running streams. On vLLM, those are its defaults.

Loads and targets are set from a first measurement, so that each case means the same on any machine.
"""

import argparse
import asyncio
import re
import statistics
import sys
import tempfile
import time
from contextlib import asynccontextmanager
from dataclasses import dataclass
from pathlib import Path

from benchmarks.tuning.picture import Moment, Period, draw
from setpoint_tuner.state import Phase
from testkit import hardware
from testkit.engines.vllm import vllm_spec
from testkit.processes import REAL_MODEL, eventually
from testkit.sites import site
from testkit.traffic import Traffic, p95, say

CALIBRATION_SECONDS, BEFORE_SECONDS, LONGEST_TUNING_SECONDS, AFTER_SECONDS = 12, 30, 600, 60


class Raise:
    knobs = {runtime: {"maxNumSeqs": 1, "maxNumBatchedTokens": 32} for runtime in ("setpoint", "vllm")}
    prompts, outputs = (8, 16), (32, 64)
    target, gain = "latency", 2.0

    def plan(self, alone):
        """2.3 times the requests that the starting knobs can serve, each within 10 times its time alone."""
        # By the token, since so few requests seldom have the mean length.
        pace = statistics.median(sample.latency / sample.output_tokens for sample in alone)
        seconds = pace * statistics.mean(self.outputs)
        return {"rate": 2.3 / seconds}, 10 * seconds

    def waits(self, samples):
        return [sample.latency for sample in samples]


class Lower:
    knobs = {"setpoint": {"maxNumSeqs": 64, "maxNumBatchedTokens": 8192, "chunkSize": 8192}, "vllm": {}}
    prompts, outputs = (300, 600), (8, 24)
    target, gain = "interTokenLatency", None

    def plan(self, alone):
        """Six clients, so that about a quarter of all gaps span a prompt. The target is a fifth of one."""
        return {"clients": 6}, statistics.mean(sample.stamps[0] - sample.sent for sample in alone) / 5

    def waits(self, samples):
        return [gap for sample in samples for gap in sample.gaps]


@dataclass
class Measured:
    p95: float
    tokens_per_second: float
    requests: int


class Run:
    def __init__(self, case, runtime, site, model):
        self.case, self.runtime, self.site, self.model = case, runtime, site, model
        self.periods, self.moments = [], []
        self.apply(mode="Disabled")

    def apply(self, *, mode, target=None):
        knobs = self.case.knobs[self.runtime]
        spec = (
            vllm_spec(self.model, spare_cores=self.site.cores_needed, **knobs)
            if self.runtime == "vllm"
            else {"model": self.model, "engine": knobs}
        )
        spec |= {
            "slo": {self.case.target: f"{target * 1000:.0f}ms"} if target else {},
            "tuning": {"mode": mode},
        }
        spec["gateway"] = {"shedding": "Never"}  # or the poor knobs' slowest requests would go unmeasured
        self.site.apply(spec | {"resources": {"requests": {"cpu": 2}}})

    async def measure(self, url):
        traffic = Traffic(url, self.case.prompts, self.case.outputs)
        say("Measuring one request at a time, to size the load and the target to this machine.")
        async with traffic.flowing(clients=1):
            await eventually(lambda: len(traffic.samples) > 1, "a first answer, which warms the engine up")
            await asyncio.sleep(CALIBRATION_SECONDS)
        load, target = self.case.plan(traffic.samples[1:])

        shape = f"{load['rate']:.1f} requests a second" if "rate" in load else f"{load['clients']} clients"
        say(
            f"Before: {shape} for {BEFORE_SECONDS} s with tuning off. "
            f"The target is p95 {self.case.target} {target:.2f} s."
        )
        self.apply(mode="Disabled", target=target)
        async with self.period("Tuning off", traffic, load):
            window = await self.wait(BEFORE_SECONDS)
        before = self.summarise(traffic, *window)

        say("Tuning on, under the same traffic.")
        self.apply(mode="Apply", target=target)
        async with self.period("Tuning on, under the same traffic", traffic, load):
            start = time.monotonic()
            while time.monotonic() - start < LONGEST_TUNING_SECONDS and not self.has_settled():
                await self.wait(1)
            tuning_seconds = time.monotonic() - start
            say(f"After: measuring for {AFTER_SECONDS} s.")
            window = await self.wait(AFTER_SECONDS)
            await self.wait(min(10, target))  # the last requests that count should end under load too
        failed = sum(sample.error is not None for sample in traffic.samples)
        return target, before, self.summarise(traffic, *window), tuning_seconds, failed

    @asynccontextmanager
    async def period(self, name, traffic, load):
        """Sends the load, and keeps what the picture needs."""
        start, self.moments = time.monotonic(), []
        async with traffic.flowing(**load):
            yield
            seconds = time.monotonic() - start
        requests = [(each.sent - start, each.latency) for each in traffic.samples if each.sent >= start]
        moments = [Moment(at - start, knobs, trial) for at, knobs, trial in self.moments]
        self.periods.append(Period(name, seconds, requests, moments))

    async def wait(self, seconds):
        """Notes the knobs in force meanwhile."""
        start = time.monotonic()
        while (now := time.monotonic()) < start + seconds:
            tuning = self.site.status().tuning
            trial = tuning.trial
            self.moments.append(
                (now, trial.knobs_in_force if trial else tuning.knobs, trial and trial.number)
            )
            await asyncio.sleep(min(1, start + seconds - now))
        return start, now

    def has_settled(self):
        status = self.site.status()
        return status.tuning.phase is Phase.SETTLED and status.condition("SLOMet").status == "True"

    def summarise(self, traffic, start, end):
        sent = [sample for sample in traffic.samples if start <= sample.sent < end]
        return Measured(p95(self.case.waits(sent)), traffic.tokens_per_second(start, end), len(sent))


def picture(run, target, before, after, trials):
    title = (
        f"p95 latency from {before.p95:.1f} s to {after.p95:.1f} s, "
        f"and from {before.tokens_per_second:.0f} to {after.tokens_per_second:.0f} tokens/s"
    )
    model = run.model.partition("/")[2]
    caption = f"Each dot is a request, at the time it was sent. {model} on {hardware.describe()}."
    results = {each.number: re.sub("(?<=.)(?=[A-Z])", " ", each.result).lower() for each in trials}
    return draw(run.periods, target=target, results=results, title=title, caption=caption)


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("case", choices=["raise", "lower"])
    parser.add_argument(
        "--picture", type=Path, metavar="FILE", help="draw a run of `raise` as an SVG or a PNG"
    )
    parser.add_argument("--model", default=REAL_MODEL)
    parser.add_argument("--runtime", choices=["setpoint", "vllm"], default="setpoint")
    parser.add_argument("--on", choices=["local", "cluster"], default="local", help="by `up` or by `kubectl`")
    args = parser.parse_args()
    if args.picture and not (args.case == "raise" and args.picture.parent.is_dir()):
        parser.error("--picture goes with `raise`, and needs a file in a folder that exists")
    case = Raise() if args.case == "raise" else Lower()

    with tempfile.TemporaryDirectory() as folder, site(args.on, Path(folder), echo=True) as where:
        run = Run(case, args.runtime, where, args.model)
        where.wait_until_ready()
        engines = where.engine_processes()
        target, before, after, seconds, failed = asyncio.run(run.measure(where.url))
        tuning, restarts = where.status().tuning, len(engines - where.engine_processes())

    gain = after.tokens_per_second / before.tokens_per_second
    print(f"\n{hardware.describe()}; {args.model}; runtime {args.runtime}, {args.on}")
    print(f"{'':8}{'p95 ' + case.target:>22}{'tokens/s':>10}{'requests':>10}")
    for name, measured in (("before", before), ("after", after)):
        print(f"{name:8}{measured.p95:>20.2f} s{measured.tokens_per_second:>10.1f}{measured.requests:>10}")
    print(f"{'target':8}{target:>20.2f} s")
    print(f"{gain:.2f} times the tokens/s, after {tuning.trials_run} trials and {seconds:.0f} s of tuning.")
    print(f"{failed} requests failed, and the engine restarted {restarts} times. Knobs: {tuning.knobs}")
    if args.picture:
        picture(run, target, before, after, tuning.trials).savefig(args.picture)
        print(f"Wrote {args.picture}.")
    met = before.p95 > target >= after.p95 and gain >= (case.gain or 0) and not (failed or restarts)
    met = met and seconds < LONGEST_TUNING_SECONDS
    if not met:
        print("This run missed its target.")
    sys.exit(not met)
