"""The one search: an Optuna study over the table of knobs, in which worlds are the pruning steps."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean

from setpoint_engine.core.errors import SettingError
from setpoint_engine.core.knobs import Knob, Knobs
from setpoint_tuner.policy import Policy
from setpoint_tuner.slo import Target
from setpoint_tuner.state import FinishedTrial, Result
from setpoint_tuner.twin.fitting import FIRST_USUAL_BEND, TILES
from setpoint_tuner.twin.worlds import PRECISION, World, worths

Region = Mapping[Knob, tuple[float, float]]

SETTINGS = 40  # which one core tries in well under a minute
HONEST = 1.25  # a prediction holds if the trial's steps confirm it to within this
_REACH, _LONGEST_REACH = 4.0, 16.0  # in times the present knobs: four trials cross any knob's range
_HALVINGS = 4  # of the gap between two powers of two, to a budget within 3% of any
_TIE = 0.995  # finer than worlds can tell settings apart
_LUCK = 0.98  # what one world can take from a setting that is better in all the others
_MEMORY_STEP = 0.05  # given back in each trial, so that a spike which no window showed still fits
_DRAFT_LENGTHS = (0, 1, 2, 4, 8, 16)  # later tokens hold less often, so long drafts differ little


def trust_region(
    present: Knobs, policy: Policy, lessons: Sequence[FinishedTrial], largest_step: float = math.inf
) -> Region:
    """It grows while predictions hold, and shrinks when trials fail."""
    reach = _REACH
    for each in lessons:
        if each.result is not Result.PROMOTED:
            reach **= 0.5
        elif (
            each.prediction
            and each.gain
            and abs(math.log(each.gain / each.prediction.gain)) < math.log(HONEST)
        ):
            reach = min(reach**1.5, _LONGEST_REACH)
    region = region_within(present, policy, reach)
    low, high = region[Knob.BUDGET]
    # What a larger step than any measured costs is only a guess, so that is where it reaches least far.
    beyond = min(high, reach ** (1 / 3) * largest_step)
    vouched = max(present[Knob.BUDGET], FIRST_USUAL_BEND, TILES[-1] * round(beyond / TILES[-1]))
    return {**region, Knob.BUDGET: (low, min(high, vouched))}


def region_within(present: Knobs, policy: Policy, reach: float) -> Region:
    """It reaches much further down, among steps like those already seen. Less memory is left to ties."""
    ends = {
        knob: (
            present[knob] / (reach**5 if knob.whole else 1),
            max(max(present[knob], knob.whole) * reach, present[knob] + knob.whole),
        )
        for knob in present
    }
    return {knob: (policy.clamp(knob, low), policy.clamp(knob, high)) for knob, (low, high) in ends.items()}


@dataclass(frozen=True)
class Problem:
    worlds: Sequence[World]
    policy: Policy
    present: Knobs
    region: Region
    lessons: Sequence[FinishedTrial] = ()
    serves_its_load: bool = True  # False for a plan, whose replicas are yet to be counted

    def clamp(self, knob: Knob, value: float) -> float:
        low, high = self.region[knob]
        return min(max(value, low), high)

    def knobs_at(self, values: Mapping[Knob, float]) -> Knobs:
        return self.policy.nearest({knob: self.clamp(knob, values[knob]) for knob in self.present})

    def allows(self, knobs: Knobs) -> bool:
        """The engine must take it and every request that it takes now, and it must not have failed."""
        config = self.worlds[0].config
        try:
            config.check(knobs)
        except SettingError:
            return False
        takes_all = config.longest_request(knobs) >= config.longest_request(self.present)
        return takes_all and not any(_repeats(knobs, each) for each in self.lessons)

    def harms_today(self, knobs: Knobs) -> bool:
        """More capacity is no use to a load beyond it, if that load is then served worse."""
        world = self.worlds[len(self.worlds) // 2]
        if not self.serves_its_load or world.capacity(knobs) >= world.workload.tokens_per_second:
            return False
        now, then = map(world.today, (self.present, knobs))
        if not now.keeps_up:
            return PRECISION * then.tokens_per_second < now.tokens_per_second
        return not then.keeps_up or bool(then.missed(world.slo) - now.missed(world.slo))


def search(
    problem: Problem, *, seed: int, settings: int = SETTINGS, on_setting: Callable[[], None] = lambda: None
) -> Knobs:
    """The setting that is worth most over the worlds, which may be the present one."""
    import optuna  # 60 MB, which only a process that searches should pay

    optuna.logging.set_verbosity(optuna.logging.ERROR)
    sampler = optuna.samplers.TPESampler(n_startup_trials=0, constant_liar=False, seed=seed)
    study = optuna.create_study(direction="maximize", sampler=sampler)
    best, to_beat = problem.present, worths(problem.worlds, problem.present)
    tried, guesses = {best}, _with_drafts(problem, _guesses(problem, lambda: best), lambda: best)

    for _ in range(2 * settings):  # narrow bounds may hold fewer settings than that
        if guess := next((each for each in guesses if each not in tried), None):
            study.enqueue_trial({knob: problem.clamp(knob, guess[knob]) for knob in guess})
        trial = study.ask()
        knobs = problem.knobs_at(
            {k: trial.suggest_float(k, *problem.region[k], log=k.whole and k.least > 0) for k in best}
        )
        is_allowed = problem.allows(knobs)
        steps, score = _race(problem.worlds, knobs, to_beat) if is_allowed else (0, 0.0)
        is_finished = steps == len(to_beat)
        is_harmful = not is_allowed or (is_finished and problem.harms_today(knobs))
        trial.set_constraint("harm", float(is_harmful))
        if is_finished:
            study.tell(trial, score)
        else:
            trial.report(score, steps)
            study.tell(trial, state=optuna.trial.TrialState.PRUNED)
        if is_finished and not is_harmful and score > fmean(to_beat):
            best, to_beat = knobs, worths(problem.worlds, knobs)
        if knobs not in tried:
            tried.add(knobs)
            on_setting()
        if len(tried) > settings:
            break
    return _break_ties(problem, best, to_beat)


def _race(worlds: Sequence[World], knobs: Knobs, to_beat: Sequence[float]) -> tuple[int, float]:
    """In how many worlds it stayed in the race, and its score by then. Most settings only tie, or lose."""
    nearness = 0.0
    for world, bar in zip(worlds[:2], to_beat, strict=False):
        if (nearness := max(nearness, world.nearness(knobs, PRECISION * bar))) == 1:
            break
    else:
        return 0, nearness * fmean(to_beat)
    lead = 0.0
    for step, (world, bar) in enumerate(zip(worlds, to_beat, strict=True)):
        if (nearness := world.nearness(knobs, _LUCK * bar - lead)) < 1:
            return step, nearness * fmean(to_beat)
        lead += world.worth(knobs, near=bar * (1 + lead / sum(to_beat[:step])) if step else bar) - bar
    return len(worlds), fmean(to_beat) + lead / len(worlds)


def _guesses(problem: Problem, best: Callable[[], Knobs]) -> Iterator[Knobs]:
    """The budget matters most, and its best value often lies on a ridge too narrow for a sampler to hit."""
    top = {knob: high for knob, (_, high) in problem.region.items()}
    yield from _budget_ladder(problem)
    # Where any prompt beside a stream breaks the gaps, only fewer sequences help, and at last only one.
    fewest, sequences = problem.region[Knob.SEQUENCES]
    while sequences > fewest:
        sequences = max(fewest, sequences / 4)
        yield problem.knobs_at(top | {Knob.SEQUENCES: sequences})
    for halvings in range(1, _HALVINGS + 1):
        budget = best().max_num_batched_tokens
        for side in (1, -1):  # round numbers first, since kernels work in tiles
            stride = 2 ** math.floor(math.log2(budget + side / 2)) / 2**halvings
            yield problem.knobs_at(top | {Knob.BUDGET: budget + side * stride})


def _with_drafts(problem: Problem, guesses: Iterator[Knobs], best: Callable[[], Knobs]) -> Iterator[Knobs]:
    """More of the other knobs is only more room, but drafts cost. So their length is tried first and last."""
    if (knob := Knob.SPECULATION) not in problem.present:
        yield from guesses
        return
    lengths = [round(problem.clamp(knob, length)) for length in _DRAFT_LENGTHS]
    yield from (best().updated({knob: length}) for length in lengths)
    yield from (guess.updated({knob: best()[knob]}) for guess in guesses)
    yield from (best().updated({knob: length}) for length in lengths)


def _budget_ladder(problem: Problem) -> Iterator[Knobs]:
    """Powers of two, with every other knob at its highest."""
    top = {knob: high for knob, (_, high) in problem.region.items()}
    low, high = map(math.log2, problem.region[Knob.BUDGET])
    for power in range(math.ceil(high), math.ceil(low) - 1, -1):
        yield problem.knobs_at(top | {Knob.BUDGET: 2**power})


def _break_ties(problem: Problem, best: Knobs, to_beat: Sequence[float]) -> Knobs:
    """Ties go to less memory, then to the present setting."""
    if best == problem.present:
        return best
    wanted = {knob: problem.present[knob] for knob in best}
    # More memory brings more prefix hits than a window can show, so there it is no tie.
    is_shared = any(each.prefix or each.cached_tokens for each in problem.worlds[0].workload.requests)
    wanted[Knob.MEMORY] = problem.region[Knob.MEMORY][1] if is_shared else wanted[Knob.MEMORY] - _MEMORY_STEP
    for knob in reversed(wanted):
        tied = problem.policy.nearest({each: best[each] for each in best} | {knob: wanted[knob]})
        bars = zip(problem.worlds, to_beat, strict=True)
        if problem.allows(tied) and all(world.nearness(tied, _TIE * bar) == 1 for world, bar in bars):
            best = best if problem.harms_today(tied) else tied
    return best


def out_of_reach(world: World, policy: Policy, present: Knobs) -> list[Target]:
    """The targets that a request misses even with the engine to itself, under any budget."""
    problem, missed = (
        Problem([world], policy, present, region_within(present, policy, 1e6)),
        set(world.slo.targets),
    )
    for knobs in (present, *_budget_ladder(problem)):
        if missed and problem.allows(knobs):
            missed &= world.replayer.replay(knobs, world.slo, clients=1).missed(world.slo)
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
