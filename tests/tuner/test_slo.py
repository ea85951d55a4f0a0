import math
import random
from itertools import pairwise

import pytest

from setpoint_tuner.outcomes import Outcome, Requests
from setpoint_tuner.slo import Slo, Target, Verdict, format_seconds, judge

NOW = 10_000.0
LATENCY, FIRST_TOKEN, GAPS = (Slo(95, {target: 1.0}) for target in Target)


def ended(count, seconds=0.5, ending="ok", **fields):
    return [Outcome(NOW - seconds, NOW, ending, **fields)] * count


def mixed(*kinds):
    """Each kind is spread evenly over the last minute."""
    return [
        Outcome(NOW - ago - (each.end - each.arrival), NOW - ago, each.ending, gaps_ms=each.gaps_ms)
        for kind in kinds
        for index, each in enumerate(kind)
        for ago in [55 * (index + 0.5) / len(kind)]
    ]


def still_open(count, seconds, **fields):
    return [Outcome(NOW - seconds, **fields)] * count


@pytest.mark.parametrize(
    ("slo", "outcomes", "verdict"),
    [
        (LATENCY, [], Verdict.UNKNOWN),
        (LATENCY, mixed(ended(63)), Verdict.UNKNOWN),
        (LATENCY, mixed(ended(64)), Verdict.MET),
        (LATENCY, mixed(ended(490), ended(10, 2)), Verdict.MET),
        (LATENCY, mixed(ended(96), ended(4, 2)), Verdict.UNKNOWN),
        (LATENCY, mixed(ended(94), ended(6, 2)), Verdict.UNKNOWN),
        (LATENCY, mixed(ended(9), ended(1, 2)), Verdict.UNKNOWN),
        (LATENCY, mixed(ended(5), ended(5, 2)), Verdict.MISSED),
        (LATENCY, mixed(ended(70), ended(30, 0.1, "failed")), Verdict.MISSED),
        (LATENCY, mixed(ended(70), ended(30, 0.1, "shed")), Verdict.MISSED),
        (LATENCY, mixed(ended(70), ended(30, 0.1, "rejected")), Verdict.MET),
        (LATENCY, mixed(ended(70), ended(30, 2, "abandoned")), Verdict.MISSED),
        (LATENCY, mixed(ended(30), ended(70, 0.1, "abandoned")), Verdict.UNKNOWN),
        (LATENCY, mixed(ended(70)) + [Outcome(NOW - 2 * age) for age in range(1, 30)], Verdict.MISSED),
        (LATENCY, mixed(ended(30)) + still_open(70, 0.1), Verdict.UNKNOWN),
        # The quick ones overtook others, which may yet be late.
        (LATENCY, ended(70, 0.1) + still_open(70, 0.9), Verdict.UNKNOWN),
        (FIRST_TOKEN, still_open(64, 5, first_token=NOW - 4.5), Verdict.MET),
        (FIRST_TOKEN, still_open(64, 5), Verdict.MISSED),
        (FIRST_TOKEN, ended(10, first_token=NOW) + ended(30, 5, "abandoned"), Verdict.MISSED),
        # Each request's mean is fine. Its single gaps are not.
        (GAPS, mixed(ended(60, gaps_ms=[10] * 8 + [1500] * 2)), Verdict.MISSED),
        (GAPS, mixed(ended(70, gaps_ms=[10] * 10)), Verdict.MET),
        (GAPS, mixed(ended(4, gaps_ms=[10] * 1000)), Verdict.UNKNOWN),
        (GAPS, mixed(ended(40, gaps_ms=[10] * 10), ended(20, 0.1, "failed")), Verdict.MISSED),
        (GAPS, still_open(20, 9, first_token=NOW - 8, last_token=NOW - 5), Verdict.MISSED),
    ],
)
def test_verdicts(slo, outcomes, verdict):
    assert judge(outcomes, slo, NOW).verdict is verdict


def test_one_missed_target_misses_the_slo_though_another_is_unknown():
    slo = Slo(95, {Target.LATENCY: 1, Target.INTER_TOKEN: 1})
    assert judge(ended(10, 2), slo, NOW).missed == [Target.LATENCY]


def verdicts(misses, seed, *, rate=2, seconds=1200, promoted_at=math.inf):
    """Read every ten seconds. `misses(time, rng)` says whether the request that came then is late."""
    rng, outcomes, now = random.Random(seed), [], 0
    while (now := now + rng.expovariate(rate)) < seconds:
        outcomes.append(Outcome(now, now + (2 if misses(now, rng) else 0.5), "ok"))
    requests, found = Requests.of(outcomes), [None]
    for now in range(10, seconds, 10):
        last, promoted = {Target.LATENCY: found[-1]}, promoted_at if promoted_at <= now else -math.inf
        found.append(judge(requests[requests.end <= now], LATENCY, now, last, promoted).verdict)
    return found[1:]


@pytest.mark.parametrize(("share", "wrong"), [(0.04, Verdict.MISSED), (0.08, Verdict.MET)])
def test_a_service_near_its_target_is_not_misread_however_often_it_is_read(share, wrong):
    runs = [verdicts(lambda _, rng: rng.random() < share, seed) for seed in range(20)]
    assert sum(wrong in each for each in runs) <= 1
    assert sum(one is not other for each in runs for one, other in pairwise(each)) <= 2 * len(runs)


def test_misses_that_come_in_bunches_are_not_each_taken_for_evidence():
    def in_bunches(now, _):
        return random.Random(int(now / 4)).random() < 0.03

    found = [each for seed in range(4) for each in verdicts(in_bunches, seed, rate=5)]
    assert Verdict.MISSED not in found


@pytest.mark.parametrize(("rate", "share"), [(2, 0.7), (50, 0.25)])
def test_a_bad_spell_shows_within_a_minute_and_is_forgotten_once_it_has_passed(rate, share):
    found = verdicts(lambda now, rng: 200 < now < 290 and rng.random() < share, 0, rate=rate, seconds=500)
    assert [found[each // 10] for each in (190, 260, 480)] == [Verdict.MET, Verdict.MISSED, Verdict.MET]


def in_waves(now):
    return random.Random(int(now / 20)).random() < 0.7


def test_bunches_of_misses_are_held_against_the_same_knobs_but_not_against_those_that_replaced_them():
    def first_met(**promotion):
        found = verdicts(lambda now, _: now < 200 and in_waves(now), 0, rate=3, **promotion)
        return 10 * found.index(Verdict.MET, 20)

    assert first_met(promoted_at=240) < 360 and first_met() > 480


def test_promoted_knobs_that_miss_a_little_are_not_taken_to_meet():
    def misses(now, rng):
        return in_waves(now) if now < 200 else rng.random() < 0.08

    assert sum(Verdict.MET in verdicts(misses, seed, promoted_at=240)[20:] for seed in range(20)) <= 1


def test_a_queue_that_grows_misses_an_slo_whose_only_target_holds():
    def served(at, pace):
        first = pace * at
        if first + 0.1 > 200:
            return Outcome(at)
        return Outcome(at, first + 0.1, "ok", first_token=first, gaps_ms=[10] * 10)

    keeping_up, swamped = (judge([served(n / 4, pace) for n in range(790)], GAPS, 200) for pace in (1, 2))
    assert (keeping_up.verdict, swamped.verdict) == (Verdict.MET, Verdict.MISSED)
    assert swamped.is_falling_behind and not swamped.missed


def test_durations_read_well():
    assert list(map(format_seconds, [0.15, 0.9999, 8, 1234.5, math.inf])) == [
        "150ms",
        "1s",
        "8s",
        "1234s",
        "lost",
    ]
