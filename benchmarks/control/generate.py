"""Writes control scenarios that nobody chose: `python -m benchmarks.control.generate FOLDER --seeds 1 2 3`.

Each is a day in an hour or two: a quiet start, a rise to a peak of 1 to 50 replicas, and a fall. Some have
bursts, or a noisy neighbour. The traffic, the targets and the stand-in are drawn as for the tuner's.
"""

import itertools
import math
import random

import numpy as np

from benchmarks.control.oracle import Oracle
from benchmarks.tuner.generate import CPU, generate_for, write_scenarios
from testkit.scenarios import tables
from testkit.scenarios.control import ControlScenario

PROFILES = ["llama2-70b-8xh100", "llama2-70b-8xa100", *tables.NAMES, CPU]
_MOST_REQUESTS, _MOST_TOKENS, _MOST_STEPS = 100e3, 8e6, 2.5e6
_DRAWS_PER_LIMIT = 50  # and then it doubles, since the largest fleets have no quick days
LEAST_BUSY = 0.05  # of a replica's time, at its capacity. Knobs that serve less are no deployment's.


def generate(seed: int) -> dict[str, object]:
    rng = random.Random(f"control {seed}")
    replicas = round(math.exp(rng.uniform(0, math.log(50))))
    draws = (_draw(rng, replicas, 2 ** (number // _DRAWS_PER_LIMIT)) for number in itertools.count())
    return next(filter(None, draws))


def _draw(rng: random.Random, replicas: int, most_work: float) -> dict[str, object] | None:
    """None if it would take too long to simulate. A work of 1 takes a few minutes."""
    stage = generate_for(rng, rng.choice(PROFILES), is_open=True)
    seconds = rng.choice([3600, 5400, 7200] if replicas < 20 else [3600])
    spec = {"slo": stage["slo"], "autoscaling": {"maxReplicas": 2 * replicas + 2}}
    content = {name: stage[name] for name in ("profile", "traffic", "reality")} | {
        "spec": spec,
        "seconds": seconds,
    }
    content["startSeconds"] = rng.choice([30, 60, 120, 300])
    scenario = ControlScenario.model_validate(content | {"rate": [[0, 1]]})
    sample = scenario.sample(0)
    output, step = sample.output_tokens / len(sample.requests), scenario.stand_in.seconds(0, 8, 8, 0, 4000)

    def is_too_long(peak: float) -> bool:
        work = max(peak / _MOST_REQUESTS, peak * output / _MOST_TOKENS, replicas / step / _MOST_STEPS)
        return 0.7 * seconds * work > most_work

    if is_too_long(0):  # by its steps alone, which takes no simulation to tell
        return None
    oracle = Oracle(scenario)
    each = oracle.requests_per_second(1)
    if each * output * step < LEAST_BUSY or is_too_long(replicas * each):
        return None

    peak = oracle.requests_per_second(replicas) * rng.uniform(0.8, 0.98)
    if is_too_long(peak):  # a fleet serves more than so many lone replicas
        return None
    night, evening = (peak * rng.uniform(0.15, 0.5) for _ in range(2))
    shares = np.cumsum([rng.uniform(*ends) for ends in ((0.1, 0.2), (0.2, 0.3), (0.1, 0.2), (0.15, 0.25))])
    times, rates = [0, *(seconds * shares)], [night, night, peak, peak, evening]
    points = dict(zip(times, rates, strict=True))
    for _ in range(rng.choice([0, 0, 1, 2, 3])):
        start, length, more = rng.uniform(0.1, 0.9) * seconds, rng.uniform(20, 90), rng.uniform(1.2, 1.8)
        points = {at: rate for at, rate in points.items() if not start <= at <= start + length + 10}
        for at, times_as_many in (
            (start, 1),
            (start + 5, more),
            (start + 5 + length, more),
            (start + length + 10, 1),
        ):
            points[at] = times_as_many * np.interp(at, times, rates)
    content["rate"] = [[round(at), float(f"{rate:.3g}")] for at, rate in sorted(points.items())]
    if rng.random() < 1 / 3:
        at, length = round(rng.uniform(0.1, 0.8) * seconds), round(rng.uniform(60, 400))
        content["spells"] = [{"at": at, "seconds": length, "slower": round(rng.uniform(1.1, 1.4), 2)}]
    spec["replicas"] = next(n for n in range(1, 99) if oracle.requests_per_second(n) >= night)
    return content


if __name__ == "__main__":
    write_scenarios(generate, __doc__)
