"""What one replica gives, in requests a second: a trusted twin's figure, a probe's, or what is observed."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean

import numpy as np

from setpoint_tuner.assessment import Assessment
from setpoint_tuner.evidence import Samples
from setpoint_tuner.forecast import Forecast, Gain, rounded
from setpoint_tuner.observation import Replica
from setpoint_tuner.outcomes import Requests
from setpoint_tuner.probing.state import Measurement
from setpoint_tuner.slo import LATEST_SECONDS, Slo, samples
from setpoint_tuner.stored import Stored, StoredKnobs, Timestamp

_ROOM_IN_A_TARGET = 1.15  # capacity at an SLO has room for bursts in it already, so it may be filled further
_STRAIN_SECONDS, _SHORTEST_STRAIN_SECONDS = 30, 10
_LONG_WAIT_SHARE, _LONG_WAIT_SECONDS = 0.5, 1.0  # of the tightest target, and without one
_CROWD = 2  # with fewer requests open than this, another replica would speed none of them up
_PROVEN_SECONDS = 86400
_COUNTS = np.arange(1, 1025)  # as far as maxReplicas goes


class Proven(Stored):
    """The most that a replica was seen to serve within the SLO. It says nothing of other knobs."""

    requests_per_second: float
    knobs: StoredKnobs
    at: Timestamp


@dataclass(frozen=True)
class Supply:
    """In fleets of a few sizes, smallest first, with the margin taken off."""

    account: str
    likely: Mapping[int, float]  # a fleet grows by this
    surely: Mapping[int, float]  # and shrinks by this, so that doubt alone never moves it to and fro
    caveat: str = ""

    def replicas_for(self, rate: float) -> int:
        return _replicas_for(rate, self.likely)

    def fewest_for(self, rate: float) -> int:
        return _replicas_for(rate, self.surely)


def _replicas_for(rate: float, by_replicas: Mapping[int, float]) -> int:
    """Between two sizes, the room that a fleet needs for bursts grows as its square root."""
    roots = [-(size**-0.5) for size in by_replicas]
    each = np.interp(-(_COUNTS**-0.5), roots, list(by_replicas.values()))
    return int(_COUNTS[_COUNTS * each >= rate].min(initial=_COUNTS[-1]))


def supply_of(
    seen: Assessment,
    forecast: Forecast | None,
    gain: Gain | None,
    occupancy: float,
    proven: Proven | None,
    serving_since: float,
    measurement: Measurement | None = None,
) -> Supply:
    predicted = _predicted(forecast, gain, seen.slo, occupancy) or _measured(measurement, seen, occupancy)
    serving = len(seen.observation.replicas)
    if predicted and predicted.replicas_for(seen.demand.rate) > serving:  # it accounts for any strain
        return predicted
    if strained := _strained(seen, forecast, occupancy, serving_since, has_twin=bool(predicted)):
        return strained
    return predicted or _unstrained(seen, occupancy, proven, _caveat(forecast))


def proven_by(seen: Assessment, proven: Proven | None, serving_since: float) -> Proven | None:
    replicas = seen.observation.replicas
    if any(each.lease for each in replicas):
        return proven
    if proven and (proven.knobs != replicas[0].knobs or seen.now > proven.at + _PROVEN_SECONDS):
        proven = None
    rate = seen.demand.rate / len(replicas)
    if min(seen.demand.lasted, seen.now - serving_since) < LATEST_SECONDS:
        return proven
    if seen.is_missed:
        return proven if proven and proven.requests_per_second < rate else None
    if seen.is_served and rate > (proven.requests_per_second if proven else 0):
        return Proven(requests_per_second=rounded(rate), knobs=replicas[0].knobs, at=seen.now)
    return proven


def _predicted(forecast: Forecast | None, gain: Gain | None, slo: Slo, occupancy: float) -> Supply | None:
    """Promoted knobs run nearer to the most that they can keep up with, so their gain first buys room."""
    if not (forecast and forecast.capacity_range and forecast.by_replicas and forecast.tokens_per_request):
        return None
    capacity, times = forecast.capacity_range, gain.capacity.mean if gain and gain.capacity else 1
    room = _ROOM_IN_A_TARGET / min(max(1, times), _ROOM_IN_A_TARGET) if slo.targets else 1
    # The range may have been raised since, to a load that is seen to be served.
    scale = (
        min(1, occupancy * room) / forecast.tokens_per_request / forecast.by_replicas[forecast.replicas or 1]
    )
    likely, surely = (
        {size: scale * level * each for size, each in forecast.by_replicas.items()}
        for level in (capacity.mean, (capacity.low + capacity.mean) / 2)
    )
    account = f"A replica is predicted to serve {capacity.mean / forecast.tokens_per_request:.3g}"
    account += ", as corrected by a probe." if forecast.correction else "."
    return Supply(account, likely, surely, _caveat(forecast))


def _measured(measurement: Measurement | None, seen: Assessment, occupancy: float) -> Supply | None:
    """Of a lone replica, so it leaves out what a fleet gains by sharing its bursts."""
    settings = {each.knobs for each in seen.observation.replicas if not each.lease}
    result = measurement.of(settings.pop()) if measurement and len(settings) == 1 else None
    if not (measurement and result and (capacity := result.range)):
        return None
    each = capacity.times(1 / (measurement.traffic.output_tokens * measurement.traffic.choices))
    account = f"A replica was measured to serve {each.mean:.3g}."
    return Supply(account, {1: occupancy * each.mean}, {1: occupancy * each.low})


def _strained(
    seen: Assessment, forecast: Forecast | None, occupancy: float, serving_since: float, *, has_twin: bool
) -> Supply | None:
    """Where requests suffer in a crowd, what the replicas serve is all that they can give."""
    now, replicas = seen.now, [each for each in seen.observation.replicas if not each.lease]
    since = max(now - min(_STRAIN_SECONDS, seen.demand.lasted), serving_since)
    if not replicas or now - since < _SHORTEST_STRAIN_SECONDS:
        return None
    requests = _off_trial(seen)
    recent = requests[(requests.arrival >= since) | requests.is_queued]
    if recent.mean_open(recent.arrival, since, now) < _CROWD * len(replicas) and not recent.is_lost.any():
        return None
    # Only the twin can tell that a target is in reach, and that more replicas would help.
    hopeless = (forecast.out_of_reach or ()) if forecast and forecast.tokens_per_request else seen.slo.targets
    in_reach = [name for name in seen.judgement.missed if name not in hopeless]
    shares = (samples(recent, name, seen.slo.targets[name], now).tally().share for name in in_reach)
    if max(shares, default=0) <= seen.slo.allowance and (has_twin or not _are_queueing(recent, seen)):
        return None
    ended = requests[requests.has_lengths][-1000:]
    if not len(ended):
        return None
    latest = max(since, now - 2 * _SHORTEST_STRAIN_SECONDS)
    served = _requests_worked_off(replicas, ended, latest) / (now - latest) * _judged_share(seen, since)
    account = f"Requests are suffering, and a replica is observed to serve {served:.3g}."
    return Supply(account, {1: occupancy * served}, {1: 0}, _caveat(forecast)) if served else None


def _requests_worked_off(replicas: Sequence[Replica], like: Requests, since: float) -> float:
    """By each replica. A rush is all prompts at first and all answers later, so the further along counts."""
    steps = [step for each in replicas for step in each.steps_since(since)]
    prompts = sum(each.prefill_tokens - each.recomputed_tokens for each in steps)
    answers = sum(each.sampled for each in steps)
    prompt, answer = (like.prompt - like.cached).mean(), (like.output * like.choices).mean()
    return float(max(prompts / max(1, prompt), answers / answer)) / len(replicas)


def _unstrained(seen: Assessment, occupancy: float, proven: Proven | None, caveat: str) -> Supply:
    """A replica gives no more than fills its batch. It surely gives what keeps one request running."""
    replicas, rate = seen.observation.replicas, seen.demand.rate
    requests = seen.observation.requests
    judged, since = requests[requests.is_judged], seen.now - min(seen.demand.lasted, LATEST_SECONDS)
    running = judged.mean_open(judged.dispatch, since, seen.now)
    slots = fmean(each.config.seats(each.knobs) for each in replicas)
    if seen.observation.is_attached:  # their router hands a request over whether or not it has a seat
        running = min(running, slots * len(replicas))
    per_slot = occupancy * rate / running if running and rate else math.inf
    is_on_trial = any(each.lease for each in replicas)
    surely = max(per_slot, occupancy * proven.requests_per_second if proven else 0)
    account = f"Batches are {running / len(replicas) / slots:.0%} full."
    each = math.inf if is_on_trial else per_slot * slots
    return Supply(account, {1: each}, {1: surely if seen.slo.targets else each}, caveat)


def _off_trial(seen: Assessment) -> Requests:
    """Knobs on trial may be poor ones, so they say nothing of how many replicas the lasting ones need."""
    requests = seen.observation.requests
    on_trial = requests.went_to([each.url for each in seen.observation.replicas if each.lease])
    return requests[requests.is_judged & ~on_trial]


def _are_queueing(requests: Requests, seen: Assessment) -> bool:
    long_wait = _LONG_WAIT_SHARE * min(seen.slo.waits.values()) if seen.slo.waits else _LONG_WAIT_SECONDS
    waited = np.minimum(np.minimum(requests.dispatch, requests.end), seen.now) - requests.arrival
    suffered = Samples.of(requests.arrival, (waited > long_wait) | requests.is_shed)
    return suffered.tally().is_above(seen.slo.allowance)


def _judged_share(seen: Assessment, since: float) -> float:
    """Of the time that requests spent in engines."""
    requests = seen.observation.requests
    judged = requests[requests.is_judged]
    everyone = requests.mean_open(requests.dispatch, since, seen.now)
    return judged.mean_open(judged.dispatch, since, seen.now) / everyone if everyone else 1.0


def _caveat(forecast: Forecast | None) -> str:
    if not (forecast and forecast.out_of_reach):
        return ""
    return (
        f"More replicas can't meet {' and '.join(forecast.out_of_reach)}, which even a lone request misses."
    )
