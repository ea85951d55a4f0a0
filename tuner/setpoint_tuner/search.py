"""Asks Optuna for the next knobs. The study is rebuilt from the trial history each time."""

import math
from collections.abc import Iterator, Sequence
from typing import Protocol

import numpy as np
import optuna
from numpy.typing import NDArray
from optuna.distributions import BaseDistribution, FloatDistribution

from setpoint_engine.core.errors import SettingError
from setpoint_engine.core.knobs import Knob, Knobs
from setpoint_tuner.diagnosis import Diagnosis
from setpoint_tuner.policy import Policy
from setpoint_tuner.region import trust_region
from setpoint_tuner.state import FinishedTrial, Result, TunerState

optuna.logging.set_verbosity(optuna.logging.ERROR)

_REACHES = (1, 0.5, 0.25)
_ASKS = 6
_LESSONS_LAST_SECONDS = 3600
_SAME_RATIO = 1.1
# A crash is a finished trial with a bounded violation: samplers ignore failed trials, and would repeat it.
_VIOLATIONS = {Result.ROLLED_BACK: 1.0, Result.CRASHED: 2.0}


class CandidateSource(Protocol):
    def __call__(self, diagnosis: Diagnosis, state: TunerState, policy: Policy, now: float) -> Knobs | None:
        """Knobs within the policy's bounds that are worth a live trial, if there are any."""


def search_nearby(diagnosis: Diagnosis, state: TunerState, policy: Policy, now: float) -> Knobs | None:
    lessons = [
        trial
        for trial in state.trials
        if trial.result is not Result.VOIDED and trial.ended > now - _LESSONS_LAST_SECONDS
    ]
    seed = (state.trials_run + int(now)) % 2**32  # with a constant one, a rebuilt study would repeat itself
    # No start-up trials: they are drawn with no regard to what has failed.
    guided = optuna.samplers.TPESampler(
        n_startup_trials=0, multivariate=False, constant_liar=False, seed=seed
    )
    study = optuna.create_study(direction="maximize")
    study.add_trials(_replay(lessons, state.knobs))

    # Each failed trial halves the reach, and so does a region with nothing left to try.
    first = state.failures % len(_REACHES)
    for reach in _REACHES[first:] + _REACHES[:first]:
        region = trust_region(diagnosis, policy, reach=reach)
        space = {knob.value: FloatDistribution(*ends, log=True) for knob, ends in region.items()}
        # With few trials to learn from, TPE can keep offering the present knobs.
        for sampler in [guided] * _ASKS + [optuna.samplers.RandomSampler(seed)] * _ASKS:
            study.sampler = sampler
            knobs = _to_knobs(study.ask(dict(space)).params, state.knobs, policy)
            if _is_servable(knobs, diagnosis) and _is_new(knobs, state.knobs, lessons):
                return knobs
    return None


def _replay(lessons: Sequence[FinishedTrial], present: Knobs) -> Iterator[optuna.trial.FrozenTrial]:
    """A trial's gain is over the knobs of its day, so gains are chained to put all on one scale."""
    space: dict[str, BaseDistribution] = {knob.value: FloatDistribution(1e-9, 1e9, log=True) for knob in Knob}

    def finished(knobs: Knobs, score: float, violation: float) -> optuna.trial.FrozenTrial:
        return optuna.trial.create_trial(
            params=knobs.by_name(), distributions=space, value=score, constraints={"harm": violation}
        )

    level = 0.0
    yield finished(lessons[0].against if lessons else present, level, 0.0)
    for lesson in lessons:
        score = level + math.log(lesson.gain or 1)
        yield finished(lesson.knobs, score, _VIOLATIONS.get(lesson.result, 0.0))
        if lesson.result is Result.PROMOTED:
            level = score


def _to_knobs(params: dict[str, float], present: Knobs, policy: Policy) -> Knobs:
    values = {knob: round(params[knob], 2 if knob is Knob.MEMORY else None) for knob in Knob}
    values = {knob: policy.clamp(knob, value) for knob, value in values.items()}
    for knob in (Knob.SEQUENCES, Knob.CHUNK):
        values[knob] = min(values[knob], values[Knob.BUDGET])
    return policy.fit(present.updated(values), {})


def _is_servable(knobs: Knobs, diagnosis: Diagnosis) -> bool:
    """The engine must take it, and go on taking every request that it takes now."""
    config = diagnosis.replica.config
    try:
        config.check(knobs)
    except SettingError:
        return False
    return config.longest_request(knobs) >= config.longest_request(diagnosis.replica.knobs)


def _is_new(knobs: Knobs, present: Knobs, lessons: Sequence[FinishedTrial]) -> bool:
    def offset(other: Knobs, origin: Knobs) -> NDArray[np.float64]:
        # A tenth more memory matters far more than a tenth more of a count.
        return np.log([other[knob] / origin[knob] for knob in Knob]) * [1, 1, 1, 2]

    def is_like(tried: Knobs) -> bool:
        # Less of memory that was spare anyway doesn't make it a different experiment.
        *counts, memory = offset(knobs, tried)
        return bool(max(*map(abs, counts), memory) < math.log(_SAME_RATIO))

    failed = [lesson for lesson in lessons if lesson.result is not Result.PROMOTED]
    # Going back to knobs that were promoted away from would let two goals take turns for ever.
    abandoned = [lesson.against for lesson in lessons]
    if any(map(is_like, [present, *abandoned, *(lesson.knobs for lesson in failed)])):
        return False
    # Any knob that moved far in a trial that crashed its engine may be the cause, so none goes as far again.
    for crashed in (lesson for lesson in failed if lesson.result is Result.CRASHED):
        step, crash = offset(knobs, crashed.against), offset(crashed.knobs, crashed.against)
        suspects = abs(crash) >= abs(crash).max() / 2
        if (step[suspects] / crash[suspects] >= 0.9).any():
            return False
    return True
