"""The invariants, as pure functions of what happened. Each yields its violations."""

import json
from itertools import pairwise

from benchmarks.soak.history import Ending
from setpoint_engine.core.wire import is_probe
from setpoint_tuner.deciding.trial import LEASE_SECONDS

LEASE_OVER_SECONDS = LEASE_SECONDS + 3  # a renewal may be on its way when the operator stops
_CATCH_UP_SECONDS = 20  # for engines to take up new knobs, once nothing hinders the operator
# Bounded rings and thread pools fill, and searches import their libraries, after the first reading.
ALLOWANCES = {"mebibytes": 40, "descriptors": 16, "threads": 8, "tasks": 8, "kv_usage": 0}


def violations(history):
    checks = (
        unfinished,
        unexcused,
        overdue_leases,
        stray_probes,
        lost_promotions,
        stray_knobs,
        leaks,
        untested,
    )
    found = [violation for check in checks for violation in check(history)]
    found += [f"left behind: {process}" for process in history.left_behind]
    return found + [history.stuck] * bool(history.stuck)


def ending_of(status, body, *, is_stream, tokens):
    """Of a response that HTTP delivered in full, to a request for so many tokens, or None for a call."""
    try:
        if status != 200:
            is_explicit = json.loads(body)["error"]["message"]
            return (Ending.REFUSED if status < 500 else Ending.ERROR) if is_explicit else Ending.CUT_SHORT
        if tokens is None:
            (call,) = json.loads(body)["choices"][0]["message"]["tool_calls"]
            return Ending.WHOLE if json.loads(call["function"]["arguments"]) else Ending.CUT_SHORT
        if not is_stream:
            answer = json.loads(body)
            is_whole = answer["choices"][0]["finish_reason"] == "length"
            count = answer["usage"]["completion_tokens"]
        else:
            *events, last, rest = (each.removeprefix(b"data: ") for each in body.split(b"\n\n"))
            if last != b"[DONE]":
                return Ending.ERROR if json.loads(last)["error"]["message"] else Ending.CUT_SHORT
            reasons = [json.loads(each)["choices"][0]["finish_reason"] for each in events]
            is_whole, count = reasons[-1] == "length" and not rest, len(reasons)
    except (ValueError, LookupError, TypeError):
        return Ending.CUT_SHORT
    return Ending.WHOLE if is_whole and count == tokens else Ending.CUT_SHORT


def unfinished(history):
    for request in history.requests:
        if request.ending in (None, Ending.HUNG, Ending.CUT_SHORT):
            yield f"a request at {request.start:.1f} {request.ending or 'never ended'}: {request.detail}"


def failed(history):
    explicit = (Ending.WHOLE, Ending.REFUSED, Ending.ERROR, Ending.BROKEN)
    return [each for each in history.requests if each.ending in explicit and each.ending not in each.expected]


def unexcused(history):
    def explains(fault, request):
        was_on_it = fault.engine is not None and history.engine_of.get(request.id) == fault.engine
        is_reached = request.ending in fault.gateway or (was_on_it and request.ending is Ending.ERROR)
        return is_reached and request.start <= fault.end and fault.harmful_from <= request.end

    for request in failed(history):
        if not any(explains(fault, request) for fault in history.faults):
            yield f"a request at {request.start:.1f} was on no struck process: {request.detail}"


def overdue_leases(history):
    """A lease is renewed only by a running operator, for the trial that its status shows."""
    last_possible = {}
    for look, following in zip(history.statuses, [*history.statuses[1:], None], strict=False):
        if trial := look.tuning.get("trial"):
            last_possible[f"trial-{trial['number']}"] = following.time if following else float("inf")
    outages = [fault.unrenewed for fault in history.faults if fault.unrenewed]
    first_seen = {}
    for look in (each for each in history.engines if each.lease and not is_probe(each.lease)):
        # A trial may come and go between two looks at the status.
        renewed = last_possible.get(look.lease, first_seen.setdefault(look.lease, look.time))
        renewed = min([renewed, *(start for start, end in outages if start <= look.time <= end)])
        if look.time - renewed > LEASE_OVER_SECONDS:
            yield f"{look.url} ran {look.lease} at {look.time:.1f}, unrenewed since {renewed:.1f}"


def stray_probes(history):
    probes = [fault for fault in history.faults if fault.probe_asked_at]
    for look in (each for each in history.engines if is_probe(each.lease)):
        if not any(fault.probe_asked_at <= look.time <= fault.end for fault in probes):
            yield f"{look.url} was lent to a probe at {look.time:.1f}, when none was asked for"


def lost_promotions(history):
    """The status's knobs change only by a promotion or by an edit to that knob, and no trial is forgotten."""
    for (before, after), time in (((a.tuning, b.tuning), b.time) for a, b in pairwise(history.statuses)):
        known, expected = [trial["number"] for trial in before["trials"]], before["knobs"]
        for trial in after["trials"]:
            if trial["number"] not in known and trial["result"] == "Promoted":
                expected = trial["knobs"]
        edits = dict(after["specKnobs"].items() - before["specKnobs"].items())
        if after["knobs"] != expected | edits:
            yield f"the knobs became {after['knobs']} at {time:.1f}, not {expected | edits}"
        numbers = {trial["number"] for trial in after["trials"]}
        if after["trialsRun"] < before["trialsRun"] or not numbers.issuperset(known[-1:]):
            yield f"trials were forgotten at {time:.1f}"


def stray_knobs(history):
    """Off trial, an engine runs the promoted knobs: when it starts, and when a lease has run out."""
    for look in (each for each in history.engines if not each.lease):
        since = look.time - _CATCH_UP_SECONDS
        strikes = (each.harmful_from for each in history.faults if since <= each.end)
        since = min([since, *strikes])
        # The looks on either side too, for the knobs that were promoted between two.
        earlier = [each for each in history.statuses if each.time < since][-1:]
        later = [each for each in history.statuses if each.time > look.time][:2]
        meanwhile = [each for each in history.statuses if since <= each.time <= look.time]
        if all(each.tuning["knobs"] != look.knobs for each in (*earlier, *meanwhile, *later)):
            yield f"{look.url} ran {look.knobs} at {look.time:.1f}, which weren't the promoted knobs"


def growth(first, levels, measures):
    """(role, measure, how far above the first reading for its role) for each process and measure."""
    for level in levels:
        peers = [each for each in first if each.role == level.role]
        for measure in measures:
            floor = 0 if measure == "kv_usage" else max(getattr(each, measure) for each in peers)
            yield level.role, measure, getattr(level, measure) - floor


def excess(first, levels):
    return [each for each in growth(first, levels, ALLOWANCES) if each[2] > ALLOWANCES[each[1]]]


def leaks(history):
    for reading, levels in enumerate(history.levels):
        for role, measure, amount in excess(history.levels[0], levels):
            yield f"at rest {reading}, the {role}'s {measure} stayed {amount:g} above level"


def trials(history):
    return {each["number"]: each for look in history.statuses for each in look.tuning["trials"]}.values()


def expired_leases(history):
    """The faults during which an engine ended a trial by itself."""

    def has_expired(start, end):
        looks = [each for each in history.engines if start <= each.time <= end]
        leased = {each.url for each in looks if each.lease}
        return any(
            not look.lease for url, look in {each.url: each for each in looks}.items() if url in leased
        )

    return [fault for fault in history.faults if fault.unrenewed and has_expired(*fault.unrenewed)]


def untested(history):
    """A soak in which nothing happened would pass every other check."""
    if not any(request.ending is Ending.WHOLE for request in history.requests):
        yield "no request was answered"
    if not any(trial["result"] == "Promoted" for trial in trials(history)):
        yield "no trial was promoted"
    if any(fault.unrenewed for fault in history.faults) and not expired_leases(history):
        yield "no lease was seen to run out"
    if not any(level.accepted_drafts for levels in history.levels for level in levels):
        yield "no draft was accepted"
    if len(history.levels) < 2:
        yield "levels weren't read after the faults"
