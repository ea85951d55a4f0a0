"""One scenario's survey, and one run of the whole tuner on it."""

import pickle
from dataclasses import dataclass, replace

from benchmarks.tuner.truth import Scored, dense, eight_cells
from setpoint_tuner.outcomes import Requests
from setpoint_tuner.slo import percentile
from setpoint_tuner.state import Phase, Result
from testkit.simulation.plant import Plant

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
    plant = Plant(policy, traffic=traffic, seed=seed, **parts)
    plant.slowness, began = scenario.drift(seed), plant.now

    def is_over(state):
        enough = _FEWEST_REQUESTS if state.phase is Phase.SETTLED else _MOST_REQUESTS
        return len(state.trials) >= LIVE_TRIALS or len(plant.ended) >= enough

    state = plant.run(24 * 3600, until=is_over)
    requests = Requests.of([*plant.ended, *(each for each in plant.observe().outcomes if each.end is None)])
    percentiles = {name: percentile(requests, name, policy.slo, plant.now) for name in policy.slo.targets}
    return {
        "seed": seed,
        "share": truth.score(state.knobs, best).capacity / best.capacity,
        "trials": len(state.trials),
        "met": all(percentiles[name] <= limit for name, limit in policy.slo.targets.items()),
        # In a closed loop, a sample on which the start misses scores nothing.
        "heldAtStart": not is_poor and all(start.by_sample),
        "promotions": sum(trial.result is Result.PROMOTED for trial in state.trials),
        "knobs": state.knobs.by_name(),
        "minutes": round((plant.now - began) / 60, 1),
        "slowestSearchSeconds": round(plant.pool.slowest_seconds, 1),
        "history": [_account(truth, trial, best) for trial in state.trials],
        "ranges": list(_stated_ranges(truth, state, start, best)),
    }


def _stated_ranges(truth, state, start, best):
    """Each 95% range in the last status, beside the true value."""

    def capacity(knobs):
        return truth.score(knobs, best).capacity

    def ratio(after, before):
        return capacity(before) and capacity(after) / capacity(before)

    stated = [("capacity", state.forecast and state.forecast.capacity_range, capacity(state.knobs))]
    stated.append(("gain", state.gain and state.gain.capacity, ratio(state.knobs, start.knobs)))
    for trial in state.trials:
        stated.append(("trial before", trial.prediction.gain_range, ratio(trial.knobs, trial.against)))
        stated.append(("trial after", trial.gain_range, ratio(trial.knobs, trial.against)))
    return (
        {"of": name, "low": each.low, "high": each.high, "true": true} for name, each, true in stated if each
    )


def _account(truth, trial, best):
    """A ratio was announced or, where the last good knobs were said to have none, a capacity."""
    before, after = (truth.score(knobs, best).capacity for knobs in (trial.against, trial.knobs))
    announced = true = None
    if prediction := trial.prediction:
        is_ratio = not prediction.from_none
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
