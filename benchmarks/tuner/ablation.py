"""What each part of the search adds: `python -m benchmarks.tuner.ablation SCENARIO...`.

One search runs from each scenario's start, on costs fitted to steps of every size and with no trust region,
so that nothing makes up for the part that is left out. `benchmarks.tuner --without` leaves out other rules.
"""

import argparse
import hashlib
import math
import statistics
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from itertools import product
from pathlib import Path
from unittest.mock import patch

import optuna

from benchmarks.tuner.runs import survey
from benchmarks.tuner.truth import Truth
from setpoint_tuner.deciding import search
from setpoint_tuner.twin import fitting, worlds
from setpoint_tuner.twin.cost import Shape
from setpoint_tuner.twin.traffic import Traffic
from testkit.scenarios.tuner import Scenario

_AT_RANDOM = (optuna.samplers, "TPESampler", optuna.samplers.RandomSampler)
_NO_PRUNING = (optuna.pruners, "SuccessiveHalvingPruner", lambda **_: optuna.pruners.NopPruner())
_ANY_WORK = (search, "_WORK_FOR_A_SETTING", math.inf)  # or fewer settings would be tried
_NO_SEEDS = (search, "_seeds", lambda _: ())
PARTS = {
    "nothing": [],
    "optuna": [_AT_RANDOM, _NO_PRUNING, _ANY_WORK],
    "seeds": [_NO_SEEDS],
    "optuna-and-seeds": [_AT_RANDOM, _NO_PRUNING, _ANY_WORK, _NO_SEEDS],
}
RULES = {
    "drift": [(worlds, "_MOST_DRIFT", 0)],
    "extrapolation": [(fitting, "_USUAL_BEND", 0)],
    "tiles": [(worlds, "tile_chances", lambda *_: [tile == 1 for tile in fitting.TILES])],
    "trust-region": [(search, "_REACH", 1e3)],
    "low-quantile": [(search, "_QUANTILE", 0.5)],
}


@contextmanager
def without(name):
    with ExitStack() as stack:
        for replacement in (PARTS | RULES).get(name, ()):
            stack.enter_context(patch.object(*replacement))
        yield


def fitted_costs(scenario):
    """The twin's own model, which replays far faster than the stand-in."""
    prompt = statistics.fmean(each.prompt_tokens for each in scenario.sample(0).requests)
    stand_in, timings = scenario.stand_in, []
    for decodes, tiles in product((4, 8, 16, 32, 64, 128), (0, *(2**power for power in range(15)))):
        prefill = max(0, tiles * stand_in.tile - decodes)
        shape = Shape(prefill, decodes, decodes + 1, prefill * min(prefill, prompt) / 2, decodes * prompt)
        if prefill <= scenario.policy.capacity.max_num_batched_tokens:
            timings.append(fitting.Timing(shape, stand_in.seconds(*shape), count=60))
    return replace(fitting.fit(timings, tile=stand_in.tile), noise=stand_in.noise)


def share_found(truth, best, seed):
    scenario, policy, costs = truth.scenario, truth.scenario.policy, fitted_costs(truth.scenario)
    speed = worlds.Speed(drift=scenario.reality.drift / math.sqrt(2))
    drawn = [
        worlds.World(
            scenario.config,
            costs.slowed(slowness),
            Traffic.of(scenario.sample(100 * seed + index)),
            policy.slo,
        )
        for index, slowness in enumerate(speed.spread(search.WORLDS))
    ]
    region = search.region_within(policy.start, policy, 1e3)
    found = search.search(search.Problem(drawn, policy, policy.start, region), seed=seed)
    return truth.score(found, best).capacity / best.capacity


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.tuner.ablation", description=__doc__)
    parser.add_argument("scenarios", nargs="+", type=Path, metavar="SCENARIO")
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--cache", type=Path, help="a folder that keeps dense searches between runs")
    args = parser.parse_args()
    shares = {name: [] for name in PARTS}
    for path in args.scenarios:
        truth = Truth(Scenario.read(path))
        best = survey(truth, args.cache and args.cache / hashlib.sha256(path.read_bytes()).hexdigest()).best
        for name, found in shares.items():
            with without(name):
                found.append(share_found(truth, best, args.seed))
        print(path.stem, *(f"{found[-1]:.1%}" for found in shares.values()), flush=True)
    leads = [ours - theirs for ours, theirs in zip(shares["nothing"], shares["optuna"], strict=True)]
    wins, losses = sum(each > 0.005 for each in leads), sum(each < -0.005 for each in leads)
    print(
        f"Optuna led as many random settings by over half a point {wins} times, and trailed {losses} times."
    )
    for name, found in shares.items():
        print(f"Simulated, without {name}: mean {statistics.fmean(found):.1%}, worst {min(found):.1%}")


if __name__ == "__main__":
    main()
