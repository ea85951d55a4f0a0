"""A live trial: the guard watches it, and once it has served enough, the rule decides on its steps."""

from collections.abc import Mapping
from dataclasses import dataclass

from setpoint_tuner.deciding import guard
from setpoint_tuner.deciding.promotion import Review
from setpoint_tuner.forecast import Figures
from setpoint_tuner.observation import Observation, Outcome, Replica
from setpoint_tuner.slo import Slo, Target, Verdict, judge, recent
from setpoint_tuner.state import ActiveTrial, Baseline, Result, TrialWindow
from setpoint_tuner.twin.calibration import SLICE_SECONDS
from setpoint_tuner.twin.window import FEWEST_REQUESTS

LEASE_SECONDS = 30  # many passes of the control loop, so that only its death ends a trial
_SILENCE_SECONDS = 10  # one slow answer is no crash
_LONGEST_SECONDS = 3600  # by when its baseline is stale
_WINDOW_SECONDS = 2 * SLICE_SECONDS  # so that one whole slice is its own


@dataclass(frozen=True)
class Conclusion:
    result: Result
    reason: str
    gain: float | None = None
    measured: Figures | None = None


def baseline_of(replica: Replica, outcomes: list[Outcome], slo: Slo, now: float) -> Baseline:
    """Harm done by an earlier trial is left out, or it would lower the bar for the next."""
    own = recent([each for each in outcomes if (each.end or now) >= replica.knobs_since], slo, now)
    since = max(replica.knobs_since, min((each.end for each in own if each.end), default=now))
    judgement, backlog = judge(own, slo, now), guard.count_backlog(outcomes, since, now)
    counts = guard.count(own, slo, now)
    raised, shares = guard.raise_missed(own, judgement, slo, now)
    tolerated = guard.tolerances(counts | {guard.BACKLOG: backlog}, slo) | shares

    waits = set(slo.targets) - {Target.INTER_TOKEN}
    is_growing = backlog.bad > (1 - slo.percentile / 100) * backlog.total
    if is_overloaded := is_growing or any(counts[name].bad > counts[name].total / 2 for name in waits):
        tolerated |= dict.fromkeys(waits, 1.0)  # the queue that a trial inherits breaks them under any knobs
    is_met = judgement.verdict is Verdict.MET and not is_overloaded
    return Baseline(knobs=replica.knobs, met=is_met, tolerated=tolerated, raised=raised or None)


def conclude(
    trial: ActiveTrial, observation: Observation, slo: Slo, now: float, review: Review | None
) -> Conclusion | TrialWindow | None:
    """A `TrialWindow` moves the trial to its next stage. None while it should go on as it is."""
    replica, trial_window = observation.replica(trial.replica), trial.showing
    if disturbance := _disturbance(trial, replica, observation, now):
        return disturbance
    if replica is None or observation.outcomes is None:
        return None
    if now - trial.started > _LONGEST_SECONDS:
        return Conclusion(Result.VOIDED, "too little traffic came to decide it")

    if trial_window and trial_window.in_control:
        if not trial_window.in_review and now - trial_window.ended >= _WINDOW_SECONDS:
            return trial_window.model_copy(update={"in_review": True})
    elif (news := _own_window(trial, replica, list(observation.outcomes), slo, now)) and (
        isinstance(news, Conclusion) or not (trial_window and trial_window.in_review)
    ):
        return news
    if trial_window and review:
        return _verdict(trial_window, review, now, has_peers=len(observation.replicas) > 1)
    return None


def _disturbance(
    trial: ActiveTrial, replica: Replica | None, observation: Observation, now: float
) -> Conclusion | None:
    if trial.replica not in observation.members or len(observation.members) != trial.fleet_size:
        return Conclusion(Result.VOIDED, "the replicas changed")
    if replica and replica.instance != trial.instance:
        return Conclusion(Result.CRASHED, "the engine restarted")
    if replica is None:
        is_dead = trial.silent_since is not None and now - trial.silent_since > _SILENCE_SECONDS
        return Conclusion(Result.CRASHED, "the engine stopped answering") if is_dead else None
    if replica.lease != trial.lease or replica.knobs != trial.knobs_in_force:
        return Conclusion(Result.VOIDED, "its lease ended, or the engine refused its knobs")
    if observation.outcomes is None:
        return Conclusion(Result.VOIDED, "the gateway stopped answering, so harm could go unseen")
    return None


def _own_window(
    trial: ActiveTrial, replica: Replica, outcomes: list[Outcome], slo: Slo, now: float
) -> Conclusion | TrialWindow | None:
    """Harm, or the ended window once there is enough to review."""
    steps, tolerated = replica.steps_since(trial.started), _tolerated(trial.baseline, slo)
    # What the gateway shed reached no replica, but may be this one's doing.
    here = [each for each in outcomes if each.engine == replica.url or (not each.engine and each.was_lost)]
    own = [each for each in here if each.is_judged and (each.dispatch or each.arrival) >= trial.started]
    # Behind a long queue, requests that arrived earlier are the ones that the trial serves.
    served = [
        each for each in here if each.is_judged and (each.first_token or each.end or 0) >= trial.started
    ]
    slo = Slo(slo.percentile, {**slo.targets, **(trial.baseline.raised or {})})
    slo = slo.without((trial.prediction and trial.prediction.leaves_out) or ())
    waits = guard.count(own, slo, now)
    counts = guard.count(served, slo, now) | {
        name: waits[name] for name in slo.targets if name is not Target.INTER_TOKEN
    }
    counts[guard.BACKLOG] = guard.count_backlog(outcomes, trial.started, now)
    judgement = judge(own, slo, now)
    rate = sum(step.sampled for step in steps) / (now - steps[0].start) if steps else 0.0
    measured = Figures.of(rate, {name: each.seconds for name, each in judgement.readings.items()})

    if any(step.out_of_memory for step in steps):
        return Conclusion(Result.CRASHED, "a step ran out of memory", measured=measured)
    if harm := guard.harm(counts, tolerated):
        return Conclusion(Result.ROLLED_BACK, harm, measured=measured)
    # An SLO that held must be shown to hold still.
    is_enough = now - trial.started >= _WINDOW_SECONDS and counts[guard.LOST].total >= FEWEST_REQUESTS
    if (
        is_enough
        and guard.is_cleared(counts, tolerated)
        and (not trial.baseline.met or judgement.verdict is Verdict.MET)
    ):
        return TrialWindow(measured=measured, ended=now, in_control=False, in_review=True)
    return None


def _verdict(
    trial_window: TrialWindow, review: Review, now: float, *, has_peers: bool
) -> Conclusion | TrialWindow:
    gain, reason = review.comparison.gain, f"its steps show {review.comparison}"
    if review.comparison.passes:
        return Conclusion(Result.PROMOTED, reason, gain, trial_window.measured)
    # The machine may have slowed instead.
    if review.slower_by > 1 and not (has_peers or trial_window.in_control):
        return trial_window.model_copy(update={"ended": now, "in_control": True, "in_review": False})
    return Conclusion(Result.NO_GAIN, reason, gain, trial_window.measured)


def _tolerated(baseline: Baseline, slo: Slo) -> Mapping[str, float]:
    """A trial that 0.1.0 began has only the targets that held, and the share that was lost."""
    if baseline.tolerated is not None:
        return baseline.tolerated
    control: dict[str, guard.Count] = {name: guard.Count(0, 0) for name in baseline.holding or ()}
    lost = guard.Count((baseline.lost_share or 0) * slo.requests_needed, slo.requests_needed)
    return guard.tolerances({**control, guard.LOST: lost}, slo)
