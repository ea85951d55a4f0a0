"""Compares a canary with the stable engines. The statistics are the tuner's guard's."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

from setpoint_tuner.deciding.guard import Guard, count, limits_for
from setpoint_tuner.observation import Outcome
from setpoint_tuner.outcomes import Requests
from setpoint_tuner.slo import Slo, Target, format_seconds, percentile

_MOST_KEPT = 4096
_CLEARLY_SLOWER = 1.5  # with no SLO, the targets are the stable engines' own percentiles times this


@dataclass(frozen=True)
class Arms:
    """The requests of each revision, since the canary began."""

    canary: Sequence[Outcome] = ()
    stable: Sequence[Outcome] = ()

    def updated(
        self, recent: Sequence[Outcome], canaries: Collection[str], stable: Collection[str], since: float
    ) -> "Arms":
        """The canary's are kept past the `recent` window, in which a small share may never be enough."""
        oldest = min((each.end for each in recent if each.end), default=since)
        kept = [each for each in self.canary if each.end and each.end < oldest]
        recent = [each for each in recent if each.arrival >= since]
        seen = [_against_it(each) for each in recent if each.engine in canaries or each.diverted]
        return Arms(
            [each for each in (*kept, *seen) if each.arrival >= since][-_MOST_KEPT:],
            [each for each in recent if each.engine in stable],
        )


def _against_it(outcome: Outcome) -> Outcome:
    """What a canary failed, or had no room for, counts against it even if a stable engine then served it."""
    if outcome.diverted:
        return Outcome(outcome.arrival, outcome.end or outcome.arrival, "shed", counted=outcome.counted)
    return replace(outcome, counted=True) if outcome.ending == "failed" else outcome


@dataclass(frozen=True)
class Comparison:
    harm: str | None
    is_cleared: bool
    is_doubtful: bool  # it does worse, but not beyond chance
    requests: int
    evidence: str


def compare(arms: Arms, slo: Slo, now: float) -> Comparison:
    canary, stable = (
        Requests.of([each for each in arm if each.is_judged]) for arm in (arms.canary, arms.stable)
    )
    has_control = _ended(stable) >= slo.requests_needed
    slower = {name: _CLEARLY_SLOWER * each for name, each in _percentiles(stable, slo, now).items()}
    if has_control and not slo.targets:
        slo = Slo(slo.percentile, slower)
    limits = limits_for(stable, slo, now)
    guard = Guard(limits, count(stable, limits, now))
    so_far, whole = count(canary, limits, now), canary.whole()
    has_enough, is_worse = has_control and _ended(whole) >= slo.requests_needed, guard.leans_to_harm(so_far)
    # A target that most stable requests miss is as good as none, and shares near a half take long to compare.
    lost_causes = {name: slower[name] for name, limit in slo.targets.items() if limits.targets[name] > limit}
    bars = Slo(slo.percentile, {**slo.targets, **lost_causes})
    is_shown = Guard(bars, count(stable, bars, now)).is_cleared(count(whole, bars, now))
    is_cleared = has_enough and not is_worse and is_shown
    evidence = f"Canary: {_figures(canary, slo, now)}. Stable: {_figures(stable, slo, now)}."
    return Comparison(guard.harm(so_far), is_cleared, has_enough and is_worse, _ended(canary), evidence)


def _ended(requests: Requests) -> int:
    """A hang-up shows nothing of how it would have gone."""
    return int((requests.is_ok | requests.is_lost).sum())


def _percentiles(requests: Requests, slo: Slo, now: float) -> dict[Target, float]:
    """Of those that weren't lost, at each target or, with no SLO, at every kind."""
    served = requests[~requests.is_lost]
    return {name: each for name in slo.targets or Target if (each := percentile(served, name, slo, now))}


def _figures(requests: Requests, slo: Slo, now: float) -> str:
    readings = _percentiles(requests, slo, now)
    times = (f"p{slo.percentile:g} {name} {format_seconds(each)}" for name, each in readings.items())
    counts = {
        "requests ended": _ended(requests),
        "lost": requests.is_failed.sum(),
        "turned away": requests.is_shed.sum(),
        "still open": requests.is_open.sum(),
    }
    return ", ".join([*(f"{number} {what}" for what, number in counts.items()), *times])
