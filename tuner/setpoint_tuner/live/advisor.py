"""Keeps one deployment's twin fitted, and runs its jobs in other processes. It is a cache, with no policy."""

import logging
import math
from concurrent.futures import Future

from setpoint_tuner.deciding.agenda import Advice, next_job
from setpoint_tuner.live.pool import Pool
from setpoint_tuner.observation import Observation
from setpoint_tuner.policy import Policy
from setpoint_tuner.state import TunerState
from setpoint_tuner.twin.calibration import Calibration

logger = logging.getLogger(__name__)

_RETRY_SECONDS = 30


class Advisor:
    def __init__(self, pool: Pool) -> None:
        self._pool = pool
        self._subject = ""
        self._calibration = Calibration()
        self._job: tuple[Future[Advice], object] | None = None  # with what it is about
        self._failed_at = -math.inf

    def advise(self, state: TunerState, observation: Observation, policy: Policy, now: float) -> Advice:
        """Never waits. Each answer is given once, and only if it is still about the same thing."""
        if self._subject != state.subject:
            self._subject, self._calibration = state.subject, Calibration()
        self._calibration.observe(observation.replicas)
        about = (
            state.subject,
            state.rules,
            state.knobs,
            state.trials_run,
            state.trial and state.trial.showing is None,
        )
        if self._job and self._job[0].done():
            (future, asked_about), self._job = self._job, None
            if error := future.exception():
                logger.warning("The twin failed, and will be asked again: %r", error)
                self._failed_at = now
            elif asked_about == about:
                return future.result()
        is_free = not self._job and now >= self._failed_at + _RETRY_SECONDS
        if is_free and (job := next_job(state, observation, policy, now, self._calibration)):
            self._job = (self._pool.submit(job), about)
        return Advice()
