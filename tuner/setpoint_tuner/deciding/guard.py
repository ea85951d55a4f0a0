"""The one guard: does an arm serve its requests worse than the SLO, or than its control, allows?

Each check is a share of requests that may go wrong. The evidence against that share is a likelihood ratio,
mixed over all worse shares. By Ville's inequality it seldom grows large by chance, however often it is read.
"""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from scipy.special import betaincc, betaincinv, betaln, xlog1py, xlogy

from setpoint_tuner.forecast import Figures
from setpoint_tuner.observation import Outcome
from setpoint_tuner.slo import Judgement, Slo, Target, Verdict, format_seconds, judge, read, samples

LOST, BACKLOG = "lost", "backlog"  # checks, beside one for each target
FALSE_ALARMS = 0.01  # the chance that a check ever fires on an arm that is within its tolerance
_BUNCH = 5  # one burst delays several requests, so this many waits are one piece of evidence
_LOSSES_TOLERATED = 0.01  # clients' own faults and restarts elsewhere lose a few under any knobs
_CLEARLY_SLOWER = 1.5  # with no SLO, the targets are the control's own percentiles times this


class Count(NamedTuple):
    """In independent samples, so it needn't be whole."""

    bad: float
    total: float

    @property
    def upper_share(self) -> float:
        """What a control may really do, given how little of it was seen."""
        return float(betaincinv(self.bad + 1, self.total - self.bad + 1, 0.9))

    def evidence_against(self, share: float) -> float:
        """The logarithm of how many times likelier this count is under some worse share."""
        if share >= 1 or not self.total:
            return -math.inf
        bad, good = self.bad, self.total - self.bad
        mixed = betaln(bad + 1, good + 1) + math.log(max(betaincc(bad + 1, good + 1, share), 1e-300))
        return float(mixed - xlogy(bad, share) - xlog1py(good + 1, -share))


def count(outcomes: Sequence[Outcome], slo: Slo, now: float) -> dict[str, Count]:
    ended = [each for each in outcomes if each.is_judged and each.end]
    counts = {LOST: Count(sum(each.was_lost for each in ended), len(ended))}
    for target, limit in slo.targets.items():
        values = samples(outcomes, target, limit, now)
        total = len(ended) if target is Target.INTER_TOKEN else len(values) / _BUNCH
        counts[target] = Count(total * float(np.mean(values > limit)), total) if len(values) else Count(0, 0)
    return counts


def count_backlog(outcomes: Sequence[Outcome], since: float, now: float) -> Count:
    """Of the first half's arrivals, the growth in the queue that outlasts the second half."""
    judged = [each for each in outcomes if each.is_judged]
    moments = np.array([since, *np.linspace((since + now) / 2, now, 20)])
    arrived = np.sort([each.arrival for each in judged]).searchsorted(moments)
    ends = [each.end or math.inf for each in judged]
    starts = [each.first_token or end for each, end in zip(judged, ends, strict=True)]
    # Both must grow: other knobs also move requests between waiting and running, with no harm.
    queues = [arrived - np.sort(left).searchsorted(moments) for left in (starts, ends)]
    growth = min(queue[1:].min() - queue[0] for queue in queues)
    return Count(max(0, growth) / _BUNCH, (arrived[1] - arrived[0]) / _BUNCH)


def tolerances(control: Mapping[str, Count], slo: Slo) -> dict[str, float]:
    """What the SLO allows or, where the control does worse than that, what the control does."""
    tolerated = {}
    for check, seen in control.items():
        allowed = _LOSSES_TOLERATED if check == LOST else 1 - slo.percentile / 100
        tolerated[check] = round(allowed if seen.bad <= allowed * seen.total else seen.upper_share, 6)
    return tolerated


def raise_missed(
    control: Sequence[Outcome], judgement: Judgement, slo: Slo, now: float
) -> tuple[dict[Target, float], dict[str, float]]:
    """Each target that the control misses, raised to what it gives, and the share that may miss that."""
    raised = Figures.of(0, {name: judgement.readings[name].seconds for name in judgement.missed}).seconds
    counts = count(control, Slo(slo.percentile, raised), now)
    return raised, {name: round(counts[name].upper_share, 6) for name in raised}


def harm(arm: Mapping[str, Count], tolerated: Mapping[str, float]) -> str | None:
    """Why the arm must be stopped, if it must."""
    for check, seen in arm.items():
        if seen.evidence_against(tolerated.get(check, 1)) > -math.log(FALSE_ALARMS):
            share = f"{seen.bad / seen.total:.0%}"
            reasons = {
                LOST: f"{seen.bad:.0f} of {seen.total:.0f} requests were lost",
                BACKLOG: f"it can't keep up with the load, of which {share} is left waiting",
            }
            return reasons.get(check, f"it broke {check}, which {share} missed")
    return None


def is_cleared(arm: Mapping[str, Count], tolerated: Mapping[str, float]) -> bool:
    """No check leans towards harm. The caller decides how many requests that takes."""
    return all(seen.evidence_against(tolerated.get(check, 1)) <= 0 for check, seen in arm.items())


def beside(
    arm: Sequence[Outcome], control: Sequence[Outcome], slo: Slo, now: float
) -> tuple[dict[str, Count], dict[str, float]]:
    """What `harm` and `is_cleared` take, for an arm and a control that serve at the same time."""
    if not slo.targets:
        readings = {target: read(control, target, slo, now) for target in Target}
        known = {name: each.seconds for name, each in readings.items() if each.verdict is Verdict.MET}
        slo = Slo(
            slo.percentile, {name: _CLEARLY_SLOWER * seconds for name, seconds in known.items() if seconds}
        )
    seen, controls = count(arm, slo, now), count(control, slo, now)
    tolerated = tolerances(controls, slo)
    raised, shares = raise_missed(control, judge(control, slo, now), slo, now)
    at_raised = count(arm, Slo(slo.percentile, raised), now)
    for name, seconds in raised.items():
        check = f"{name} at the {format_seconds(seconds)} that the others give"
        seen[check], tolerated[check] = at_raised[name], shares[name]
        if controls[name].bad == controls[name].total:  # then no share of misses is worse
            tolerated[name] = 1
    return seen, tolerated
