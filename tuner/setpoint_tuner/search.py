"""The search when the twin can't be believed: Optuna, in small steps, on live results alone."""

import math
from collections.abc import Iterator, Sequence
from typing import Protocol

from setpoint_engine.core.knobs import Knob, Knobs
from setpoint_tuner.candidates import VIOLATIONS, is_new, is_servable, lessons_of, to_knobs
from setpoint_tuner.diagnosis import Diagnosis
from setpoint_tuner.policy import Policy
from setpoint_tuner.region import trust_region
from setpoint_tuner.state import FinishedTrial, Result, TunerState

_REACHES = (1, 0.5, 0.25)
_ASKS = 6


class CandidateSource(Protocol):
    def __call__(self, diagnosis: Diagnosis, state: TunerState, policy: Policy, now: float) -> Knobs | None:
        """Knobs within the policy's bounds that are worth a live trial, if there are any."""


def search_nearby(diagnosis: Diagnosis, state: TunerState, policy: Policy, now: float) -> Knobs | None:
    """The study is rebuilt from the trial history each time."""
    import optuna  # an operator whose twins are all believed never needs it

    optuna.logging.set_verbosity(optuna.logging.ERROR)
    between, lessons = optuna.distributions.FloatDistribution, lessons_of(state, now)
    seed = (state.trials_run + int(now)) % 2**32  # with a constant one, a rebuilt study would repeat itself
    # No start-up trials: they are drawn with no regard to what has failed.
    guided = optuna.samplers.TPESampler(
        n_startup_trials=0, multivariate=False, constant_liar=False, seed=seed
    )
    study = optuna.create_study(direction="maximize")
    study.add_trials(
        optuna.trial.create_trial(
            params=knobs.by_name(),
            distributions={knob.value: between(1e-9, 1e9, log=True) for knob in Knob},
            value=score,
            constraints={"harm": violation},
        )
        for knobs, score, violation in _scored(lessons, state.knobs)
    )

    # Each failed trial halves the reach, and so does a region with nothing left to try.
    first, replica = state.failures % len(_REACHES), diagnosis.replica
    for reach in _REACHES[first:] + _REACHES[:first]:
        region = trust_region(diagnosis, policy, reach=reach)
        # With few trials to learn from, TPE can keep offering the present knobs.
        for sampler in [guided] * _ASKS + [optuna.samplers.RandomSampler(seed)] * _ASKS:
            study.sampler = sampler
            params = study.ask({knob.value: between(*ends, log=True) for knob, ends in region.items()}).params
            knobs = to_knobs(params, state.knobs, policy)
            if is_servable(knobs, replica.knobs, replica.config) and is_new(knobs, state.knobs, lessons):
                return knobs
    return None


def _scored(lessons: Sequence[FinishedTrial], present: Knobs) -> Iterator[tuple[Knobs, float, float]]:
    """A trial's gain is over the knobs of its day, so gains are chained to put all on one scale."""
    level = 0.0
    yield lessons[0].against if lessons else present, level, 0.0
    for lesson in lessons:
        score = level + math.log(lesson.gain or 1)
        yield lesson.knobs, score, VIOLATIONS.get(lesson.result, 0.0)
        if lesson.result is Result.PROMOTED:
            level = score
