"""Estimates against real runs of vLLM, beside NVIDIA's aiconfigurator.

Each run is predicted by a fit that saw no run of its model on its GPU.
"""

import argparse
import json
import os
import subprocess
from collections import Counter, defaultdict
from dataclasses import asdict, replace
from itertools import product
from pathlib import Path

import numpy as np

from scripts.estimates.serving import MODELS, error_range, left_out, read_runs

TARGETS = (0.010, 0.0125, 0.015, 0.020, 0.025, 0.030, 0.040, 0.050)  # seconds between tokens
NEAR_THE_BEST = 0.9


def by_the_peer(python, data, runs):
    """None where it gives no estimate."""
    setups = [
        asdict(run.setup) | {"config": str((data / "configs" / MODELS[run.setup.model][0]).absolute())}
        for run in runs
    ]
    output = subprocess.run(
        [python, "-P", Path(__file__).with_name("aiconfigurator_worker.py")],
        input=json.dumps(setups),
        env=os.environ | {"HF_HUB_OFFLINE": "1", "DO_NOT_TRACK": "1"},
        stdout=subprocess.PIPE,
        text=True,
        check=True,
    ).stdout
    results = json.loads(output)
    for why, count in Counter(each["refused"][:60] for each in results if "refused" in each).items():
        print(f"aiconfigurator refused {count}: {why}")
    return [None if "refused" in got else replace(run, **got) for run, got in zip(runs, results, strict=True)]


def for_each_gpu_within(runs, target):
    """Tokens a second, along straight lines between the numbers of clients that were run."""
    runs = sorted(runs, key=lambda run: run.setup.clients)
    gaps = np.maximum.accumulate([run.between_tokens for run in runs])
    rates = np.maximum.accumulate([run.tokens_per_second / run.setup.ranks for run in runs])
    return float(np.interp(target, gaps, rates, left=0))


def picks(pairs):
    """For each case with a choice, what the size that is picked really gives, as a share of the best."""
    cases = defaultdict(lambda: defaultdict(list))
    for run, guess in pairs:
        cases[replace(run.setup, ranks=0, clients=0)][run.setup.ranks].append((run, guess))
    for by_size, target in product(cases.values(), TARGETS):
        real, guessed = (
            {
                size: for_each_gpu_within([pair[side] for pair in each], target)
                for size, each in by_size.items()
            }
            for side in (0, 1)
        )
        if sum(map(bool, real.values())) > 1:
            yield real[max(guessed, key=lambda size: (guessed[size], size))] / max(real.values())


def report(label, pairs):
    print(f"{label}: median error in throughput, and its upper quartile")
    groups = defaultdict(list)
    for run, guess in pairs:
        groups["mixtures of experts" if run.shard.model.expert_layers else "dense"].append((run, guess))
        groups[" " + " on ".join(run.group)].append((run, guess))
    for name, each in sorted(groups.items(), reverse=True):
        error = error_range(each)
        near = [share >= NEAR_THE_BEST for share in picks(each)]
        print(
            f"  {name}, {len(each)} runs: {error.median:.1%}, {error.upper_quartile:.1%}. The size picked is"
            f" within 10% of the best in {sum(near)} of {len(near)} cases."
        )


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.planning.accuracy", description=__doc__)
    parser.add_argument("data", type=Path, help="a folder with serving.csv and configs/")
    parser.add_argument("--peer", help="the Python of an environment that has aiconfigurator")
    args = parser.parse_args()
    runs = read_runs(args.data)
    ours = list(zip(runs, left_out(runs), strict=True))
    report("Setpoint", ours)
    if args.peer:
        theirs = by_the_peer(args.peer, args.data, runs)
        report("aiconfigurator", [pair for pair in zip(runs, theirs, strict=True) if pair[1]])
        report("Setpoint, on those runs", [pair for pair, guess in zip(ours, theirs, strict=True) if guess])


if __name__ == "__main__":
    main()
