"""Keeps one deployment's twin fitted, and has other processes answer the tuner's questions. It is a cache."""

import logging
import math
from concurrent.futures import Future
from functools import partial
from typing import NamedTuple

from setpoint_tuner.assessment import Assessment
from setpoint_tuner.deciding.agenda import ANSWERS, Advice, Ask, question_for
from setpoint_tuner.deciding.promotion import Findings, Question, Review
from setpoint_tuner.estimating.prior import prior_for
from setpoint_tuner.live.pool import Pool
from setpoint_tuner.policy import Policy
from setpoint_tuner.state import TunerState
from setpoint_tuner.twin.calibration import Calibration
from setpoint_tuner.twin.scoring import Fit

logger = logging.getLogger(__name__)

_RETRY_SECONDS = 30
_PATIENCE_SECONDS = 15  # while the SLO is missed, for an answer on what time the engines leave


class _Job(NamedTuple):
    answer: Future[Advice]
    about: object
    asked_at: float
    is_urgent: bool


class Advisor:
    """It never waits."""

    def __init__(self, pool: Pool) -> None:
        self.pool = pool
        self._subject = ""
        self._calibration = Calibration()
        self._unscored: Fit | None = None
        self._job: _Job | None = None
        self._failed_at = -math.inf

    def answer(self, state: TunerState, seen: Assessment) -> Advice | None:
        """Each is given once, and only if it is still about the same thing."""
        if self._subject != state.subject:
            self._subject, self._calibration, self._unscored = state.subject, Calibration(), None
        self._calibration.observe(seen.observation.replicas)
        if not (self._job and self._job.answer.done()):
            return None
        (future, about, *_), self._job = self._job, None
        if error := future.exception():
            logger.warning("The twin failed, and will be asked again: %r", error)
            self._failed_at = seen.now
            return None
        if about != _about(state):
            return None
        if not isinstance(advice := future.result(), Findings):
            checks = [advice.check] if isinstance(advice, Review) else advice.forecast.checks
            # A fit stays until it has been scored, however slowly requests come.
            if not self._unscored or any(each and each.time == advice.fit.time for each in checks):
                self._unscored = advice.fit
        return advice

    def ask(self, ask: Ask, state: TunerState, seen: Assessment, policy: Policy) -> None:
        """Only a question that overloaded engines leave no time for gets to compete with them."""
        job = self._job
        is_starved = bool(
            job and ask.is_urgent and not job.is_urgent and seen.now > job.asked_at + _PATIENCE_SECONDS
        )
        if (job and not is_starved) or seen.now < self._failed_at + _RETRY_SECONDS:
            return
        if question := self.question(state, seen, policy):
            if job:
                job.answer.cancel()
            answer = self.pool.submit(partial(ANSWERS[ask.topic], question), is_urgent=is_starved)
            self._job = _Job(answer, _about(state), seen.now, is_starved)

    def question(self, state: TunerState, seen: Assessment, policy: Policy) -> Question | None:
        """None until there are steps and requests enough."""
        replicas = seen.observation.replicas
        estimate = prior_for(replicas[0].config.hardware) if replicas else None
        measurements = self._calibration.measurements(replicas, estimate)
        return question_for(state, seen, policy, measurements, self._unscored) if measurements else None


def _about(state: TunerState) -> object:
    trial = state.trial
    return state.subject, state.rules, state.knobs, state.trials_run, trial and (trial.stage, trial.reviews)
