"""Searches all four knobs against the twin, with Optuna.

Finding a setting's capacity takes several replays, so settings race instead. Each is replayed once, just
above the best capacity so far, and given up as soon as it must miss. Only a new leader is measured in full.
"""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain

from setpoint_engine.core.config import SchedulerConfig
from setpoint_engine.core.knobs import Knob, Knobs
from setpoint_tuner.candidates import VIOLATIONS, is_new, is_servable, leaner_memory, to_knobs
from setpoint_tuner.policy import Policy
from setpoint_tuner.slo import Slo, Target
from setpoint_tuner.state import FinishedTrial
from setpoint_tuner.twin.capacity import PRECISION, capacity, closed_loop_worth
from setpoint_tuner.twin.replay import Replayer

_SMALLEST_STEP = 8
_RUNGS, _HALVINGS = 4, 8
_OPTUNA_SHARE = 0.6
_POLISH_RATIOS = (1.6, 1.25, 1.1, 1.04)
_TILED_FROM, _TILE = 64, 64
_TIE = 0.99
_LEAST_MOVE = 1.05  # near a cliff, one tile more is a gain that the twin can show
_FINALISTS, _CLOSE = 5, 0.7


@dataclass(frozen=True)
class Problem:
    replayer: Replayer
    config: SchedulerConfig
    policy: Policy
    present: Knobs
    ceilings: Mapping[Knob, float] = field(default_factory=dict)  # how far the cost model is believed
    lessons: Sequence[FinishedTrial] = ()

    def range_of(self, knob: Knob) -> tuple[float, float]:
        low, high = self.policy.bounds(knob)
        if knob is Knob.MEMORY:
            blocks = self.config.memory.blocks_for(self.config.longest_request(self.present))
            least = self.config.memory.share_needed(Knobs(1, 1, 1), blocks)
        else:
            least = 1 if knob is Knob.SEQUENCES else _SMALLEST_STEP
        high = max(low, min(high, self.config.capacity.ceiling(knob), self.ceilings.get(knob, high)))
        return min(max(low, least), high), high

    def knobs_at(self, values: Mapping[Knob, float]) -> Knobs:
        values = {**values, **{knob: _whole_tiles(values[knob]) for knob in (Knob.BUDGET, Knob.CHUNK)}}
        ranges = {knob: self.range_of(knob) for knob in Knob}
        within = {knob.value: min(max(values[knob], low), high) for knob, (low, high) in ranges.items()}
        return to_knobs(within, self.present, self.policy)

    def limited_by(self, budget: float) -> Knobs:
        """With nothing else in the way."""
        return self.knobs_at(dict.fromkeys(Knob, math.inf) | {Knob.BUDGET: budget})

    def allows(self, knobs: Knobs) -> bool:
        return is_servable(knobs, self.present, self.config) and is_new(
            knobs, self.present, self.lessons, least_move=_LEAST_MOVE
        )


def _whole_tiles(tokens: float) -> float:
    """Matrix multiplies run in tiles, so a step just past a round number pays for one that it barely uses."""
    if not _TILED_FROM <= tokens < math.inf:
        return tokens
    tile = min(_TILE, 1 << (int(tokens).bit_length() - 4))
    return tile * round(tokens / tile)


@dataclass(frozen=True)
class Found:
    knobs: Knobs
    capacity: float


class _Race:
    def __init__(self, problem: Problem, slo: Slo, leader: Found, on_setting: Callable[[], None]) -> None:
        self.leader = leader
        self.scores: dict[Knobs, float] = {}
        self.with_long_gaps: set[Knobs] = set()
        self._problem, self._slo, self._on_setting = problem, slo, on_setting

    def score(self, knobs: Knobs, near: float = 0) -> float:
        """Its capacity if it takes the lead, and otherwise an estimate from how soon it fell behind."""
        if knobs not in self.scores:
            # Even one that may not be tried is run, since it still shows which side of the cliff it is on.
            score = self._run(knobs, near)
            self.scores[knobs] = score if self._problem.allows(knobs) else 0.0
            if self.scores[knobs] > self.leader.capacity * PRECISION**0.5:
                self.leader = Found(knobs, self.scores[knobs])
            self._on_setting()
        return self.scores[knobs]

    def ties(self, knobs: Knobs) -> bool:
        replayer, bar = self._problem.replayer, self.leader.capacity
        if not self._problem.allows(knobs):
            return False
        if replayer.workload.clients:
            return closed_loop_worth(replayer.replay(knobs, self._slo), self._slo) >= _TIE * bar
        # A capacity is rounded down, which is slack enough.
        return replayer.replay(knobs, self._slo, load=bar, give_up=True).meets(self._slo)

    def _run(self, knobs: Knobs, near: float) -> float:
        replayer, slo, best = self._problem.replayer, self._slo, self.leader.capacity
        is_racing = best and not replayer.workload.clients
        replay = replayer.replay(
            knobs, slo, load=best * PRECISION if is_racing else None, give_up=bool(is_racing)
        )
        if Target.INTER_TOKEN in replay.missed(slo):
            self.with_long_gaps.add(knobs)
        if replayer.workload.clients:
            return closed_loop_worth(replay, slo)
        if not best:
            return capacity(replayer, knobs, slo, near=near)
        if replay.meets(slo):
            return capacity(replayer, knobs, slo, near=best * PRECISION, holds_there=True)
        shortfall = (
            max(1, replay.strain(slo)) ** -0.05 if replay.progress == 1 else 0.95 * math.sqrt(replay.progress)
        )
        return min(best, replay.tokens_per_second) * shortfall


def search(
    problem: Problem,
    slo: Slo,
    present: float,
    *,
    settings: int,
    seed: int,
    second_window: Replayer | None = None,
    on_setting: Callable[[], None] = lambda: None,
) -> Found:
    """The best of so many settings. `present` is the capacity to beat; if none does, the present knobs."""
    race = _Race(problem, slo, Found(problem.present, present), on_setting)
    _explore(problem, race, int(_OPTUNA_SHARE * settings), seed)
    for knobs in _neighbours(problem, race):
        if len(race.scores) >= settings:
            break
        race.score(knobs)
    _explore(problem, race, settings, seed + 1)
    if race.leader.knobs == problem.present:
        return race.leader
    if second_window is None:
        return _break_ties(problem, race, slo)

    # A leader is partly lucky in its window, so the best few race again on another.
    again = replace(problem, replayer=second_window)
    final = _Race(again, slo, Found(problem.present, 0), lambda: None)
    for knobs in _best_few(race):
        final.score(knobs, near=race.leader.capacity)
    knobs = _break_ties(again, final, slo).knobs
    return Found(knobs, capacity(problem.replayer, knobs, slo, near=race.leader.capacity))


def _best_few(race: _Race) -> list[Knobs]:
    """The leader, and the best of those with another budget than any before them."""
    few = [race.leader.knobs]
    for knobs in sorted(race.scores, key=race.scores.__getitem__, reverse=True):
        ratios = (knobs.max_num_batched_tokens / each.max_num_batched_tokens for each in few)
        is_close = race.scores[knobs] > _CLOSE * race.leader.capacity
        if is_close and len(few) < _FINALISTS and all(abs(math.log(ratio)) > 0.06 for ratio in ratios):
            few.append(knobs)
    return few


def out_of_reach(problem: Problem, slo: Slo) -> list[Target]:
    """The targets that a request misses even with the engine to itself."""
    missed = set(slo.targets)
    for knobs in (problem.present, *_ladder(problem)):
        missed &= problem.replayer.replay(knobs, slo, clients=1).missed(slo)
        if not missed:
            break
    return [target for target in slo.targets if target in missed]


def _explore(problem: Problem, race: _Race, settings: int, seed: int) -> None:
    """Until the race has seen this many settings."""
    if len(race.scores) >= settings:
        return
    import optuna  # 60 MB, which only a process that searches should pay

    optuna.logging.set_verbosity(optuna.logging.ERROR)
    space: dict[str, optuna.distributions.BaseDistribution] = {
        knob.value: optuna.distributions.FloatDistribution(*problem.range_of(knob), log=True) for knob in Knob
    }
    sampler = optuna.samplers.TPESampler(n_startup_trials=0, constant_liar=False, seed=seed)
    study = optuna.create_study(direction="maximize", sampler=sampler)

    def tell(knobs: Knobs, score: float, harm: float = 0.0) -> None:
        ranges = {knob: problem.range_of(knob) for knob in Knob}
        params = {knob.value: min(max(knobs[knob], low), high) for knob, (low, high) in ranges.items()}
        study.add_trial(
            optuna.trial.create_trial(
                params=params, distributions=space, value=score, constraints={"harm": harm}
            )
        )

    if not race.scores:
        tell(problem.present, race.leader.capacity)
        for knobs in chain(_toward_the_cliff(problem, race), _ladder(problem)):
            race.score(knobs)
    for knobs, score in race.scores.items():
        tell(knobs, score)
    for lesson in problem.lessons:
        if lesson.result in VIOLATIONS:
            tell(lesson.knobs, 0.0, VIOLATIONS[lesson.result])
    for _ in range(2 * (settings - len(race.scores))):  # narrow bounds may hold fewer settings than that
        if len(race.scores) >= settings:
            break
        trial = study.ask(space)
        trial.set_constraint("harm", 0.0)
        study.tell(trial, race.score(problem.knobs_at({knob: trial.params[knob] for knob in Knob})))


def _ladder(problem: Problem) -> Iterator[Knobs]:
    """Budgets from the top down."""
    low, high = problem.range_of(Knob.BUDGET)
    for rung in range(_RUNGS):
        yield problem.limited_by(high * (low / high) ** (rung / _RUNGS))


def _toward_the_cliff(problem: Problem, race: _Race) -> Iterator[Knobs]:
    """Bisects for the largest budget whose gaps hold. The best setting is often on that narrow ridge."""
    low, high = problem.range_of(Knob.BUDGET)
    for _ in range(_HALVINGS if Target.INTER_TOKEN in problem.policy.slo.targets else 0):
        middle = math.sqrt(low * high)
        yield (knobs := problem.limited_by(middle))
        low, high = (low, middle) if knobs in race.with_long_gaps else (middle, high)


def _neighbours(problem: Problem, race: _Race) -> Iterator[Knobs]:
    """Around whichever setting leads, in finer and finer strides."""
    moves = ((Knob.BUDGET, Knob.CHUNK), (Knob.SEQUENCES,), (Knob.CHUNK,), (Knob.BUDGET,))
    yield problem.knobs_at({knob: race.leader.knobs[knob] for knob in Knob} | {Knob.MEMORY: 1})
    for ratio in _POLISH_RATIOS:
        for moved in moves:
            for factor in (ratio, 1 / ratio):
                origin = None
                while origin != (origin := race.leader.knobs):
                    yield problem.knobs_at({k: origin[k] * (factor if k in moved else 1) for k in Knob})


def _break_ties(problem: Problem, race: _Race, slo: Slo) -> Found:
    """Ties go to less memory, then to the present setting."""
    knobs, replayer = race.leader.knobs, problem.replayer
    for knob in reversed(Knob):
        back = to_knobs(knobs.by_name() | {knob: problem.present[knob]}, knobs, problem.policy)
        is_simpler = back[knob] < knobs[knob] if knob is Knob.MEMORY else back != knobs
        if is_simpler and race.ties(back):
            knobs = back

    # More memory brings more prefix hits than a short window can show, so there it is no tie.
    if any(each.prefix or each.cached_tokens for each in replayer.workload.requests):
        share = problem.range_of(Knob.MEMORY)[1]
    else:
        load = None if replayer.workload.clients else race.leader.capacity
        peak = problem.config.memory.blocks_for(replayer.replay(knobs, slo, load=load).peak_tokens)
        roomier = replace(knobs, gpu_memory_utilization=max(knobs[Knob.MEMORY], problem.present[Knob.MEMORY]))
        share = leaner_memory(roomier, problem.config, peak)
    lean = to_knobs(knobs.by_name() | {Knob.MEMORY: share}, knobs, problem.policy)
    return Found(lean if problem.allows(lean) else knobs, race.leader.capacity)
