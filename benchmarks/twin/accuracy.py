"""The twin against the real engine, at settings and loads that it was not fitted on.

Each round runs `setpoint profile`. Each setting gets a saturating burst just before it and another just
after, so that a drift in the machine's speed cancels, and then a Poisson load.
"""

import argparse
import statistics
import subprocess
import sys
import tempfile
from collections import defaultdict
from dataclasses import replace
from pathlib import Path

from benchmarks import hardware
from benchmarks.twin.live import p95s, run_real, run_twin
from setpoint_engine.core.knobs import Knobs
from setpoint_tuner.mixes import SyntheticMix, between, one_of
from setpoint_tuner.profiles import load_profile
from tests.support.processes import REAL_MODEL, SETPOINT, running

MIX = SyntheticMix(between(12, 100), one_of((0.8, between(6, 24)), (0.2, between(30, 70))))
SATURATED_REQUESTS, OPEN_REQUESTS = 60, 100
CASES = [
    (Knobs(3, 48, 24), 0.5),
    (Knobs(12, 24, 24), 0.6),
    (Knobs(24, 200, 100), 0.55),
    (Knobs(48, 1500, 700), 0.7),
]
TARGETS = {"throughput": 0.05, "p95": 0.09}


def fresh_profile():
    with tempfile.TemporaryDirectory() as folder:
        subprocess.run([*SETPOINT, "profile", REAL_MODEL, "-o", Path(folder) / "profile.json"], check=True)
        return load_profile(Path(folder) / "profile.json")


def measure(rounds):
    predicted, measured, rates = defaultdict(list), defaultdict(list), {}
    bursts = {
        knobs: replace(MIX.draw(SATURATED_REQUESTS, seed=index), clients=SATURATED_REQUESTS)
        for index, (knobs, _) in enumerate(CASES)
    }
    with running("serve", REAL_MODEL) as engine:

        def saturate(settings):
            for knobs in settings:
                summary, _ = run_real(engine.url, bursts[knobs], knobs)
                measured[knobs, "throughput"].append(summary.tokens_per_second)

        for _ in range(rounds):
            saturate(bursts)
            profile = fresh_profile()
            saturate(reversed(bursts))
            for index, (knobs, share) in enumerate(CASES):
                speed, _ = run_twin(profile, bursts[knobs], knobs)
                predicted[knobs, "throughput"].append(speed)
                drawn = MIX.draw(OPEN_REQUESTS, seed=10 + index)
                rate = rates.setdefault(knobs, share * speed * OPEN_REQUESTS / drawn.output_tokens)
                for name, value in run_twin(profile, drawn.at_rate(rate), knobs)[1].items():
                    predicted[knobs, name].append(value)
                for name, value in p95s(run_real(engine.url, drawn.at_rate(rate), knobs)[0]).items():
                    measured[knobs, name].append(value)
    return {key: statistics.mean(values) for key, values in predicted.items()}, measured


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=2)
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
