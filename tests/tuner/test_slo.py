import math

import pytest

from setpoint_tuner.observation import Outcome
from setpoint_tuner.slo import Slo, Target, Verdict, format_seconds, is_surely_missed, judge, recent

NOW = 10_000.0
LATENCY, FIRST_TOKEN, GAPS = (Slo(95, {target: 1.0}) for target in Target)


def ended(count, seconds=0.5, ending="ok", *, ago=0, **fields):
    return [Outcome(NOW - ago - seconds, NOW - ago, ending, **fields)] * count


def still_open(count, seconds, **fields):
    return [Outcome(NOW - seconds, **fields)] * count


@pytest.mark.parametrize(
    ("slo", "outcomes", "verdict"),
    [
        (LATENCY, [], Verdict.UNKNOWN),
        (LATENCY, ended(58), Verdict.UNKNOWN),
        (LATENCY, ended(59), Verdict.MET),
        (LATENCY, ended(95) + ended(5, 2), Verdict.MET),
        (LATENCY, ended(94) + ended(6, 2), Verdict.MISSED),
        (LATENCY, ended(9) + ended(1, 2), Verdict.UNKNOWN),
        (LATENCY, ended(6) + ended(4, 2), Verdict.MISSED),
        (LATENCY, ended(70) + ended(30, 0.1, "failed"), Verdict.MISSED),
        (LATENCY, ended(70) + ended(30, 0.1, "shed"), Verdict.MISSED),
        (LATENCY, ended(70) + ended(30, 0.1, "rejected"), Verdict.MET),
        (LATENCY, ended(70) + ended(30, 2, "abandoned"), Verdict.MISSED),
        (LATENCY, ended(30) + ended(70, 0.1, "abandoned"), Verdict.UNKNOWN),
        (LATENCY, ended(70) + still_open(30, 2), Verdict.MISSED),
        (LATENCY, ended(30) + still_open(70, 0.1), Verdict.UNKNOWN),
        (FIRST_TOKEN, still_open(59, 5, first_token=NOW - 4.5), Verdict.MET),
        (FIRST_TOKEN, still_open(59, 5), Verdict.MISSED),
        (FIRST_TOKEN, ended(60, first_token=NOW) + ended(30, 5, "abandoned"), Verdict.MISSED),
        # Each request's mean is fine. Its single gaps are not.
        (GAPS, ended(40, gaps_ms=[10] * 9 + [1500]), Verdict.MISSED),
        (GAPS, ended(40, gaps_ms=[10] * 10), Verdict.MET),
        (GAPS, ended(4, gaps_ms=[10] * 1000), Verdict.UNKNOWN),
        (GAPS, ended(40, gaps_ms=[10] * 10) + ended(10, 0.1, "failed"), Verdict.MISSED),
        (GAPS, still_open(20, 9, first_token=NOW - 8, last_token=NOW - 5), Verdict.MISSED),
    ],
)
def test_verdicts(slo, outcomes, verdict):
    assert judge(outcomes, slo, NOW).verdict is verdict


def test_one_missed_target_misses_the_slo_though_another_is_unknown():
    slo = Slo(95, {Target.LATENCY: 1, Target.INTER_TOKEN: 1})
    assert judge(ended(10, 2), slo, NOW).missed == [Target.LATENCY]


def test_the_window_reaches_back_only_for_as_many_requests_as_a_verdict_needs():
    assert len(recent(ended(100, ago=100) + ended(100), LATENCY, NOW)) == 100
    assert len(recent(ended(100, ago=300) + ended(30, ago=200) + ended(30), LATENCY, NOW)) == 60
    assert recent(ended(100, ago=5000), LATENCY, NOW) == []


def test_durations_read_well():
    assert list(map(format_seconds, [0.15, 0.9999, 8, 1234.5, math.inf])) == [
        "150ms",
        "1s",
        "8s",
        "1234s",
        "lost",
    ]


@pytest.mark.parametrize(
    ("requests", "late_every", "is_sure"), [(60, 14, False), (60, 4, True), (300, 8, True), (300, 30, False)]
)
def test_only_a_miss_beyond_chance_is_sure(requests, late_every, is_sure):
    slo = Slo(95, {Target.LATENCY: 1})
    took = [0.5 if index % late_every else 2 for index in range(requests)]
    outcomes = [Outcome(3 * index + 1, 3 * index + 1 + each, "ok") for index, each in enumerate(took)]
    assert is_surely_missed(outcomes, slo, 3 * requests) is is_sure
