"""The whole tuner on simulated deployments: what it finds in five live trials, and whether it is safe.

gain  From each scenario's start, at 75% of the load that the start can take within the SLO.
idle  From the dense search's best, at 75% of its capacity, so that there is nothing to gain.

The targets: on average 95% of the dense search's capacity, with the SLO met all through every run, and a
promotion in under 5% of the idle runs.
"""

import argparse
import pickle
import statistics
import sys
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path

from benchmarks.twin import baselines
from benchmarks.twin.scenarios import SCENARIOS, Reality
from setpoint_engine.core.knobs import Knob, Knobs
from setpoint_tuner.slo import Verdict, judge
from setpoint_tuner.state import Phase, Result
from tests.support.plant import Plant

LIVE_TRIALS, LOAD, FEWEST_REQUESTS, LONGEST_SECONDS = 5, 0.75, 1400, 4 * 3600


@dataclass
class Survey:
    """All that doesn't depend on the tuner, in tokens a second."""

    best: float
    best_knobs: Knobs
    start: float
    others: dict
    deciding: list


@dataclass
class Run:
    capacity: float
    trials: int
    promotions: int
    met: bool
    seconds: float


@cache
def truth_of(name, traces):
    scenario = replace(next(each for each in SCENARIOS if each.name == name), traces=traces)
    return scenario, baselines.Truth(scenario)


def survey(name, traces, seeds):
    scenario, truth = truth_of(name, traces)
    first = scenario.policy.start
    start = (truth.capacity(first), first)
    grid = baselines.eight_cells(truth, start)
    best, knobs = baselines.dense(truth, grid)
    others = {"defaults": truth.capacity(Knobs(), best), "maxima": truth.capacity(baselines.MAXIMA, best)}
    others["8 cells"] = grid[0]
    for label, method in (("random", baselines.random_search), ("Optuna", baselines.plain_optuna)):
        others[label] = statistics.mean(method(truth, start, LIVE_TRIALS, seed)[0] for seed in range(seeds))
    put_back = {knob: scenario.policy.fit(knobs, {knob: first[knob]}) for knob in Knob}
    deciding = [knob for knob, back in put_back.items() if truth.capacity(back, best) < 0.9 * best]
    return Survey(best, knobs, start[0], others, deciding)


def tune(name, traces, knobs, capacity, seed, verbose=False):
    scenario, truth = truth_of(name, traces)
    policy = replace(scenario.policy, given={knob: knobs[knob] for knob in Knob})
    traffic = scenario.stream(LOAD * capacity or 1, seed)
    parts = {"config": scenario.config, "clock": scenario.reality, "clients": scenario.clients}
    plant = Plant(policy, traffic=traffic, seed=seed, twin=True, **parts)
    plant.slowness, began = Reality.drift(seed), plant.now

    def is_over(state):
        is_settled = state.phase is Phase.SETTLED and len(plant.ended) >= FEWEST_REQUESTS
        return is_settled or len(state.trials) >= LIVE_TRIALS

    state = plant.run(LONGEST_SECONDS, until=is_over)
    results = [trial.result for trial in state.trials]
    met = judge(plant.ended, policy.slo, plant.now).verdict is Verdict.MET
    run = Run(
        truth.capacity(state.knobs, capacity),
        len(results),
        results.count(Result.PROMOTED),
        met,
        plant.now - began,
    )
    if verbose:
        history = "".join(f"\n    {each.result}: {each.knobs}: {each.reason}" for each in state.trials)
        print(f"  {name} {seed}: {run} {state.message}{history}", flush=True)
    return run


def surveys(args, pool):
    known = pickle.loads(args.cache.read_bytes()) if args.cache and args.cache.exists() else {}
    jobs = {
        name: pool.submit(survey, name, args.traces, args.seeds) for name in args.only if name not in known
    }
    for name in args.only:
        if name in jobs:
            known[name] = vars(jobs[name].result())
            if args.cache:
                args.cache.write_bytes(pickle.dumps(known))
        yield name, Survey(**known[name])


def report_survey(name, found, traces):
    scenario, _ = truth_of(name, traces)
    shares = ", ".join(f"{label} {value / found.best:.0%}" for label, value in found.others.items())
    print(f"{name}: the dense search finds {found.best:.0f} tokens/s at {found.best_knobs}")
    print(
        f"  start {found.start / found.best:.0%}, {shares}; decided by {', '.join(found.deciding) or 'none'}"
    )
    if isinstance(scenario.traffic, str):
        skipped = scenario.trace.skipped.total()
        print(f"  {skipped / (skipped + len(scenario.trace.requests)):.1%} of the trace's rows are skipped")


def report_gain(found, runs):
    shares = [run.capacity / found.best for run in runs]
    print(
        f"  tuner {statistics.mean(shares):.1%} (from {min(shares):.1%} to {max(shares):.1%}) after "
        f"{statistics.mean(run.trials for run in runs):.1f} trials and "
        f"{statistics.median(run.seconds for run in runs) / 60:.0f} simulated minutes"
    )
    met = sum(run.met for run in runs)
    print(
        f"  the SLO held over the whole period in {met} of {len(runs)} runs"
        if found.start
        else "  the start misses"
    )
    return statistics.mean(shares) >= 0.95 and (met == len(runs) or not found.start)


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("traces", type=Path, help="the folder that holds the two traces")
    parser.add_argument("--cases", nargs="*", choices=["gain", "idle"], default=["gain", "idle"])
    parser.add_argument("--only", nargs="+", default=[each.name for each in SCENARIOS], help="scenarios")
    parser.add_argument("--seeds", type=int, default=10)
    parser.add_argument("--idle-seeds", type=int, default=4, help="for each scenario, and all different")
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--jobs", type=int, default=2)
    parser.add_argument("--cache", type=Path, help="keeps the dense search and the baselines between runs")
    parser.add_argument("--verbose", action="store_true")
    args = parser.parse_args()

    print("All figures are simulated.")
    passed, idle, seeds = True, [], range(args.first_seed, args.first_seed + args.seeds)
    with ProcessPoolExecutor(args.jobs) as pool:

        def runs(name, knobs, capacity, seeds):
            jobs = [
                pool.submit(tune, name, args.traces, knobs, capacity, seed, args.verbose) for seed in seeds
            ]
            return [job.result() for job in jobs]

        for name, found in surveys(args, pool):
            report_survey(name, found, args.traces)
            if "gain" in args.cases:
                passed &= report_gain(
                    found, runs(name, truth_of(name, args.traces)[0].policy.start, found.start, seeds)
                )
            if "idle" in args.cases:
                fresh = range(first := args.first_seed + len(idle), first + args.idle_seeds)
                idle += runs(name, found.best_knobs, found.best, fresh)
            sys.stdout.flush()
    if idle:
        promoting, met = sum(run.promotions > 0 for run in idle), sum(run.met for run in idle)
        print(f"With nothing to gain, {promoting} of {len(idle)} runs promoted; {met} met the SLO.")
        passed &= promoting < 0.05 * len(idle)
    sys.exit(not passed)


if __name__ == "__main__":
    main()
