"""The one search: an Optuna study for the most capacity in the worse worlds that keeps up with the load."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from statistics import fmean
from typing import TYPE_CHECKING

import numpy as np
from scipy.special import betainc

from setpoint_engine.core.errors import SettingError
from setpoint_engine.core.knobs import Knob, Knobs
from setpoint_tuner.policy import Policy
from setpoint_tuner.slo import Target
from setpoint_tuner.state import FinishedTrial, Result
from setpoint_tuner.twin.fitting import FIRST_USUAL_BEND
from setpoint_tuner.twin.worlds import World, typical, worths

if TYPE_CHECKING:
    import optuna

Region = Mapping[Knob, tuple[float, float]]

SETTINGS, WORLDS = 120, 9
# In simulated steps, on average. It bounds a search's time and, unlike a clock, it repeats.
_WORK_FOR_A_SETTING = 180_000
_QUANTILE = 0.25
_REACH = 8.0  # in times the present knobs: a few trials cross any knob's range
_CHUNK_SHARES = (1 / 32, 2.0)  # of the budget. All past 1 mean the whole of it, which is often best.
_ROOM_TO_KEEP_UP = 1.1  # times the load
_TIE = 0.995  # finer than worlds can tell settings apart


def trust_region(
    present: Knobs, policy: Policy, lessons: Sequence[FinishedTrial], largest_step: float = math.inf
) -> Region:
    """It shrinks with each trial that fails."""
    reach = _REACH ** (0.5 ** sum(each.result is not Result.PROMOTED for each in lessons))
    region = region_within(present, policy, reach)
    low, high = region[Knob.BUDGET]
    # What a larger step than any measured costs is only a guess, so that is where it reaches least far.
    vouched = max(present[Knob.BUDGET], FIRST_USUAL_BEND, reach ** (1 / 3) * largest_step)
    return {**region, Knob.BUDGET: (low, min(high, vouched))}


def region_within(present: Knobs, policy: Policy, reach: float) -> Region:
    """It reaches much further down, among steps like those already seen. Memory is never given up."""
    ends = {
        knob: (
            present[knob] / (reach**4 if knob.whole else 1),
            max(max(present[knob], knob.whole) * reach, present[knob] + knob.whole),
        )
        for knob in present
    }
    region = {knob: (policy.clamp(knob, low), policy.clamp(knob, high)) for knob, (low, high) in ends.items()}
    return region | {Knob.CHUNK: policy.bounds(Knob.CHUNK)}  # the budget bounds what it can do


def low_quantile(by_world: Sequence[float]) -> float:
    """What a setting is worth in the worse worlds. Harrell and Davis's weights make it smooth in each."""
    count = len(by_world)
    shares = betainc(_QUANTILE * (count + 1), (1 - _QUANTILE) * (count + 1), np.arange(count + 1) / count)
    return math.exp(np.diff(shares) @ np.log(sorted(by_world)))


@dataclass(frozen=True)
class Problem:
    worlds: Sequence[World]
    policy: Policy
    present: Knobs
    region: Region
    lessons: Sequence[FinishedTrial] = ()
    load: float = 0  # to keep up with. A plan has none, since its replicas are yet to be counted.

    def knobs_at(self, values: Mapping[str, float]) -> Knobs:
        """From the study's parameters, in which the chunk is a share of the budget."""
        stride = 2 ** max(0, math.floor(math.log2(values[Knob.BUDGET])) - 4)  # kernels work in round tiles
        budget = stride * round(values[Knob.BUDGET] / stride)
        wanted = {**values, Knob.BUDGET: budget, Knob.CHUNK: budget * min(1, values[Knob.CHUNK])}
        return self.policy.nearest(
            {knob: min(max(wanted[knob], low), high) for knob, (low, high) in self.region.items()}
        )

    def allows(self, knobs: Knobs) -> bool:
        """The engine must take it and every request that it takes now, and it must not have failed."""
        config = self.worlds[0].config
        try:
            config.check(knobs)
        except SettingError:
            return False
        takes_all = config.longest_request(knobs) >= config.longest_request(self.present)
        return takes_all and not any(_repeats(knobs, each) for each in self.lessons)

    def harm(self, knobs: Knobs) -> float:
        """Above 0 if it would serve the load worse. More capacity is no use to a load beyond it."""
        world = typical(self.worlds)
        if not self.allows(knobs):
            return 1
        if not self.load:
            return 0
        if not world.traffic.clients:
            shortfall = 1 - world.ceiling(knobs) / self._throughput_needed
            if shortfall > 0 or world.replayer.holds(knobs, world.slo, self.load):
                return max(0, shortfall)
        return max(0, world.at(knobs, self.load).missed_share - self._share_missed_now)

    def score(self, knobs: Knobs) -> float:
        return math.log(low_quantile(list(worths(self.worlds, knobs))))

    @cached_property
    def _throughput_needed(self) -> float:
        """Of a load that nothing may keep up with, as much as the present knobs or the spec's would serve."""
        known = max(map(typical(self.worlds).ceiling, (self.present, self.policy.start)))
        return max(1e-9, min(_ROOM_TO_KEEP_UP * self.load, _TIE * known))

    @cached_property
    def _share_missed_now(self) -> float:
        world = typical(self.worlds)
        now = world.at(self.present, self.load)
        return max(world.slo.allowance, now.missed_share) if now.keeps_up else 1


def search(
    problem: Problem, *, seed: int, settings: int = SETTINGS, on_setting: Callable[[], None] = lambda: None
) -> Knobs:
    """The best setting that the study finds, which may be the present one."""
    import optuna  # 60 MB, which only a process that searches should pay

    def stop_when_spent(study: optuna.Study, _: object) -> None:
        on_setting()
        if sum(world.replayer.work for world in problem.worlds) > settings * _WORK_FOR_A_SETTING:
            study.stop()

    optuna.logging.set_verbosity(optuna.logging.ERROR)
    study = optuna.create_study(
        direction="maximize",
        sampler=optuna.samplers.TPESampler(seed=seed),
        pruner=optuna.pruners.SuccessiveHalvingPruner(min_resource=1, reduction_factor=3),
    )
    for values in _seeds(problem):
        study.enqueue_trial(values)
    study.optimize(lambda trial: _objective(problem, trial), settings, callbacks=[stop_when_spent])
    try:
        best = problem.knobs_at(study.best_params)
    except ValueError:  # every setting broke the constraint
        return problem.present
    return _without_needless_changes(problem, best)


def _objective(problem: Problem, trial: "optuna.Trial") -> float:
    """Each world is a step at which the pruner may give the setting up."""
    from optuna import TrialPruned

    values = {
        knob.value: trial.suggest_float(knob.value, low, high, log=knob.whole and knob.least > 0)
        for knob, (low, high) in _space(problem).items()
    }
    knobs = problem.knobs_at(values)
    trial.set_constraint("harm", harm := problem.harm(knobs))
    if harm:
        raise TrialPruned
    logs = []
    for step, worth in enumerate(worths(problem.worlds, knobs), 1):
        logs.append(math.log(worth))
        trial.report(fmean(logs), step)
        if step < len(problem.worlds) and trial.should_prune():
            raise TrialPruned
    return problem.score(knobs)


def _space(problem: Problem) -> Region:
    return {**problem.region, Knob.CHUNK: _CHUNK_SHARES}


def _seeds(problem: Problem) -> Iterator[dict[str, float]]:
    """The present knobs, the most room, and a few ways to shorten the gaps from there."""
    present, space = problem.present, _space(problem)
    here = {knob: present[knob] for knob in present} | {
        Knob.CHUNK: present.chunk_size / present.max_num_batched_tokens
    }
    top = here | {knob: space[knob][1] for knob in (Knob.SEQUENCES, Knob.BUDGET, Knob.CHUNK, Knob.MEMORY)}
    fitting = _budget_within_a_gap(typical(problem.worlds), top[Knob.BUDGET])
    smaller = (top | {Knob.BUDGET: share * fitting} for share in (1, 0.75, 0.5, 0.25))
    fewer = (here | {Knob.SEQUENCES: present.max_num_seqs / 2}, top | {Knob.SEQUENCES: 1})
    for seed in (here, top, *smaller, *fewer):
        yield {knob.value: min(max(seed[knob], low), high) for knob, (low, high) in space.items()}


def _budget_within_a_gap(world: World, most: float) -> float:
    """Capacity often peaks just short of the cliff where a full step breaks the target between tokens."""
    clock, gap = world.replayer.clock, world.slo.targets.get(Target.INTER_TOKEN, math.inf)
    budgets = np.geomspace(most / 2, 1, 80).tolist()
    return next(
        (n for n in budgets if clock.seconds(n, 1, 1, n**2 / 2, 0) * (1 + 2 * clock.noise) <= gap), 1.0
    )


def _without_needless_changes(problem: Problem, best: Knobs) -> Knobs:
    """A knob goes back to its present value, or to the least doubling of it, where that loses nothing."""
    present, bar = problem.present, problem.score(best) + math.log(_TIE)
    for knob in reversed(list(best)):
        doublings = int(best[knob] / present[knob]).bit_length() if knob is Knob.SEQUENCES else 1
        for value in (present[knob] * 2**times for times in range(max(1, doublings))):
            tied = problem.policy.nearest({each: best[each] for each in best} | {knob: value})
            if not problem.harm(tied) and problem.score(tied) >= bar:
                best = tied
                break
    return best


def out_of_reach(world: World, policy: Policy, present: Knobs) -> list[Target]:
    """The targets that a request misses even with the engine to itself, under any budget."""
    problem = Problem([world], policy, present, region_within(present, policy, 1e6))
    missed, top = world.missed_alone(present), {knob.value: ends[1] for knob, ends in _space(problem).items()}
    for halvings in range(int(top[Knob.BUDGET]).bit_length()):
        knobs = problem.knobs_at(top | {Knob.BUDGET: top[Knob.BUDGET] / 2**halvings})
        if missed and problem.allows(knobs):
            missed &= world.missed_alone(knobs)
    return [target for target in world.slo.targets if target in missed]


def _repeats(knobs: Knobs, trial: FinishedTrial) -> bool:
    """Of a trial that crashed its engine, any knob that moved far may be the cause."""
    if trial.result is not Result.CRASHED:
        return trial.result is not Result.PROMOTED and knobs == trial.knobs
    moved, crash = (
        [math.log((each[k] + (not k.least)) / (trial.against[k] + (not k.least))) for k in knobs]
        for each in (knobs, trial.knobs)
    )
    far = max(*map(abs, crash), 1e-9) / 2
    return any(abs(then) >= far and now / then >= 1 for now, then in zip(moved, crash, strict=True))
