"""True capacities, and what other ways of searching find when they are given those for free."""

import statistics
from dataclasses import dataclass, replace
from itertools import product

from setpoint_engine.core.knobs import Knob, Knobs
from setpoint_tuner.twin.capacity import capacity
from setpoint_tuner.twin.replay import Replayer

# Each sample of the traffic meets the machine at another point of its drift: slowest first, then fastest.
_PHASES = (0.1875, 0.6875, 0.0625, 0.5625)
_PRECISION = 1.005


@dataclass(frozen=True)
class Scored:
    knobs: Knobs
    by_sample: tuple[float, ...]

    @property
    def capacity(self):
        return statistics.fmean(self.by_sample)


class Truth:
    """The stand-in, on samples that are the same for every contestant."""

    def __init__(self, scenario):
        self.scenario, self._slo, self._known = scenario, scenario.policy.slo, {}
        clocks = (replace(scenario.stand_in, slowness=scenario.slowness(phase)) for phase in _PHASES)
        self._samples = [
            Replayer(scenario.config, clock, scenario.sample(seed)) for seed, clock in enumerate(clocks)
        ]

    def score(self, knobs, near=None):
        if knobs not in self._known:
            found = []
            for index, sample in enumerate(self._samples):
                guess = near.by_sample[index] if near else 0
                if found and found[0] and near and near.by_sample[0]:
                    guess *= found[0] / near.by_sample[0]
                found.append(self._capacity(sample, knobs, guess or (found[0] if found else 0)))
            self._known[knobs] = Scored(knobs, tuple(found))
        return self._known[knobs]

    def best_of(self, settings, best):
        for knobs in dict.fromkeys(settings):
            # To be scored in full, it must beat the best so far on the slowest or the fastest sample.
            if knobs != best.knobs and any(self._beats(index, knobs, best) for index in (0, 1)):
                best = max(best, self.score(knobs, best), key=lambda each: each.capacity)
        return best

    def legal(self, sequences, budget, chunk):
        budget = max(1, min(round(budget), self.scenario.policy.capacity.max_num_batched_tokens))
        sequences = max(1, min(round(sequences), budget, self.scenario.policy.capacity.max_num_seqs))
        _, memory = self.scenario.policy.bounds(Knob.MEMORY)  # the most, which never hurts
        return Knobs(sequences, budget, max(1, min(round(chunk), budget)), memory)

    def _capacity(self, sample, knobs, near):
        if sample.traffic.clients:
            replay = sample.replay(knobs, self._slo)
            return replay.tokens_per_second * replay.meets(self._slo)
        return capacity(sample, knobs, self._slo, near=near, precision=_PRECISION)

    def _beats(self, index, knobs, best):
        sample, bar = self._samples[index], _PRECISION * best.by_sample[index]
        if sample.traffic.clients or not bar:
            return self._capacity(sample, knobs, 0) > bar
        return sample.replay(knobs, self._slo, load=bar, give_up=True).meets(self._slo)


def eight_cells(truth):
    """The grid of vLLM's tuning script."""
    first, *rest = (
        truth.legal(seqs, budget, budget) for seqs, budget in product((256, 128), (512, 1024, 2048, 4096))
    )
    return truth.best_of(rest, truth.score(first))


def dense(truth, best):
    """A grid of about 300, a fine one around its winner, and then budgets of whole tiles."""
    budgets = [32 * 2 ** (step / 2) for step in range(20, -1, -1)]
    best = truth.best_of((truth.legal(1024, budget, budget) for budget in budgets), best)
    grid = product((1024, 128, 64, 32, 16), budgets, (32768, 1024, 256))
    best = truth.best_of((truth.legal(*each) for each in grid), best)

    seqs, budget, chunk = (best.knobs[knob] for knob in (Knob.SEQUENCES, Knob.BUDGET, Knob.CHUNK))
    fine = product((seqs, seqs * 1.4, seqs / 1.4), range(-8, 9), (32768, chunk))
    best = truth.best_of((truth.legal(s, budget * 1.04**step, c) for s, step, c in fine), best)

    seqs, budget, chunk = (best.knobs[knob] for knob in (Knob.SEQUENCES, Knob.BUDGET, Knob.CHUNK))
    tile = truth.scenario.reality.tile
    tiled = product(range(-2, 4), (chunk, 32768, chunk / 2))
    return truth.best_of((truth.legal(seqs, tile * (budget // tile + step), c) for step, c in tiled), best)
