"""One scenario's survey, and one run of the whole tuner on it."""

import pickle
import time
from dataclasses import dataclass, replace

from benchmarks.tuner.truth import Scored, dense, eight_cells
from setpoint_tuner.slo import Verdict, judge
from setpoint_tuner.state import Phase, Result
from simulation.plant import Plant

LIVE_TRIALS = 5
_LOAD = 0.75  # of what the start can take within the SLO
_POOR, _LOAD_IF_POOR = 1 / 3, 0.5  # of the best capacity
_FEWEST_REQUESTS, _MOST_REQUESTS = 2000, 12000


@dataclass(frozen=True)
class Survey:
    """All that doesn't depend on the tuner."""

    start: Scored
    grid: Scored
    best: Scored


def survey(truth, cache=None):
    if cache and cache.exists():
        return pickle.loads(cache.read_bytes())
    grid = eight_cells(truth)
    start = truth.score(truth.scenario.policy.start, grid)
    found = Survey(start, grid, dense(truth, max(start, grid, key=lambda each: each.capacity)))
    if cache:
        cache.parent.mkdir(parents=True, exist_ok=True)
        cache.write_bytes(pickle.dumps(found))
    return found


def run(truth, start, best, seed):
    """Until five trials have ended, or the tuner has settled after enough requests.

    A poor start gets more load than it can take, as it would in service: traffic doesn't shrink to suit it.
    """
    scenario, is_poor = truth.scenario, start.capacity < _POOR * best.capacity
    policy = replace(scenario.policy, given={knob: start.knobs[knob] for knob in start.knobs})
    traffic = scenario.stream(_LOAD_IF_POOR * best.capacity if is_poor else _LOAD * start.capacity, seed)
    parts = {"config": scenario.config, "clock": scenario.stand_in, "clients": scenario.traffic.clients}
    plant = Plant(policy, traffic=traffic, seed=seed, twin=True, **parts)
    plant.slowness, began, slowest_search, submit = scenario.drift(seed), plant.now, 0.0, plant.submit

    def timed(*arguments):
        nonlocal slowest_search
        before, future = time.process_time(), submit(*arguments)
        slowest_search = max(slowest_search, time.process_time() - before)
        return future

    def is_over(state):
        enough = _FEWEST_REQUESTS if state.phase is Phase.SETTLED else _MOST_REQUESTS
        return len(state.trials) >= LIVE_TRIALS or len(plant.ended) >= enough

    plant.submit = timed
    state = plant.run(24 * 3600, until=is_over)
    outcomes = [*plant.ended, *(each for each in plant.observe().outcomes if each.end is None)]
    return {
        "seed": seed,
        "share": truth.score(state.knobs, best).capacity / best.capacity,
        "trials": len(state.trials),
        "met": judge(outcomes, policy.slo, plant.now).verdict is Verdict.MET,
        # In a closed loop, a sample on which the start misses scores nothing.
        "heldAtStart": not is_poor and all(start.by_sample),
        "promotions": sum(trial.result is Result.PROMOTED for trial in state.trials),
        "knobs": state.knobs.by_name(),
        "minutes": round((plant.now - began) / 60, 1),
        "slowestSearchSeconds": round(slowest_search, 1),
        "history": [_account(truth, trial, best) for trial in state.trials],
    }


def _account(truth, trial, best):
    """A ratio was announced or, where the last good knobs were said to have none, a capacity."""
    before, after = (truth.score(knobs, best).capacity for knobs in (trial.against, trial.knobs))
    announced = true = None
    if prediction := trial.prediction:
        is_ratio = not getattr(prediction, "from_none", False)
        announced = prediction.gain if is_ratio else prediction.capacity
        true = (after / before if before else None) if is_ratio else after
    return {
        "knobs": trial.knobs.by_name(),
        "result": trial.result,
        "reason": trial.reason,
        "share": after / best.capacity,
        "announced": announced,
        "true": true,
    }
