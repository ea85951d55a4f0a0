"""A router sends less to a replica that serves badly. Its trial then looks fine, and its peers suffer."""

from setpoint_tuner.assessment import Assessment
from setpoint_tuner.deciding.guard import Guard, count
from setpoint_tuner.evidence import Samples
from setpoint_tuner.observation import Replica
from setpoint_tuner.slo import Slo
from setpoint_tuner.state import ActiveTrial

_STEERED, _SHUNNED = 0.9, 0.5  # of the share of requests that it had before


def hidden_harm(trial: ActiveTrial, replica: Replica, seen: Assessment) -> str | None:
    baseline, requests = trial.baseline, seen.observation.requests
    if baseline.met and seen.crowding:
        return f"the SLO had been met, and while it ran {seen.crowding.lower()}"
    everyone = requests[requests.arrival >= trial.started]
    routed = everyone[~everyone.went_to([None])]
    own = Samples.of(routed.arrival, routed.went_to([replica.url])).tally()
    if not (baseline.share and own.is_below(_STEERED * baseline.share)):
        return None
    steered = f"the router sent it {own.share:.0%} of the requests, down from {baseline.share:.0%}"
    if own.is_below(_SHUNNED * baseline.share):
        return steered
    guard = Guard(Slo(seen.slo.percentile, baseline.limits), baseline.tallies)
    harm = guard.harm(count(everyone, guard.limits, seen.now))
    return harm and f"{steered}, and over all the replicas {harm}"
