"""Decides what a trial should be for, if anything, and records how the present knobs do on that."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from setpoint_tuner.observation import Outcome, Replica
from setpoint_tuner.slo import GAPS_PER_SAMPLE, Judgement, Slo, Target, Verdict, judge, recent, samples
from setpoint_tuner.state import Baseline, Estimate, Goal
from setpoint_tuner.steps import RUNAWAY, StepWindow

FEWEST_WAITS = 20
WAIT_TARGETS = (Target.LATENCY, Target.FIRST_TOKEN)


@dataclass(frozen=True)
class Diagnosis:
    replica: Replica
    window: StepWindow
    goal: Goal
    baseline: Baseline
    backlog_growth: float = 1.0


@dataclass(frozen=True)
class NothingToTry:
    reason: str
    is_settled: bool = False


_RECOVERING = NothingToTry("The SLO was missed, but the latest traffic doesn't show it.")


def diagnose(
    replica: Replica,
    outcomes: Sequence[Outcome],
    slo: Slo,
    now: float,
    *,
    resting_from: Goal | None = None,
    aim: Goal | None = None,
) -> Diagnosis | NothingToTry:
    """With an `aim`, the goal is already chosen, and only its baseline is wanted."""
    window = StepWindow(replica.steps_at_knobs)
    growth = window.backlog_growth(outcomes) if window.is_enough else 1.0
    was_missed = bool(judge(recent(outcomes, slo, now), slo, now).missed)
    # Harm done by an earlier trial would otherwise lower the bar for the next.
    outcomes = recent([each for each in outcomes if (each.end or now) >= replica.knobs_since], slo, now)
    judgement = judge(outcomes, slo, now)
    if not window.is_enough or window.is_stale(now):
        return NothingToTry("Too little traffic has run lately under these knobs to measure them.")
    goal = aim or _choose_goal(window, outcomes, judgement, slo, now)
    if isinstance(goal, NothingToTry):
        return _RECOVERING if was_missed and judgement.verdict is Verdict.MET else goal
    broken = set(judgement.missed)
    waits = set(WAIT_TARGETS) & slo.targets.keys()
    is_overloaded = bool(waits) and window.queue_stands and (bool(waits & broken) or growth > RUNAWAY)
    if goal is resting_from is Goal.SHORTER_GAPS and is_overloaded:
        goal = Goal.THROUGHPUT  # the gaps have defeated the search, and the queue may not
    own = [each for each in outcomes if each.arrival >= replica.knobs_since]  # as a trial's will be
    if (measure := measure_goal(goal, window, own, slo, window.prefill_per_token, now)) is None:
        return NothingToTry("Too few requests have ended to measure these knobs.")

    if goal is Goal.SHORTER_GAPS or (aim and breaks_gap_target(window, slo)):
        broken.add(Target.INTER_TOKEN)
    if is_overloaded:
        # The backlog will break these under any knobs, if it hasn't yet.
        broken.update(WAIT_TARGETS)
    baseline = Baseline(
        knobs=replica.knobs,
        measure=measure,
        prefill_per_token=window.prefill_per_token,
        prefill_tokens=window.prefill_tokens,
        recomputed_share=window.recomputed_share,
        lost_share=sum(outcome.was_lost for outcome in outcomes) / max(1, len(outcomes)),
        holding=[target for target in slo.targets if target not in broken],
        met=judgement.verdict is Verdict.MET and not is_overloaded,
        overloaded_at=window.throughput(window.prefill_per_token).value if is_overloaded else None,
    )
    return Diagnosis(replica, window, goal, baseline, growth)


def measure_goal(
    goal: Goal,
    window: StepWindow,
    outcomes: Sequence[Outcome],
    slo: Slo,
    prefill_per_token: float,
    now: float,
) -> Estimate | None:
    if goal in (Goal.THROUGHPUT, Goal.CAPACITY):
        return window.throughput(prefill_per_token)
    if goal is Goal.SHORTER_GAPS:
        return window.gap(slo.percentile)
    # The typical wait as a share of its target: a tail percentile of a few dozen requests is mostly noise.
    shares = [
        np.log(np.clip(samples(outcomes, target, limit, now) / limit, 1e-3, 100))
        for target, limit in slo.targets.items()
        if target in WAIT_TARGETS
    ]
    if not shares or min(map(len, shares)) < FEWEST_WAITS:
        return None
    worst = max(shares, key=lambda logs: float(logs.mean()))
    return Estimate(value=math.exp(worst.mean()), error=float(worst.std(ddof=1)) / math.sqrt(len(worst)))


def breaks_gap_target(window: StepWindow, slo: Slo) -> bool:
    """Of a few gaps, so many must be long that a full sample would miss even if all the rest were short."""
    allowed = (1 - slo.percentile / 100) * max(window.gaps, slo.requests_needed * GAPS_PER_SAMPLE)
    return window.gaps_over(slo.targets.get(Target.INTER_TOKEN, math.inf)) > allowed


def _choose_goal(
    window: StepWindow, outcomes: Sequence[Outcome], judgement: Judgement, slo: Slo, now: float
) -> Goal | NothingToTry:
    # Gaps come first: only the knobs can shorten them, whereas more replicas can also drain a queue.
    gaps_reachable = window.least_gap(slo.percentile) < slo.targets.get(Target.INTER_TOKEN, 0)
    if gaps_reachable and breaks_gap_target(window, slo) and judgement.verdict is not Verdict.MET:
        return Goal.SHORTER_GAPS
    if judgement.verdict is Verdict.UNKNOWN:
        return NothingToTry("Too few requests have ended to judge the SLO.")
    if window.queue_stands:
        return Goal.THROUGHPUT
    if judgement.verdict is Verdict.MET:
        return NothingToTry("No target is missed and no queue stands, so there is nothing to gain.", True)
    if Target.INTER_TOKEN in judgement.missed and not gaps_reachable:
        return NothingToTry(
            f"{Target.INTER_TOKEN} is out of reach: even the smallest steps take longer.", True
        )
    latest = sorted(outcomes, key=lambda outcome: outcome.arrival)[-FEWEST_WAITS:]
    if set(judge(latest, slo, now).missed) & set(WAIT_TARGETS):
        return Goal.SHORTER_WAITS
    return _RECOVERING
