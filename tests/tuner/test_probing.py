"""What follows from a probe, and the copy of the traffic that it sends."""

from dataclasses import replace

import pytest

from setpoint_engine.core.fingerprints import fingerprint
from setpoint_engine.core.knobs import Knobs
from setpoint_engine.core.records import StepRecord
from setpoint_tuner.assessment import Assessment
from setpoint_tuner.controller import decide, follow_spec
from setpoint_tuner.history import extended
from setpoint_tuner.load.client import Client
from setpoint_tuner.observation import Observation, Replica
from setpoint_tuner.outcomes import Outcome, Requests
from setpoint_tuner.policy import Policy, Probes
from setpoint_tuner.probing.ranking import cheapest_of, ranked
from setpoint_tuner.probing.sample import TrafficSample
from setpoint_tuner.probing.schedule import ProbeRequest, Progress, Wishes, advance
from setpoint_tuner.probing.state import Ending, Lengths, Measurement, ProbeState, Setting
from setpoint_tuner.slo import Slo, Target
from setpoint_tuner.state import Phase, TunerState
from setpoint_tuner.twin.window import latest_window
from tests.support.scheduling import make_scheduler

SLO, NOW, PROMOTED = Slo(95, {Target.LATENCY: 2}), 2000.0, Knobs(7, 64, 64)
UNASKED = Wishes(Probes.SPARE, "revision", "")
ASKED = Wishes(Probes.NEVER, "revision", "", ProbeRequest("a", 60))


def answers(count, *, start=0, prompt=100, latency=1.0):
    lengths = {"prompt_tokens": prompt, "output_tokens": 10}
    return [
        Outcome(at, at + latency, "ok", "e", dispatch=at, **lengths) for at in range(start, start + count)
    ]


def seen(outcomes, now=NOW, knobs=PROMOTED):
    replica = Replica("e", "e", "", make_scheduler().config, knobs, 0, 0, None, [])
    return Assessment(Observation(frozenset("e"), [replica], outcomes), SLO, now)


def setting(name, capacity, knobs=None, **fields):
    ends = {"held_at": capacity / 1.06, "missed_at": capacity * 1.06}
    return Setting(name=name, knobs=knobs, capacity=capacity, **ends, **fields)


def having_measured(state, *results):
    traffic = Lengths(requests=400, prompt_tokens=100, cached_tokens=0, output_tokens=10)
    found = Measurement(
        number=1, time=500, about="revision", alternatives="", traffic=traffic, results=results
    )
    return state.updated(probes=ProbeState(measurement=found))


SETTLED = TunerState(knobs=PROMOTED, phase=Phase.SETTLED)


def test_too_little_traffic_to_copy_is_a_message():
    last = advance(SETTLED, seen(answers(5)), ASKED, None).last
    assert last.result is Ending.REFUSED and "too little traffic to copy" in last.message


def test_a_probe_whose_operator_died_is_cut_short_and_not_run_again():
    probes = advance(SETTLED, seen(answers(50)), ASKED, None)
    assert probes.running.replica == "e"
    for _ in range(2):
        probes = advance(SETTLED.updated(probes=probes), seen(answers(50)), ASKED, None)
        assert not probes.running and "the operator stopped" in probes.last.message


@pytest.mark.parametrize(
    ("knobs", "prompt", "cause"),
    [
        (PROMOTED, 110, None),
        (Knobs(), 100, "The knobs have changed"),
        (PROMOTED, 200, "The traffic has changed"),
    ],
)
def test_it_runs_by_itself_after_a_promotion_and_when_the_traffic_has_changed(knobs, prompt, cause):
    state = having_measured(SETTLED, setting("spec", 100, knobs))
    running = advance(state, seen(answers(400, start=600, prompt=prompt)), UNASKED, None).running
    assert cause in running.cause if cause else not running


@pytest.mark.parametrize(("count", "starts"), [(2399, False), (2400, True)])
def test_an_unasked_probe_waits_for_a_whole_window_to_copy(count, starts):
    outcomes = [replace(answers(1)[0], arrival=1400 + n / 5, end=1401 + n / 5) for n in range(count)]
    assert bool(advance(SETTLED, seen(outcomes), UNASKED, None).running) is starts


@pytest.mark.parametrize(
    ("knobs", "alternatives", "prompt", "stands"),
    [
        (PROMOTED, "", 100, True),
        (Knobs(), "", 100, False),
        (PROMOTED, "new", 100, False),
        (PROMOTED, "", 200, False),
    ],
)
def test_a_winner_stands_only_while_nothing_has_changed(knobs, alternatives, prompt, stands):
    probes = having_measured(SETTLED, setting("int8", 200), setting("spec", 100, PROMOTED)).probes
    probes = probes.updated(measurement=probes.measurement.model_copy(update={"cheapest": "int8"}))
    now, wishes = seen(answers(400, start=600, prompt=prompt)), Wishes(Probes.NEVER, "revision", alternatives)
    assert (
        bool(advance(SETTLED.updated(knobs=knobs, probes=probes), now, wishes, None).measurement.cheapest)
        == stands
    )


@pytest.mark.parametrize(("busy", "is_cut_short"), [(0.05, False), (0.5, True)])
def test_an_extra_engine_on_the_users_own_machine_is_measured_only_while_they_are_quiet(busy, is_cut_short):
    state, now = SETTLED.updated(probes=advance(SETTLED, seen(answers(50)), ASKED, None)), seen(answers(50))
    steps = [StepRecord(NOW - ago, busy, 0, 0, 0, 0, 1, 0, 0, 1, 0, 0, ()) for ago in range(50, 0, -1)]
    now.observation.replicas[0].steps.extend(steps)
    assert bool(advance(state, now, ASKED, Progress("", False, NOW - 50)).last) == is_cut_short


def test_a_measurement_of_another_revision_is_dropped():
    state = having_measured(SETTLED, setting("spec", 100, PROMOTED))
    assert not advance(state, seen([]), replace(UNASKED, about="another"), None).measurement


@pytest.mark.parametrize(("capacity", "is_undone"), [(80, True), (95, False), (150, False)])
def test_a_promotion_that_is_measured_as_a_loss_is_undone(capacity, is_undone):
    policy = Policy(slo=SLO)
    results = [setting("spec", 100, policy.start), setting("promoted", capacity, PROMOTED)]
    state = follow_spec(None, policy, 0).updated(knobs=PROMOTED)
    state = having_measured(state, *ranked(results, {"spec": 1, "promoted": 1}, None))
    state, _ = decide(state, (now := seen(answers(50, start=1900))).observation, now.now, policy)
    assert state.knobs == (policy.start if is_undone else PROMOTED)
    assert ("probe 1 measured" in state.message) == is_undone


@pytest.mark.parametrize(("capacity", "cheapest"), [(260, "large"), (210, None)])
def test_an_alternative_wins_only_beyond_both_ranges(capacity, cheapest):
    results = [Setting(name="broken"), setting("spec", 100), setting("large", capacity, patch="spec: {}")]
    results = ranked(results, prices := {"spec": 1, "large": 2}, 3.6)
    assert [each.name for each in results] == ["large", "spec", "broken"] and cheapest_of(
        results, prices
    ) == cheapest
    assert results[0].cost_per_million_tokens.mean == pytest.approx(2000 / capacity, rel=0.001)
    assert results[0].relative_cost.mean == pytest.approx(200 / capacity, rel=0.001)


def test_a_copy_shares_as_much_as_the_traffic_did_and_has_none_of_its_tokens():
    prompts = [[1000 + index % 2] * 64 + [2000 + index] * 36 for index in range(40)]
    outcomes = [
        replace(each, prefixes=bytes.fromhex(fingerprint(prompt, b"", b"salt")))
        for each, prompt in zip(answers(40, latency=0.1), prompts, strict=True)
    ]
    copy, client = TrafficSample.of(latest_window(Requests.of(outcomes), 1)).workload, Client(None, "")
    sent = [client.body(each)["prompt"] for each in copy.requests]
    assert len({tuple(each[:64]) for each in sent}) == 2 and len({tuple(each[:80]) for each in sent}) == 40
    assert {len(each) for each in sent} == {100} and max(map(max, sent)) < 1000


def test_a_past_step_in_the_rate_leaves_no_clump_in_the_copy():
    times = [*range(707), *(707 + index / 5 for index in range(300)), *range(767, 1400)]
    outcomes = [replace(answers(1)[0], arrival=at, end=at + 0.05) for at in times]
    pauses = TrafficSample.of(latest_window(Requests.of(outcomes), 1)).for_twin.rows["pause"]
    assert pauses.max() < 1.3 * pauses.min()


def test_history_stays_short_and_keeps_the_worst_moment():
    history = None
    for start in range(0, 20_000, 40):
        requests = Requests.of(answers(30, start=start, latency=9 if start == 400 else 1))
        history = extended(history, requests, SLO, 1, start + 39)
    assert len(history) == 48 and history[-1].time > 19_960
    assert max(each.seconds[Target.LATENCY] for each in history) == pytest.approx(9)
