"""What other ways of searching find. Each is given every setting's true capacity, for free."""

import math
import random
from itertools import product

import optuna

from setpoint_engine.core.knobs import Knob, Knobs
from setpoint_tuner.candidates import to_knobs
from setpoint_tuner.twin.capacity import capacity
from setpoint_tuner.twin.replay import Replayer

RANGES = {
    Knob.SEQUENCES: (8, 1024),
    Knob.BUDGET: (128, 32768),
    Knob.CHUNK: (128, 32768),
    Knob.MEMORY: (0.3, 0.95),
}
MAXIMA = Knobs(1024, 32768, 32768, 0.95)


class Truth:
    """The scenario's reality, on requests that are the same for every contestant."""

    def __init__(self, scenario):
        self.policy, self.slo = scenario.policy, scenario.policy.slo
        self.replayer = Replayer(scenario.config, scenario.reality, scenario.workload(0))

    def capacity(self, knobs, near=0):
        if self.replayer.workload.clients:
            replay = self.replayer.replay(knobs, self.slo)
            return replay.tokens_per_second * replay.meets(self.slo)
        return capacity(self.replayer, knobs, self.slo, near=near)

    def better(self, best, knobs):
        """Of (capacity, knobs) and these knobs."""
        bar = 1.005 * best[0]
        is_open = bar and not self.replayer.workload.clients
        if is_open and not self.replayer.replay(knobs, self.slo, load=bar, give_up=True).meets(self.slo):
            return best
        found = self.capacity(knobs, near=bar)
        return (found, knobs) if found > best[0] else best

    def best_of(self, settings, best):
        for knobs in settings:
            best = self.better(best, knobs)
        return best

    def legal(self, values):
        return to_knobs(dict(zip(Knob, values, strict=True)), Knobs(), self.policy)


def dense(truth, start):
    """A grid of about 300, then a fine one around its winner. Memory is at its most, which never hurts."""
    budgets = [128 * 2 ** (step / 2) for step in range(17)]
    grid = product((1024, 256, 128, 64, 32), budgets, (32768, 2048, 1024, 512, 256))
    best = truth.best_of(dict.fromkeys(truth.legal((*each, 0.95)) for each in grid), start)
    seqs, budget, chunk = (best[1][knob] for knob in list(Knob)[:3])
    fine = product((seqs, seqs * 1.4, seqs / 1.4), range(-8, 9), (32768, chunk))
    settings = (truth.legal((s, budget * 1.04**step, c, 0.95)) for s, step, c in fine)
    return whole_tiles(truth, truth.best_of(dict.fromkeys(settings), best))


def whole_tiles(truth, best):
    """The tuner keeps to multiples of 64, so the dense search tries those too."""
    seqs, budget, chunk = (best[1][knob] for knob in list(Knob)[:3])
    budgets = (64 * (budget // 64 + step) for step in range(-2, 4))
    return truth.best_of(
        (truth.legal((seqs, each, c, 0.95)) for each in budgets for c in (chunk, 32768)), best
    )


def eight_cells(truth, start):
    """The grid of vLLM's tuning script."""
    cells = product((128, 256), (512, 1024, 2048, 4096))
    return truth.best_of((Knobs(seqs, budget, budget, 0.95) for seqs, budget in cells), start)


def random_search(truth, start, trials, seed):
    rng = random.Random(seed)

    def draw():
        return truth.legal([math.exp(rng.uniform(*map(math.log, ends))) for ends in RANGES.values()])

    return truth.best_of((draw() for _ in range(trials)), start)


def plain_optuna(truth, start, trials, seed):
    """With its default sampler. That draws its first ten trials at random, and reads no score for them."""
    assert trials <= 10
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    study = optuna.create_study(direction="maximize", sampler=optuna.samplers.TPESampler(seed=seed))
    asked = (study.ask() for _ in range(trials))
    values = (
        [trial.suggest_float(knob, *ends, log=True) for knob, ends in RANGES.items()] for trial in asked
    )
    return truth.best_of(map(truth.legal, values), start)
