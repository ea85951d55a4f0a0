"""Keeps one deployment's twin fitted, and puts questions to it in other processes. It is all a cache."""

import logging
import math
import statistics
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, replace
from itertools import takewhile
from typing import Any

from setpoint_engine.core.knobs import Knobs
from setpoint_tuner.advice import Advice, Review
from setpoint_tuner.candidates import least_replayed_gain, lessons_of
from setpoint_tuner.forecast import Check, Forecast, cost_of_a_million, rounded
from setpoint_tuner.observation import Observation, Outcome
from setpoint_tuner.policy import Mode, Policy
from setpoint_tuner.pool import Pool
from setpoint_tuner.pool import SearchPool as SearchPool
from setpoint_tuner.slo import Slo, Target, is_surely_missed, read
from setpoint_tuner.state import ActiveTrial, Result, TunerState
from setpoint_tuner.twin.calibration import Calibration
from setpoint_tuner.twin.questions import Assessment, Findings, Question, assess, find, review
from setpoint_tuner.twin.window import Mix, live_workload, since_last_shift
from setpoint_tuner.workload import Workload

logger = logging.getLogger(__name__)

_WINDOW_REQUESTS = 1200
_REQUESTS_WHILE_MET = 120  # with nothing wrong there is no hurry, and a small window would mislead
_WINDOW_GROWTH = 4
_LOOK_SECONDS, _FORECAST_SECONDS, _RETRY_SECONDS, _PATIENCE_SECONDS = 6, 60, 300, 120
_TRUSTED_ERROR = 0.3
_SPEED_CHANGE = 1.3
_CHECKS_KEPT = 12


@dataclass(frozen=True)
class _Subject:
    """What a search was about. When any of it changes, its findings lapse."""

    knobs: Knobs
    rules: str
    trials_run: int


@dataclass(frozen=True)
class _Search:
    subject: _Subject
    question: Question
    findings: Findings | None = None


class Advisor:
    def __init__(self, pool: Pool) -> None:
        self._pool = pool
        self._engine = ""
        self._start_over()

    def _start_over(self) -> None:
        self._calibration = Calibration()
        self._job: tuple[Future[Any], Callable[[Any], None]] | None = None
        self._search: _Search | None = None
        self._forecast: Forecast | None = None
        self._review: Review | None = None
        self._traffic_since = -math.inf
        self._looked_at = self._asked_at = self._failed_at = -math.inf
        self._is_collecting = True

    def advise(
        self, state: TunerState, observation: Observation, policy: Policy, now: float
    ) -> Advice | None:
        """Never waits. None when the twin has nothing to say, and isn't about to."""
        if not observation.replicas or observation.outcomes is None or now < self._failed_at + _RETRY_SECONDS:
            return None
        if self._engine != state.subject:
            self._engine = state.subject
            self._start_over()
        self._forecast = self._forecast or state.forecast
        self._calibration.observe(observation.replicas, state.trial)
        self._collect(now)

        subject = _Subject(state.knobs, state.rules, state.trials_run)
        if self._search and self._search.subject != subject and not state.trial:
            self._search, self._looked_at = None, -math.inf
        if not self._job and now - self._looked_at >= _LOOK_SECONDS:
            # Once there are findings, only new traffic can call for more, and that comes slowly.
            self._looked_at = now + (_LOOK_SECONDS if self._search and not state.trial else 0)
            self._asked_at = now
            self._ask(subject, state, observation, policy, now)
        findings = self._search.findings if self._search else None
        is_searching = not findings and not self._is_collecting
        since = max(self._lessons_since, state.spec_changed_at or 0)
        latest = (
            each for each in reversed(state.trials) if each.ended > since and each.result is not Result.VOIDED
        )
        misses = len(list(takewhile(lambda each: each.result is not Result.PROMOTED, latest)))
        is_overdue = bool(self._job) and now - self._asked_at > _PATIENCE_SECONDS
        return Advice(
            self._forecast, findings, self._review, is_searching, self._is_collecting, misses, is_overdue
        )

    @property
    def _lessons_since(self) -> float:
        """What failed on other traffic, or on other hardware, says nothing of this."""
        return max(self._traffic_since, self._calibration.since)

    def _collect(self, now: float) -> None:
        if self._job and self._job[0].done():
            (future, take), self._job = self._job, None
            try:
                take(future.result())
            except Exception as error:  # live results alone can carry on
                logger.warning("The twin failed, and will be asked again in a while: %r", error)
                self._search, self._failed_at = None, now

    def _ask(
        self, subject: _Subject, state: TunerState, observation: Observation, policy: Policy, now: float
    ) -> None:
        trial, outcomes, replicas = state.trial, observation.outcomes or (), len(observation.replicas)
        if trial and not self._awaits_review(trial):
            return
        is_missed = is_surely_missed(outcomes, policy.slo, now)
        shift = since_last_shift(outcomes, _WINDOW_REQUESTS, is_urgent=is_missed)
        self._traffic_since = max(self._traffic_since, shift)
        workload = live_workload(outcomes, replicas, since=self._traffic_since, most=_WINDOW_REQUESTS)
        self._is_collecting = workload is None or not self._calibration.is_ready
        if workload is None or self._is_collecting:
            self._search = None
            return

        def question() -> Question:
            cost, error = self._calibration.refit(observation.replicas)
            config = observation.replicas[0].config
            # A trial that began as a rescue isn't held to more because it has brought the SLO back.
            is_urgent = is_missed or bool(trial and not trial.baseline.met)
            least = least_replayed_gain(len(workload.requests), is_urgent=is_urgent)
            return Question(config, policy, state.knobs, workload, cost, error, int(now) % 2**31, least)

        if trial:
            self._start_review(question(), trial)
        elif policy.mode is not Mode.DISABLED and self._needs_search(workload):
            self._search = None
            self._is_collecting = not is_missed and replicas * len(workload.requests) < _REQUESTS_WHILE_MET
            if not self._is_collecting:
                self._start_search(_Search(subject, question()), state, observation, now)
        elif self._needs_forecast(outcomes, policy, now):
            self._start_assessment(question(), observation, now)

    def _awaits_review(self, trial: ActiveTrial) -> bool:
        is_reviewed = self._review is not None and self._review.trial == trial.number
        return bool(trial.showing and trial.showing.in_review) and not is_reviewed

    def _needs_search(self, workload: Workload) -> bool:
        if not (self._search and (findings := self._search.findings)):
            return True
        asked = self._search.question
        then, now = Mix.of(asked.workload), Mix.of(workload)
        has_grown = (
            now.requests >= min(_WINDOW_GROWTH * then.requests, _WINDOW_REQUESTS) > 1.5 * then.requests
        )
        is_now_safe = findings.withheld is not None and workload.tokens_per_second < 0.8 * min(
            findings.best_capacity, asked.workload.tokens_per_second
        )
        has_new_speed = not 1 / _SPEED_CHANGE < self._calibration.slowness_against(asked.cost) < _SPEED_CHANGE
        return now.differs_from(then) or has_grown or is_now_safe or has_new_speed

    def _needs_forecast(self, outcomes: Sequence[Outcome], policy: Policy, now: float) -> bool:
        if not (last := self._forecast):
            return True
        is_repriced = last.cost_per_million_tokens != cost_of_a_million(policy.hourly_price, last.offered)
        age, news = now - last.time, sum(each.arrival > last.time for each in outcomes)
        is_old = age >= _FORECAST_SECONDS and (news >= last.requests / 5 or (news and age >= _RETRY_SECONDS))
        return bool(is_old or is_repriced)

    def _start_search(self, search: _Search, state: TunerState, observation: Observation, now: float) -> None:
        publish = self._publisher(search.question, observation, now)

        def take(findings: Findings) -> None:
            if self._search is search:
                self._search = replace(search, findings=findings)
                publish(findings.present)
                if self._forecast and findings.explanation:
                    self._forecast = self._forecast.model_copy(update={"explanation": findings.explanation})

        lessons = [each for each in lessons_of(state, now) if each.started >= self._lessons_since]
        self._search = search
        self._job = (self._pool.submit(find, search.question, self._calibration.timings, lessons), take)

    def _start_assessment(self, question: Question, observation: Observation, now: float) -> None:
        publish = self._publisher(question, observation, now)

        def take(assessment: Assessment) -> None:
            publish(assessment)
            if self._search and self._search.findings:
                findings = replace(self._search.findings, present=assessment)
                self._search = replace(self._search, findings=findings)

        near = self._forecast and self._forecast.capacity
        self._job = (self._pool.submit(assess, question, near or 0), take)

    def _start_review(self, question: Question, trial: ActiveTrial) -> None:
        if (penalty := self._calibration.unexplained_slowness(question.cost)) is None:
            self._review = Review(trial.number, None)
            return

        def take(gain: float) -> None:
            self._review = Review(trial.number, round(gain / penalty, 3), question.least_gain)

        if trial.prediction:
            self._job = (self._pool.submit(review, question, trial.knobs, trial.prediction), take)

    def _publisher(
        self, question: Question, observation: Observation, now: float
    ) -> Callable[[Assessment], None]:
        workload, price = question.workload, question.policy.hourly_price
        measured = _measured(observation, question, now)

        def publish(assessment: Assessment) -> None:
            last, offered = self._forecast, rounded(workload.tokens_per_second)
            checks = list(last.checks) if last else []
            if measured and math.isfinite(predicted := assessment.now.seconds.get(measured[0], math.inf)):
                target, seconds = measured
                checks.append(Check(time=now, target=target, predicted=rounded(predicted), measured=seconds))
            errors = [abs(each.predicted / each.measured - 1) for each in checks[-_CHECKS_KEPT:]]
            capacity = None if workload.clients else rounded(assessment.capacity)
            self._forecast = Forecast(
                time=now,
                requests=len(workload.requests),
                clients=workload.clients,
                trusted=question.error <= _TRUSTED_ERROR,
                step_error=round(question.error, 3),
                latency_error=round(statistics.median(errors), 3) if errors else None,
                offered=offered,
                capacity=capacity,
                headroom=None if capacity is None else round(capacity / offered - 1, 2),
                cost_per_million_tokens=cost_of_a_million(price, offered),
                cost_at_capacity=cost_of_a_million(price, capacity),
                checks=checks[-_CHECKS_KEPT:],
                explanation=last.explanation if last else None,
            )

        return publish


def _measured(observation: Observation, question: Question, now: float) -> tuple[Target, float] | None:
    """The tightest target over the window that the twin replays, if these knobs served nearly all of it."""
    replicas, policy = observation.replicas, question.policy
    ended = sorted((each for each in observation.outcomes or () if each.end), key=lambda each: each.end or 0)
    window = ended[-len(question.workload.requests) * len(replicas) :]
    since = max(replica.knobs_since for replica in replicas)
    own = [each for each in window if each.arrival >= since]
    if len(own) < max(policy.slo.requests_needed, 0.5 * len(window)):
        return None
    slo = policy.slo if policy.slo.targets else Slo(policy.slo.percentile, {Target.LATENCY: math.inf})
    readings = {target: read(own, target, slo, now).seconds or 0 for target in slo.targets}
    target = max(readings, key=lambda name: readings[name] / slo.targets[name])
    return (target, rounded(readings[target])) if 0 < readings[target] < math.inf else None
