"""The verdict on a canary. The statistics are the tuner's guard's."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

from setpoint_tuner.deciding import guard
from setpoint_tuner.observation import Outcome
from setpoint_tuner.slo import Slo, Target, format_seconds, read

_MOST_KEPT = 4096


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
        # A failure counts against a canary even if a stable engine then served the client.
        seen = [
            replace(each, counted=True) if each.ending == "failed" else each
            for each in recent
            if each.arrival >= since and each.engine in canaries
        ]
        return Arms(
            [each for each in (*kept, *seen) if each.arrival >= since][-_MOST_KEPT:],
            [each for each in recent if each.arrival >= since and each.engine in stable],
        )


@dataclass(frozen=True)
class Verdict:
    harm: str | None
    is_cleared: bool
    requests: int
    evidence: str
    has_enough: bool  # requests, on both revisions

    @property
    def is_doubtful(self) -> bool:
        return self.has_enough and not self.is_cleared


def judge(arms: Arms, slo: Slo, now: float) -> Verdict:
    seen = guard.beside(arms.canary, arms.stable, slo, now)
    requests, controls = (_ended(each) for each in (arms.canary, arms.stable))
    has_enough = min(requests, controls) >= slo.requests_needed
    is_cleared = has_enough and guard.is_cleared(*seen)
    evidence = f"Canary: {_figures(arms.canary, slo, now)}. Stable: {_figures(arms.stable, slo, now)}."
    return Verdict(guard.harm(*seen), is_cleared, requests, evidence, has_enough)


def _ended(outcomes: Sequence[Outcome]) -> int:
    """A hang-up shows nothing of how it would have gone."""
    return sum(each.is_judged and each.ending not in (None, "abandoned") for each in outcomes)


def _figures(outcomes: Sequence[Outcome], slo: Slo, now: float) -> str:
    served = [each for each in outcomes if not each.was_lost]
    readings = {target: read(served, target, slo, now).seconds for target in slo.targets or Target}
    times = (f"p{slo.percentile:g} {name} {format_seconds(each)}" for name, each in readings.items() if each)
    lost = sum(each.is_judged and each.was_lost for each in outcomes)
    still_open = sum(each.is_judged and each.end is None for each in outcomes)
    return ", ".join(
        [f"{_ended(outcomes)} requests ended", f"{lost} lost", f"{still_open} still open", *times]
    )
