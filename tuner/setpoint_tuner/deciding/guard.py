"""The one guard, for trials and canaries: does an arm serve its requests worse than its control?

Each check is a share of requests, or of gaps, that go wrong. `evidence` says what a count of them shows.
"""

from collections.abc import Mapping
from dataclasses import dataclass

from setpoint_tuner.evidence import Samples, Tally
from setpoint_tuner.outcomes import Requests
from setpoint_tuner.slo import Slo, Target, format_seconds, percentile, samples

FAILED, BACKLOG = "failed", "backlog"  # checks, beside one for each target
_FAILURES_TOLERATED = 0.01  # clients' own faults and restarts elsewhere lose a few under any knobs
_MARGIN = 1.1  # times what the control misses, and then the SLO's allowance on top

Tallies = Mapping[str, Tally]


def limits_for(control: Requests, slo: Slo, now: float) -> Slo:
    """Where most of the control misses a target, its median takes the target's place, or all would miss."""
    served = control[control.is_judged & ~control.is_lost]
    medians = {name: percentile(served, name, Slo(50, slo.targets), now) or 0 for name in slo.targets}
    return Slo(slo.percentile, {name: max(limit, medians[name]) for name, limit in slo.targets.items()})


def count(requests: Requests, limits: Slo, now: float) -> dict[str, Tally]:
    judged = requests[requests.is_judged]
    tallies = {FAILED: Samples.of(judged.arrival, judged.is_failed, ~judged.is_open).tally()}
    return tallies | {
        name: samples(judged, name, limit, now).tally() for name, limit in limits.targets.items()
    }


@dataclass(frozen=True)
class Guard:
    limits: Slo
    control: Tallies

    def harm(self, arm: Tallies) -> str | None:
        """Why the arm must be stopped, if it must."""
        for check, seen in arm.items():
            if seen.is_above(self._tolerated(check)):
                if check == FAILED:
                    return f"{seen.share:.0%} of its requests were lost"
                if check == BACKLOG:
                    return f"it can't keep up with the load, of which {seen.share:.0%} is left waiting"
                limit = format_seconds(self.limits.targets[Target(check)])
                return f"it broke {check}: {seen.share:.0%} missed {limit}"
        return None

    def leans_to_harm(self, arm: Tallies) -> bool:
        return any(seen.share > self._tolerated(check) for check, seen in arm.items())

    def is_cleared(self, arm: Tallies) -> bool:
        """It is shown to miss each target no more than the control does, within the margin."""
        return not self.leans_to_harm(arm) and all(
            seen.is_below(self._bar(check)) for check, seen in arm.items() if check in self.limits.targets
        )

    def is_better(self, arm: Tallies) -> bool:
        return any((low := self._of_control(check).low) and seen.is_below(low) for check, seen in arm.items())

    def leans_to_better(self, arm: Tallies) -> bool:
        """If it goes on as it has, it will be shown to be better."""
        return any(seen.share < self._of_control(check).low for check, seen in arm.items())

    def _of_control(self, check: str) -> Tally:
        return self.control.get(check, Tally())

    def _bar(self, check: str) -> float:
        """Half the control's doubt is taken off, since it and the arm are seldom both at their worst."""
        control = self._of_control(check)
        return _MARGIN * (control.low + control.share) / 2 + self.limits.allowance

    def _tolerated(self, check: str) -> float:
        """What the SLO allows or, where the control does worse, the most that the control may miss."""
        allowed = _FAILURES_TOLERATED if check == FAILED else self.limits.allowance
        control = self._of_control(check)
        return allowed if control.share <= allowed else control.high
