"""How well the twin predicts capacity from a few requests at a light load, with an estimate and without.

Simulated: steps take the times in tables that were measured on two cards. The estimate knows only those
cards' rated figures, and none of their timings.
"""

import argparse
from itertools import product
from statistics import median

from setpoint_engine.core.knobs import Knobs
from setpoint_tuner.estimating.architecture import Architecture
from setpoint_tuner.estimating.gpus import Rated, described
from setpoint_tuner.estimating.profile import fitted
from setpoint_tuner.estimating.shard import Shard
from setpoint_tuner.estimating.steps import cost_of
from setpoint_tuner.twin.calibration import Calibration
from setpoint_tuner.twin.capacity import capacity
from setpoint_tuner.twin.replay import Replayer
from setpoint_tuner.twin.worlds import resampled_costs
from testkit.scenarios.models import CONFIGS
from testkit.scenarios.tuner import Scenario
from testkit.simulation.plant import Plant

CARDS = {  # GiB, GB/s and dense 16-bit teraflops, from NVIDIA's data sheets
    "llama3.1-8b-rtx4090": (24, 1008, 165),
    "llama3.1-8b-rtxpro6000": (96, 1792, 504),
}
MIXES = {
    "long prompts": {
        "prompt": [[0.7, 100, 1200], [0.3, 1200, 4000]],
        "output": [[0.5, 30, 120], [0.5, 200, 450]],
    },
    "short prompts": {"prompt": [[1.0, 20, 200]], "output": [[1.0, 100, 600]]},
}
KNOBS, LOAD, REQUESTS, WORLDS = Knobs(256, 2048, 2048), 0.1, (10, 120), 9


def estimate_for(memory, bandwidth, teraflops):
    rated = Rated(
        name="card", memoryGiB=memory, memoryGBPerSecond=bandwidth, teraflops={"bfloat16": teraflops}
    )
    return cost_of(Shard(Architecture.of(CONFIGS["llama3.1-8b"]), described(rated)), fitted().overheads)


def errors_of(scenario, estimate, seed):
    """After each number of requests: the error of the worlds' median, with the estimate and without."""

    def capacity_with(clock):
        return capacity(Replayer(scenario.config, clock, scenario.sample(0)), KNOBS, scenario.policy.slo)

    true, calibration = capacity_with(scenario.stand_in), Calibration()
    traffic = scenario.stream(LOAD * true, seed)
    plant = Plant(
        scenario.policy, traffic=traffic, seed=seed, config=scenario.config, clock=scenario.stand_in
    )
    for requests in REQUESTS:
        while len(plant.ended) < requests:
            plant.advance(5)
            calibration.observe(replicas := plant.observe().replicas)
        worlds = (
            resampled_costs(calibration.measurements(replicas, each), WORLDS, seed)
            for each in (estimate, None)
        )
        yield [abs(median(map(capacity_with, costs)) / true - 1) for costs in worlds]


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.planning.prior", description=__doc__)
    parser.add_argument("--seeds", type=int, nargs="+", default=[1, 2, 3])
    seeds = parser.parse_args().seeds
    for (name, rated), (mix, traffic) in product(CARDS.items(), MIXES.items()):
        engine = {knob.value: KNOBS[knob] for knob in KNOBS}
        scenario = Scenario(profile=name, traffic=traffic, slo={"timeToFirstToken": "2s"}, engine=engine)
        runs = [list(errors_of(scenario, estimate_for(*rated), seed)) for seed in seeds]
        for requests, pairs in zip(REQUESTS, zip(*runs, strict=True), strict=True):
            with_it, without = map(median, zip(*pairs, strict=True))
            print(
                f"{name}, {mix}, {requests} requests: {with_it:.1%} with the estimate, {without:.1%} without"
            )


if __name__ == "__main__":
    main()
