"""The twin against the real engine, at settings and loads that it was not fitted on.

In each round, each setting gets two saturating bursts and a Poisson load. The twin is fitted only on the
batches of `setpoint profile`, which run in slices between the measured runs. The machine's speed drifts,
so each run is predicted at the pace of the slices on either side of it.
"""

import argparse
import asyncio
import statistics
import sys
from collections import defaultdict
from dataclasses import dataclass, replace
from itertools import pairwise, product

from benchmarks.twin.live import p95s, run_real, run_twin
from setpoint_engine.core.knobs import Knobs
from setpoint_tuner.load.client import Client
from setpoint_tuner.load.run import Summary, open_session
from setpoint_tuner.mixes import SyntheticMix, between, one_of
from setpoint_tuner.profiles.measuring import Profiler
from setpoint_tuner.twin.fitting import Timings, slowness
from setpoint_tuner.workload import Workload
from testkit import hardware
from testkit.processes import ADMIN_TOKEN, REAL_MODEL, running

MIX = SyntheticMix(between(12, 100), one_of((0.8, between(6, 24)), (0.2, between(30, 70))))
SATURATED_REQUESTS, OPEN_REQUESTS = 60, 100
PROFILE_SECONDS, SLICE_SECONDS = 60, 3
CASES = [
    (Knobs(3, 48, 24), 0.5),
    (Knobs(12, 24, 24), 0.6),
    (Knobs(24, 200, 100), 0.55),
    (Knobs(48, 1500, 700), 0.7),
]
TARGETS = {"throughput": 0.05, "p95": 0.09}


@dataclass
class Run:
    knobs: Knobs
    workload: Workload
    summary: Summary


def profile_for(profiler, url, seconds):
    """Gives the steps of this slice."""

    async def run():
        async with open_session(ADMIN_TOKEN, patience=900) as session:
            client, end = await Client(session, url).adapted(), profiler.seconds + seconds
            while profiler.seconds < end:
                await profiler.measure_batch(client)

    first = len(profiler.steps)
    asyncio.run(run())
    return profiler.steps[first:]


def measure(rounds):
    """The profile, the runs, and the profile's steps before, between and after them."""
    profiler, runs, loads = Profiler(PROFILE_SECONDS), [], {}
    with running("serve", REAL_MODEL) as engine:
        slices = [profile_for(profiler, engine.url, SLICE_SECONDS)]

        def run(knobs, workload):
            runs.append(Run(knobs, workload, run_real(engine.url, workload, knobs)[0]))
            slices.append(profile_for(profiler, engine.url, SLICE_SECONDS))
            return runs[-1].summary

        for _, (index, (knobs, share)) in product(range(rounds), enumerate(CASES)):
            burst = replace(MIX.draw(SATURATED_REQUESTS, seed=index), clients=SATURATED_REQUESTS)
            speed, drawn = run(knobs, burst).tokens_per_second, MIX.draw(OPEN_REQUESTS, seed=10 + index)
            rate = share * speed * OPEN_REQUESTS / drawn.output_tokens
            run(knobs, loads.setdefault(knobs, drawn.at_rate(rate)))
            run(knobs, burst)
    return profiler.profile(REAL_MODEL, hardware.describe())[0], runs, slices


def compare(profile, runs, slices):
    predicted, measured = defaultdict(list), defaultdict(list)
    for run, (before, after) in zip(runs, pairwise(slices), strict=True):
        pace = profile.cost.slowed(slowness(profile.cost, Timings([*before, *after])))
        speed, waits = run_twin(profile.model_copy(update={"cost": pace}), run.workload, run.knobs)
        if run.workload.clients:
            twin, real = {"throughput": speed}, {"throughput": run.summary.tokens_per_second}
        else:
            twin, real = waits, p95s(run.summary)
        for name in real:
            predicted[run.knobs, name].append(twin[name])
            measured[run.knobs, name].append(real[name])
    return {key: statistics.mean(values) for key, values in predicted.items()}, measured


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    predicted, measured = compare(*measure(parser.parse_args().rounds))

    print(f"{hardware.describe()}; {REAL_MODEL}")
    errors, spreads = defaultdict(list), defaultdict(list)
    for (knobs, name), runs in measured.items():
        kind, real = "throughput" if name == "throughput" else "p95", statistics.mean(runs)
        errors[kind].append(abs(error := predicted[knobs, name] / real - 1))
        spreads[kind].append((max(runs) - min(runs)) / real)
        setting = f"{knobs.max_num_seqs}/{knobs.max_num_batched_tokens}/{knobs.chunk_size}"
        print(f"{setting:12}{name:18} twin {predicted[knobs, name]:<9.4g}{error:+7.1%}  real {runs}")
    for kind, target in TARGETS.items():
        print(
            f"{kind}: median error {statistics.median(errors[kind]):.1%} (target {target:.0%}), worst "
            f"{max(errors[kind]):.1%}; real runs differ by a median of {statistics.median(spreads[kind]):.1%}"
        )
    sys.exit(any(statistics.median(errors[kind]) > target for kind, target in TARGETS.items()))


if __name__ == "__main__":
    main()
