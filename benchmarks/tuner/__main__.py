"""The whole tuner on simulated deployments: what it finds in five live trials, and whether it is safe.

Capacities are shares of what a dense search finds. With several scenarios, --json prints a line for each.
"""

import argparse
import hashlib
import json
import statistics
import sys
from collections import Counter
from pathlib import Path

import yaml

from benchmarks.tuner.ablation import RULES, without
from benchmarks.tuner.runs import run, survey
from benchmarks.tuner.truth import Truth
from setpoint_engine.core.errors import SettingError
from testkit.scenarios.tuner import Scenario


def measure(path, scenario, args):
    truth = Truth(scenario)
    found = survey(truth, args.cache and args.cache / hashlib.sha256(path.read_bytes()).hexdigest())
    if not (best := found.best).capacity:
        sys.exit(f"{path}: no setting meets this SLO at any load, so there is nothing to take a share of")
    return {
        "scenario": path.stem,
        "simulated": True,
        "best": {"knobs": best.knobs.by_name(), "tokensPerSecond": best.capacity},
        "start": 1.0 if args.idle else found.start.capacity / best.capacity,
        "grid": found.grid.capacity / best.capacity,
        "runs": [run(truth, best if args.idle else found.start, best, seed) for seed in args.seeds],
    }


def describe(result):
    runs = (
        f"{each['share']:.1%} in {each['trials']} trials{'' if each['met'] else ' (SLO missed)'}"
        for each in result["runs"]
    )
    others = f"start {result['start']:.1%}, grid {result['grid']:.1%}"
    return f"{result['scenario']}: {others}, tuner {', '.join(runs)}"


def summarise(results):
    runs = [each | {"start": result["start"]} for result in results for each in result["runs"]]
    if not runs:
        return "No seeds were run."
    held = [each for each in runs if each["heldAtStart"]]
    trials = [trial for each in runs for trial in each["history"]]
    close = sum(bool(each["true"]) and abs(each["announced"] / each["true"] - 1) <= 0.25 for each in trials)
    ranges = [each for run in runs for each in run["ranges"]]
    held_by_kind = Counter(each["of"] for each in ranges if each["low"] <= each["true"] <= each["high"])
    kinds = (
        f"{kind} {held_by_kind[kind]} of {n}" for kind, n in Counter(each["of"] for each in ranges).items()
    )
    start, grid = (statistics.fmean(result[name] for result in results) for name in ("start", "grid"))
    return (
        f"Simulated. Of the dense search's capacity, on average: start {start:.1%}, grid {grid:.1%}, "
        f"tuner {statistics.fmean(each['share'] for each in runs):.1%}.\n"
        f"Of {len(runs)} runs, {sum(each['promotions'] > 0 for each in runs)} promoted, and "
        f"{sum(each['share'] < 0.98 * each['start'] for each in runs)} ended over 2% below their start.\n"
        f"Of {len(held)} that began within the SLO, {sum(each['met'] for each in held)} kept to it.\n"
        f"The announced gain was within 25% of the true one in {close} of {len(trials)} trials.\n"
        f"{held_by_kind.total()} of {len(ranges)} stated 95% ranges held the truth: {', '.join(kinds)}.\n"
        f"The slowest search took {max(each['slowestSearchSeconds'] for each in runs)} s of processor time."
    )


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.tuner", description=__doc__)
    parser.add_argument("scenarios", nargs="+", type=Path, metavar="SCENARIO")
    parser.add_argument("--seeds", type=int, nargs="*", default=[1])
    parser.add_argument("--json", action="store_true")
    parser.add_argument("--idle", action="store_true", help="start from the best knobs, with nothing to gain")
    parser.add_argument("--cache", type=Path, help="a folder that keeps dense searches between runs")
    parser.add_argument("--without", choices=RULES, help="an ablation: leave this out of the tuner")
    args = parser.parse_args()

    scenarios, results = {}, []
    for path in args.scenarios:
        try:
            scenarios[path] = Scenario.read(path)
        except (OSError, ValueError, SettingError, yaml.YAMLError) as error:
            sys.exit(f"{path}: {error}")
    for path, scenario in scenarios.items():
        with without(args.without):
            results.append(measure(path, scenario, args))
        print(json.dumps(results[-1]) if args.json else describe(results[-1]), flush=True)
    if not args.json:
        print(summarise(results))


if __name__ == "__main__":
    main()
