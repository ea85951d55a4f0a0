"""Each of the soak's checks passes a sound history, and fails one with the fault that it is for."""

import json
from dataclasses import replace

import pytest

from benchmarks.soak import faults
from benchmarks.soak.history import Ending, EngineLook, Fault, History, Level, Request, StatusLook
from benchmarks.soak.judge import ending_of, violations

POOR, TRIED = {"maxNumSeqs": 1, "chunkSize": 8}, {"maxNumSeqs": 4, "chunkSize": 16}
PROMOTION = {"number": 1, "result": "Promoted", "knobs": TRIED}
LEVEL = Level("engine", 200, 20, 5, 4, accepted_drafts=9)


def tuning(knobs, **fields):
    return {"knobs": knobs, "specKnobs": {"maxNumSeqs": 1}, "trials": [], "trialsRun": 1} | fields


@pytest.fixture
def history():
    """A trial runs until 100, and is promoted. Engine `a` is killed at 200."""
    trying, promoted = tuning(POOR, trial={"number": 1}), tuning(TRIED, trials=[PROMOTION])
    return History(
        requests=[Request(1, (Ending.WHOLE,), 2, Ending.WHOLE)],
        engine_of={"on-a": "a", "on-b": "b"},
        faults=[Fault("kill_engine", 200, 210, engine="a")],
        statuses=[StatusLook(time, trying if time < 100 else promoted) for time in range(300)],
        engines=[EngineLook(90, "a", TRIED, "trial-1"), EngineLook(101, "b", POOR, None)],
        levels=[[LEVEL], [replace(LEVEL, mebibytes=210)]],
    )


def event(reason):
    return b"data: %b\n\n" % json.dumps({"choices": [{"finish_reason": reason}]}).encode()


def answer(tokens):
    return json.dumps({"choices": [{"finish_reason": "length"}], "usage": {"completion_tokens": tokens}})


DONE, ERROR = b"data: [DONE]\n\n", b'{"error": {"message": "no"}}'


@pytest.mark.parametrize(
    ("status", "body", "is_stream", "ending"),
    [
        (200, event(None) + event("length") + DONE, True, Ending.WHOLE),
        (200, event(None) + b"data: " + ERROR + b"\n\n", True, Ending.ERROR),
        (200, event(None) + event("length"), True, Ending.CUT_SHORT),
        (200, event("length") + DONE, True, Ending.CUT_SHORT),
        (200, event(None) + event(None) + DONE, True, Ending.CUT_SHORT),
        (200, b"", True, Ending.CUT_SHORT),
        (200, answer(2), False, Ending.WHOLE),
        (200, answer(1), False, Ending.CUT_SHORT),
        (200, answer(2)[:-1], False, Ending.CUT_SHORT),
        (400, ERROR, False, Ending.REFUSED),
        (502, ERROR, True, Ending.ERROR),
        (500, b"Internal Server Error", False, Ending.CUT_SHORT),
    ],
)
def test_only_an_answer_with_every_token_is_whole(status, body, is_stream, ending):
    assert ending_of(status, body, is_stream=is_stream, tokens=2) is ending


@pytest.mark.parametrize(
    ("start", "ending", "request_id", "violation"),
    [
        (199, Ending.ERROR, "on-a", None),
        (199, Ending.ERROR, "on-b", "on no struck process"),
        (199, Ending.ERROR, None, "on no struck process"),
        (199, Ending.BROKEN, "on-a", "on no struck process"),
        (150, Ending.ERROR, "on-a", "on no struck process"),
        (211, Ending.ERROR, "on-a", "on no struck process"),
        (150, Ending.REFUSED, None, "on no struck process"),
        (250, Ending.BROKEN, None, None),
        (250, Ending.ERROR, None, "on no struck process"),
        (199, Ending.HUNG, "on-a", "hung"),
        (199, Ending.CUT_SHORT, "on-a", "cut short"),
        (199, None, "on-a", "never ended"),
    ],
)
def test_a_request_may_fail_only_explicitly_and_on_a_struck_process(
    history, start, ending, request_id, violation
):
    history.faults.append(Fault("kill_gateway", 250, 260, gateway=(Ending.BROKEN,)))
    history.requests.append(Request(start, (Ending.WHOLE,), start + 2, ending, request_id))
    assert [violation in each for each in violations(history)] == [True] * bool(violation)


def test_a_trial_must_end_with_its_lease(history):
    history.faults.append(Fault("freeze_operator", 10, 60, unrenewed=(10, 50)))
    history.engines[:0] = [EngineLook(11, "a", TRIED, "trial-1"), EngineLook(45, "a", POOR, None)]
    assert violations(history) == []
    history.engines[1] = EngineLook(45, "a", TRIED, "trial-1")
    assert violations(history) == [
        "a ran trial-1 at 45.0, unrenewed since 10.0",
        "no lease was seen to run out",
    ]
    history.engines[1] = EngineLook(45, "a", TRIED, None)
    assert "weren't the promoted knobs" in violations(history)[0]


def test_a_trial_must_not_go_on_once_the_status_has_ended_it(history):
    history.engines.append(EngineLook(140, "a", TRIED, "trial-1"))
    assert violations(history) == ["a ran trial-1 at 140.0, unrenewed since 100.0"]


def test_a_replica_is_lent_only_while_a_probe_is_asked_for(history):
    history.faults.append(Fault("interrupt_probe", 110, 190, struck_at=150, probe_asked_at=120))
    history.engines += [EngineLook(time, "a", POOR, "setpoint-probe-1") for time in (115, 125, 185, 195)]
    assert violations(history) == [
        f"a was lent to a probe at {time}.0, when none was asked for" for time in (115, 195)
    ]


def test_an_engine_must_restart_at_the_promoted_knobs(history):
    history.engines.append(EngineLook(205, "a", POOR, None))
    assert ["weren't the promoted knobs" in each for each in violations(history)] == [True]


@pytest.mark.parametrize(
    ("later", "violation"),
    [
        (tuning(TRIED | {"maxNumSeqs": 2}, trials=[PROMOTION], specKnobs={"maxNumSeqs": 2}), None),
        (
            tuning(POOR | {"maxNumSeqs": 2}, trials=[PROMOTION], specKnobs={"maxNumSeqs": 2}),
            "the knobs became",
        ),
        (tuning(POOR, trials=[PROMOTION]), "the knobs became"),
        (tuning(TRIED), "trials were forgotten"),
    ],
)
def test_promoted_knobs_give_way_only_to_an_edit_of_that_knob(history, later, violation):
    history.statuses.append(StatusLook(300, later))
    assert [violation in each for each in violations(history)] == [True] * bool(violation)


@pytest.mark.parametrize(
    "leak", [{"mebibytes": 300}, {"descriptors": 40}, {"threads": 20}, {"tasks": 20}, {"kv_usage": 1e-6}]
)
def test_each_measure_must_come_back_to_level(history, leak):
    history.levels.insert(1, [LEVEL, replace(LEVEL, **leak)])
    assert [f"engine's {next(iter(leak))} stayed" in each for each in violations(history)] == [True]


def test_a_process_left_behind_a_wait_in_vain_and_an_idle_run_all_fail(history):
    history.left_behind, history.stuck = ["setpoint serve"], "gave up waiting"
    assert violations(history) == ["left behind: setpoint serve", "gave up waiting"]
    assert "no trial was promoted" in violations(History())


def test_the_plan_follows_from_the_seed_and_starts_with_each_kind_once():
    def kinds(plans):
        return [kind for plan in plans.values() for _, kind in plan]

    assert faults.plan(1, 52, 1800) == faults.plan(1, 52, 1800) != faults.plan(2, 52, 1800)
    assert len(kinds(faults.plan(1, 52, 1800))) == 52
    assert set(kinds(faults.plan(1, len(faults.KINDS), 0))) == set(faults.KINDS)
