"""The twin against the real engine, at settings and loads that it was not fitted on.

In each round, each setting gets two saturating bursts and a Poisson load. The twin is fitted only on the
batches of `setpoint profile`, a minute of them a round. They run in slices between the measured runs, so
that a drift in the machine's speed falls on both.
"""

import argparse
import asyncio
import statistics
import sys
from collections import defaultdict
from dataclasses import replace
from itertools import count

from benchmarks import hardware
from benchmarks.twin.live import p95s, run_real, run_twin
from setpoint_engine.core.knobs import Knobs
from setpoint_tuner.bench.client import Client
from setpoint_tuner.bench.run import open_session
from setpoint_tuner.mixes import SyntheticMix, between, one_of
from setpoint_tuner.profiles.measuring import Profiler
from tests.support.processes import ADMIN_TOKEN, REAL_MODEL, running

MIX = SyntheticMix(between(12, 100), one_of((0.8, between(6, 24)), (0.2, between(30, 70))))
SATURATED_REQUESTS, OPEN_REQUESTS = 60, 100
PROFILE_SECONDS = 60
CASES = [
    (Knobs(3, 48, 24), 0.5),
    (Knobs(12, 24, 24), 0.6),
    (Knobs(24, 200, 100), 0.55),
    (Knobs(48, 1500, 700), 0.7),
]
TARGETS = {"throughput": 0.05, "p95": 0.09}


def profile_until(profiler, url, seconds):
    async def run():
        async with open_session(ADMIN_TOKEN, patience=900) as session:
            client = await Client(session, url).adapted()
            while profiler.seconds < seconds:
                await profiler.measure_batch(client)

    asyncio.run(run())


def measure(rounds):
    profiler, measured, loads = Profiler(PROFILE_SECONDS), defaultdict(list), {}
    bursts = {
        knobs: replace(MIX.draw(SATURATED_REQUESTS, seed=index), clients=SATURATED_REQUESTS)
        for index, (knobs, _) in enumerate(CASES)
    }
    slices = (index * PROFILE_SECONDS / (3 * len(CASES)) for index in count(1))
    with running("serve", REAL_MODEL) as engine:

        def run(workload, knobs):
            profile_until(profiler, engine.url, next(slices))
            return run_real(engine.url, workload, knobs)[0]

        def saturate():
            for knobs, burst in bursts.items():
                measured[knobs, "throughput"].append(run(burst, knobs).tokens_per_second)

        for _ in range(rounds):
            saturate()
            for index, (knobs, share) in enumerate(CASES):
                drawn = MIX.draw(OPEN_REQUESTS, seed=10 + index)
                rate = share * measured[knobs, "throughput"][0] * OPEN_REQUESTS / drawn.output_tokens
                loads[knobs] = drawn.at_rate(rate)
                for name, value in p95s(run(loads[knobs], knobs)).items():
                    measured[knobs, name].append(value)
            saturate()

    profile, _ = profiler.profile(REAL_MODEL, hardware.describe())
    predicted = {(knobs, "throughput"): run_twin(profile, bursts[knobs], knobs)[0] for knobs in bursts}
    for knobs, load in loads.items():
        predicted |= {(knobs, name): value for name, value in run_twin(profile, load, knobs)[1].items()}
    print(profile.cost)
    return predicted, measured


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    predicted, measured = measure(parser.parse_args().rounds)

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
