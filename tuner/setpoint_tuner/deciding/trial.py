"""A live trial: the guard watches it, and once its requests have cleared it, the twin is asked again."""

from dataclasses import dataclass

import numpy as np

from setpoint_tuner.assessment import Assessment
from setpoint_tuner.deciding.guard import BACKLOG, Guard, Tallies, count, limits_for
from setpoint_tuner.deciding.promotion import Review
from setpoint_tuner.evidence import Tally
from setpoint_tuner.forecast import TRUSTED_ERROR, Figures, Kind, Range, rounded
from setpoint_tuner.observation import Observation, Replica
from setpoint_tuner.outcomes import Requests
from setpoint_tuner.slo import LATEST_SECONDS, Slo, Target, Verdict, backlog, percentile, samples
from setpoint_tuner.state import ActiveTrial, Baseline, Result, Stage
from setpoint_tuner.twin.calibration import SLICE_SECONDS
from setpoint_tuner.twin.window import FEWEST_REQUESTS
from setpoint_tuner.upstream.steering import hidden_harm

LEASE_SECONDS = 30  # many passes of the control loop, so that only its death ends a trial
STAGE_SECONDS = 2 * SLICE_SECONDS  # so that one whole slice is its own
_SILENCE_SECONDS = 10  # one slow answer is no crash
_LONGEST_SECONDS = 3600  # by when its baseline is stale
_MOST_REVIEWS = 3
_BASELINE_VERDICTS = 5  # it rests on at most so many times the requests that a verdict needs
_MOST_VERDICTS = 20  # the same for a trial. One on the edge of the margin would otherwise never end.


@dataclass(frozen=True)
class Conclusion:
    result: Result
    reason: str
    gain: Range | None = None
    measured: Figures | None = None


def baseline_of(replica: Replica, seen: Assessment, slo: Slo) -> Baseline:
    """Harm done by an earlier trial is left out, or it would lower the bar for the next."""
    requests, now = seen.observation.requests, seen.now
    changes = (each.since for each in seen.judgement.readings.values() if each.seconds is not None)
    since = max([replica.knobs_since, *changes])
    own = requests[requests.is_judged & (requests.end >= since)][-_BASELINE_VERDICTS * slo.requests_needed :]
    limits = limits_for(own, slo, now)
    start = max(since, now - 2 * LATEST_SECONDS, requests.arrival.min(initial=now))
    tallies = count(own, limits, now) | {BACKLOG: backlog(requests, start, now)}
    return Baseline(
        knobs=replica.knobs,
        met=bool(slo.targets) and seen.judgement.verdict is Verdict.MET,
        limits={name: rounded(limit) for name, limit in limits.targets.items()},
        tallies={check: Tally(*map(rounded, tally)) for check, tally in tallies.items()},
        observed=_observed(own, replica, start, slo, now),
        share=_share_of(replica, own, seen.observation) if seen.observation.is_attached else None,
    )


def _share_of(replica: Replica, requests: Requests, observation: Observation) -> float:
    """The busiest replica gets the trial, so more than an even share was luck."""
    own, routed = requests.went_to([replica.url]).sum(), (~requests.went_to([None])).sum()
    return rounded(min(own / max(1, routed), 1 / len(observation.replicas)))


def advance(trial: ActiveTrial, seen: Assessment, review: Review | None) -> Conclusion | ActiveTrial:
    observation, now = seen.observation, seen.now
    replica = observation.replica(trial.replica)
    if disturbance := _disturbance(trial, replica, observation, now):
        return disturbance
    trial = trial.model_copy(update={"silent_since": None if replica else trial.silent_since or now})
    if replica is None:
        return trial
    if review and trial.stage is Stage.REVIEW and review.check and review.check.error <= TRUSTED_ERROR:
        trial = trial.model_copy(update={"is_borne_out": True})
    news = trial if trial.stage is Stage.CONTROL else _guarded(trial, replica, seen)
    if review and isinstance(news, ActiveTrial) and news.stage is not Stage.RUNNING:
        return _reviewed(news, review, now, has_peers=len(observation.replicas) > 1)
    return news


def _disturbance(
    trial: ActiveTrial, replica: Replica | None, observation: Observation, now: float
) -> Conclusion | None:
    if trial.replica not in observation.members:
        return Conclusion(Result.VOIDED, "its replica was removed")
    if replica is None:
        is_dead = trial.silent_since is not None and now - trial.silent_since > _SILENCE_SECONDS
        return Conclusion(Result.CRASHED, "the engine stopped answering") if is_dead else None
    if replica.instance != trial.instance:
        return Conclusion(Result.CRASHED, "the engine restarted")
    if replica.lease != trial.lease or replica.knobs != trial.knobs_in_force:
        return Conclusion(Result.VOIDED, "its lease ended, or the engine refused its knobs")
    if observation.outcomes is None:
        return Conclusion(Result.VOIDED, "the gateway stopped answering, so harm could go unseen")
    if now - trial.started > _LONGEST_SECONDS:
        return Conclusion(Result.VOIDED, "too little traffic came to decide it")
    return None


def _guarded(trial: ActiveTrial, replica: Replica, seen: Assessment) -> Conclusion | ActiveTrial:
    """It is in review for as long as its whole requests clear it."""
    requests, now, baseline = seen.observation.requests, seen.now, trial.baseline
    peers = [each.url for each in seen.observation.replicas if each is not replica]
    # The gateway's queue, and what it sheds, are a lone replica's doing. In a fleet they are everyone's.
    requests = requests.in_engine() if peers else requests
    is_here = requests.went_to([replica.url] if peers else [replica.url, None])
    here = requests[is_here & requests.is_judged & (requests.end >= trial.started)]
    own, whole = (each[each.arrival >= trial.started] for each in (here, here.whole()))

    guard = Guard(Slo(seen.slo.percentile, baseline.limits), baseline.tallies)
    if len(control := requests[requests.went_to(peers) & (requests.arrival >= trial.started)]) > len(own) / 2:
        limits = limits_for(control, seen.slo.without(seen.slo.targets.keys() - baseline.limits.keys()), now)
        guard = Guard(limits, count(control, limits, now))
    queue = {} if peers else {BACKLOG: backlog(requests, trial.started, now)}
    so_far, settled = (_count(each, guard, now, queue) for each in (own, whole))

    def ended(result: Result, reason: str) -> Conclusion:
        return Conclusion(result, reason, measured=_observed(own, replica, trial.started, seen.slo, now))

    if any(step.out_of_memory for step in replica.steps_since(trial.started)):
        return ended(Result.CRASHED, "a step ran out of memory")
    if harm := guard.harm(so_far):
        return ended(Result.ROLLED_BACK, harm)
    if seen.observation.is_attached and (harm := hidden_harm(trial, replica, seen)):
        return ended(Result.ROLLED_BACK, harm)
    if baseline.met and seen.is_missed:
        return ended(Result.ROLLED_BACK, "the SLO, which had been met, was missed while it ran")

    is_cleared = guard.is_cleared(settled) and not guard.leans_to_harm(so_far)
    has_had_its_time = len(whole) > _MOST_VERDICTS * seen.slo.requests_needed
    if not is_cleared and has_had_its_time:
        return ended(Result.NO_GAIN, "its requests never showed it to be as good as its control")
    if not is_cleared:
        return _at_stage(trial, Stage.RUNNING, now) if trial.stage is Stage.REVIEW else trial
    unreviewed = (whole.arrival >= trial.stage_since).sum() if trial.reviews else len(whole)
    is_enough = unreviewed >= FEWEST_REQUESTS * 2**trial.reviews and now - trial.stage_since >= STAGE_SECONDS
    if trial.stage is Stage.RUNNING and is_enough:
        is_borne_out = trial.is_borne_out or guard.is_better(settled)
        is_last_chance = trial.reviews + 1 >= _MOST_REVIEWS and not is_borne_out
        if is_last_chance and guard.leans_to_better(settled) and not has_had_its_time:
            return trial  # its requests may yet show what the simulator can't
        observed = _observed(whole, replica, trial.started, seen.slo, now)
        return _at_stage(trial, Stage.REVIEW, now, measured=observed, is_borne_out=is_borne_out)
    return trial


def _count(requests: Requests, guard: Guard, now: float, queue: Tallies) -> Tallies:
    """Behind a queue that it inherited, any knobs miss. So waits count from the first that was in time."""
    tallies = {**count(requests, guard.limits, now), **queue}
    if not queue or guard.control.get(BACKLOG, Tally()).share <= guard.limits.allowance:
        return tallies
    for name, limit in guard.limits.waits.items():
        waits = samples(requests, name, limit, now)
        in_time = np.flatnonzero(waits.total > waits.missed)
        tallies[name] = waits.part(slice(in_time.min(initial=len(requests)), None)).tally()
        if not len(in_time) and guard.is_better(queue):  # it is still behind, but less so
            del tallies[name]
    return tallies


def _reviewed(trial: ActiveTrial, review: Review, now: float, *, has_peers: bool) -> Conclusion | ActiveTrial:
    comparison, is_control = review.comparison, trial.stage is Stage.CONTROL

    def ended(result: Result, reason: str) -> Conclusion:
        return Conclusion(result, reason, None if comparison.from_none else comparison.gain, trial.measured)

    if not comparison.passes:
        if review.slower_by > 1 and not (has_peers or is_control):  # the machine may have slowed instead
            return _at_stage(trial, Stage.CONTROL, now)
        return ended(Result.NO_GAIN, "refitted to its steps, the simulator predicts no clear gain")
    if trial.is_borne_out:
        return ended(Result.PROMOTED, "its requests did well, and it is still predicted to gain")
    if is_control:
        return Conclusion(Result.VOIDED, "the machine slowed while it ran")
    if trial.reviews + 1 >= _MOST_REVIEWS:
        detail = f": {review.check}" if review.check else ""
        reason = "its requests weren't shown to do better, and the simulator failed to predict them"
        return ended(Result.NO_GAIN, reason + detail)
    return _at_stage(trial, Stage.RUNNING, now, reviews=trial.reviews + 1)


def _at_stage(trial: ActiveTrial, stage: Stage, now: float, **changes: object) -> ActiveTrial:
    return trial.model_copy(update={"stage": stage, "stage_since": now, **changes})


def _observed(requests: Requests, replica: Replica, since: float, slo: Slo, now: float) -> Figures:
    """Every percentile, with a target or not, since a gain may be at the cost of any."""
    steps = replica.steps_since(since)
    rate = replica.tokens_since(since) / max(1e-3, now - steps[0].start) if steps else 0.0
    return Figures.of(rate, {name: percentile(requests, name, slo, now) for name in Target}, Kind.OBSERVED)
