"""When a probe starts, where it runs, and when it is cut short. Pure."""

import math
from dataclasses import dataclass

import numpy as np

from setpoint_engine.core.knobs import Knobs
from setpoint_tuner.assessment import Assessment
from setpoint_tuner.policy import Probes
from setpoint_tuner.probing.ranking import in_force
from setpoint_tuner.probing.room import Spare, is_busy_since, is_idle_since, is_needed_back, spare_replica
from setpoint_tuner.probing.state import (
    PROMOTED,
    SPEC,
    EndedProbe,
    Ending,
    Measurement,
    ProbeState,
    RunningProbe,
)
from setpoint_tuner.state import Phase, TunerState
from setpoint_tuner.twin.window import FEWEST_REQUESTS, WINDOW_REQUESTS, latest_window

AUTOMATIC_SECONDS = 3600  # for each setting. A longer probe would seldom end before users cut it short.
# A small copy of the traffic has luck of its own, so an unasked probe waits a while for a whole window.
_FEWEST_COPIED, _GATHERING_SECONDS = 300, 900
_IDLE_SECONDS, _IDLE_SECONDS_ON_REQUEST, _PATIENCE_SECONDS = 60, 2, 30
_FIRST_REST_SECONDS, _LONGEST_REST_SECONDS = 300, 6 * 3600
_CHANGE, _CHANGE_ERRORS, _OLDEST_SECONDS = 1.3, 4, 7 * 86400
_HEARTBEAT_SECONDS = 20
_TOO_LITTLE = (
    f"there is too little traffic to copy. It needs at least {FEWEST_REQUESTS} recent answers,"
    " and a few times as many as are open"
)
_NO_ROOM = (
    "no replica can be spared. One is lent while the deployment is idle, or while the others could serve"
    " twice the load and would miss no more. With tuning.probes: Extra, it runs on a pod of its own"
)


@dataclass(frozen=True)
class ProbeRequest:
    id: str
    seconds: float


@dataclass(frozen=True)
class Wishes:
    mode: Probes
    about: str  # a digest of the revision, the SLO and the price
    alternatives: str  # and of those, or empty
    request: ProbeRequest | None = None
    obstacle: str | None = None  # why there can be none now


@dataclass(frozen=True)
class Progress:
    message: str
    has_replica: bool  # of those that serve users
    shares_hardware_since: float | None = None  # while it has an extra engine on the same hardware as they


@dataclass(frozen=True)
class Failure:
    why: str


News = Progress | Failure | Measurement  # from the probe that is running


def advance(state: TunerState, seen: Assessment, wishes: Wishes, news: News | None) -> ProbeState | None:
    """With no `news`, nothing in this process is running a probe."""
    if not (state.probes or wishes.request or wishes.mode is not Probes.NEVER):
        return None
    probes = _with_standing(state.probes or ProbeState(), state.knobs, seen, wishes)
    if probes.running:
        return _follow(probes, probes.running, state, seen, wishes, news)
    if wishes.request and wishes.request.id != probes.answered:
        return _answer(probes, wishes.request, state, seen, wishes)
    if probes.waiting_since:
        probes = probes.updated(waiting_since=None, message="")
    if not (cause := _why_due(probes, state, seen, wishes)):
        return probes
    spare = spare_replica(state, seen, _IDLE_SECONDS)
    if why_not := _why_not(seen, wishes, spare):
        return probes.updated(message=f"A probe is due, but {why_not}.")
    return _started(probes, cause, None, spare, seen.now)


def _follow(
    probes: ProbeState,
    running: RunningProbe,
    state: TunerState,
    seen: Assessment,
    wishes: Wishes,
    news: News | None,
) -> ProbeState:
    now = seen.now
    if news is None:
        return probes.cut_short("the operator stopped", now)
    if isinstance(news, Failure):
        return probes.cut_short(news.why, now)
    if wishes.obstacle:
        return probes.cut_short(wishes.obstacle, now)
    if isinstance(news, Measurement):
        message = f"Probe {running.number} measured that {'; '.join(map(str, news.results))}."[:1000]
        last = EndedProbe(
            number=running.number, time=now, result=Ending.MEASURED, message=message, request=running.request
        )
        return probes.updated(
            running=None, last=last, measurement=news, message=message, cut_short_in_a_row=0
        )
    if why := _why_it_must_end(probes, running, news, state, seen, wishes):
        return probes.cut_short(why, now)
    changes = {
        "replica": running.replica if news.has_replica else None,
        "alive_at": now if now > running.alive_at + _HEARTBEAT_SECONDS else running.alive_at,
    }
    return probes.updated(
        running=running.model_copy(update=changes), message=f"Probe {running.number}: {news.message}"
    )


def _why_it_must_end(
    probes: ProbeState,
    running: RunningProbe,
    news: Progress,
    state: TunerState,
    seen: Assessment,
    wishes: Wishes,
) -> str | None:
    if wishes.request and wishes.request.id != probes.answered:
        return "another was asked for"
    if not (wishes.request if running.request else wishes.mode is not Probes.NEVER):
        return "it is no longer asked for"
    if news.shares_hardware_since and is_busy_since(seen, news.shares_hardware_since):
        return "users' requests slowed its extra engine, which shares their machine"
    if not news.has_replica:
        return None
    if running.replica not in seen.observation.members:
        return "its replica was removed"
    if seen.observation.outcomes is None:
        return "the gateway's records can't be read"
    return "users needed the replica" if is_needed_back(state, seen, running.started) else None


def _answer(
    probes: ProbeState, request: ProbeRequest, state: TunerState, seen: Assessment, wishes: Wishes
) -> ProbeState:
    now, since = seen.now, probes.waiting_since or seen.now
    spare = spare_replica(
        state, seen, _IDLE_SECONDS if wishes.mode is Probes.EXTRA else _IDLE_SECONDS_ON_REQUEST
    )
    if not (why_not := _why_not(seen, wishes, spare)):
        return _started(probes, "It was asked for.", request, spare, now)
    may_pass = not (is_idle_since(seen, now - _IDLE_SECONDS_ON_REQUEST) and spare and not wishes.obstacle)
    if may_pass and now < since + _PATIENCE_SECONDS:
        return probes.updated(waiting_since=since, message=f"A probe waits, since {why_not}.")
    message = f"No probe can run, since {why_not}."
    last = EndedProbe(
        number=probes.next_number, time=now, result=Ending.REFUSED, message=message, request=request.id
    )
    return probes.updated(last=last, message=message, answered=request.id, waiting_since=None)


def _started(
    probes: ProbeState, cause: str, request: ProbeRequest | None, spare: Spare | None, now: float
) -> ProbeState:
    running = RunningProbe(
        number=probes.next_number,
        cause=cause,
        request=request and request.id,
        seconds=request.seconds if request else AUTOMATIC_SECONDS,
        started=math.floor(now),
        alive_at=now,
        replica=spare and spare.replica,
        crowd=spare.crowd if spare else 0,
    )
    answered = running.request or probes.answered
    return probes.updated(
        running=running, message=f"Probe {running.number}: {cause}", answered=answered, waiting_since=None
    )


def _why_not(seen: Assessment, wishes: Wishes, spare: Spare | None) -> str | None:
    observation = seen.observation
    if wishes.obstacle:
        return wishes.obstacle
    if observation.outcomes is None or not observation.replicas:
        return "no engine is serving, or the gateway's records can't be read"
    has_room = spare or wishes.mode is Probes.EXTRA or wishes.alternatives
    served = int(observation.requests.has_lengths.sum())
    if served < FEWEST_REQUESTS or (
        has_room and not latest_window(observation.requests, len(observation.replicas))
    ):
        return _TOO_LITTLE
    return None if has_room else _NO_ROOM


def _why_due(probes: ProbeState, state: TunerState, seen: Assessment, wishes: Wishes) -> str | None:
    if wishes.mode is Probes.NEVER or state.trial:
        return None
    rest = min(_FIRST_REST_SECONDS * 2 ** min(probes.cut_short_in_a_row, 10), _LONGEST_REST_SECONDS)
    if probes.last and seen.now < probes.last.time + rest:
        return None
    is_tuning = state.phase in (Phase.WAITING, Phase.OBSERVING) and not is_idle_since(
        seen, seen.now - _IDLE_SECONDS
    )
    if is_tuning or not _has_gathered_a_copy(seen):
        return None
    if not (last := probes.measurement):
        return "Nothing has been measured yet."
    if last.is_outdated:
        return "The traffic has changed, or the last measurement is old."
    if not last.of(without_drafts(state.knobs)):
        return "The knobs have changed."
    return "The alternatives have changed." if wishes.alternatives not in ("", last.alternatives) else None


def _has_gathered_a_copy(seen: Assessment) -> bool:
    arrivals = (requests := seen.observation.requests).arrival[requests.has_lengths]
    has_waited = seen.now > arrivals.min(initial=seen.now) + _GATHERING_SECONDS
    return len(arrivals) >= (_FEWEST_COPIED if has_waited else WINDOW_REQUESTS)


def _with_standing(probes: ProbeState, knobs: Knobs, seen: Assessment, wishes: Wishes) -> ProbeState:
    """Without what no longer holds of its measurement."""
    if not (last := probes.measurement):
        return probes
    if last.about != wishes.about:
        return probes.updated(measurement=None, message="")
    is_outdated = seen.now > last.time + _OLDEST_SECONDS or _has_traffic_changed(last, seen)
    if is_outdated is not None:
        last = last.model_copy(update={"is_outdated": is_outdated or None})
    results, is_of_other_alternatives = last.results, last.alternatives != wishes.alternatives
    if is_of_other_alternatives:
        results = [each for each in results if each.name in (SPEC, PROMOTED)]
    if is_of_other_alternatives or last.is_outdated or in_force(results).knobs != without_drafts(knobs):
        results = [each.model_copy(update={"relative_cost": None}) for each in results]
        last = last.model_copy(update={"results": results, "cheapest": None})
    return probes.updated(measurement=last)


def _has_traffic_changed(last: Measurement, seen: Assessment) -> bool | None:
    """None while too few requests have come to tell, as after a restart."""
    requests, then = seen.observation.requests, last.traffic
    latest = requests[requests.has_lengths & (requests.end > last.time)][-WINDOW_REQUESTS // 4 :]
    if len(latest) < _FEWEST_COPIED / 3:
        return None
    pairs = (
        (latest.prompt, then.prompt_tokens),
        (latest.prompt - latest.cached, then.prompt_tokens - then.cached_tokens),
        (latest.output, then.output_tokens),
    )
    chance = _CHANGE_ERRORS * math.sqrt(1 / len(latest) + 1 / then.requests)
    # Once changed, it must come back half of the way, so that it doesn't flap.
    bar = math.log(_CHANGE) / (2 if last.is_outdated else 1)
    return any(
        abs(np.log((now.mean() + 1) / (mean + 1))) > max(bar, chance * now.std() / (now.mean() + 1))
        for now, mean in pairs
    )


def without_drafts(knobs: Knobs) -> Knobs:
    """Made-up text can't show what speculation gains."""
    return knobs.updated({"numSpeculativeTokens": 0}) if knobs.num_speculative_tokens else knobs
