import random
from statistics import median

import pytest

from setpoint_tuner.deciding.guard import BACKLOG, Guard, count, limits_for
from setpoint_tuner.outcomes import Outcome, Requests
from setpoint_tuner.slo import Slo, Target, backlog

SLO, LATER = Slo(95, {Target.LATENCY: 1}), 1e9


def outcomes(size, late=0.0, lost=0.0, seed=0):
    rng = random.Random(seed)
    return [
        Outcome(at, at + (2 if rng.random() < late else 0.5), "failed" if rng.random() < lost else "ok")
        for at in range(1, size + 1)
    ]


def requests(*arguments, **fields):
    return Requests.of(outcomes(*arguments, **fields))


def beside(control):
    limits = limits_for(control, SLO, LATER)
    return Guard(limits, count(control, limits, LATER))


def first_time(is_so, guard, arm):
    """After how many requests, when it is read every five."""
    return next((n for n in range(5, len(arm), 5) if is_so(guard, count(arm[:n], guard.limits, LATER))), None)


def fires_after(arm, control):
    return first_time(Guard.harm, beside(control), arm)


@pytest.mark.parametrize("late", [0.05, 0.3])
def test_an_arm_like_its_control_is_left_alone_however_often_it_is_read(late):
    alarms = [fires_after(requests(300, late, seed=s), requests(60, late, seed=-s)) for s in range(1, 41)]
    assert sum(each is not None for each in alarms) <= 1


@pytest.mark.parametrize(("fault", "within"), [({"late": 1}, 15), ({"late": 0.4}, 80), ({"lost": 0.3}, 25)])
def test_the_worse_an_arm_is_the_sooner_it_is_stopped(fault, within):
    assert median(fires_after(requests(300, **fault, seed=seed), requests(60)) for seed in range(9)) <= within


def test_where_the_control_misses_too_only_doing_worse_is_harm():
    control = requests(100, late=0.4)
    assert fires_after(requests(300, late=0.3), control) is None
    assert fires_after(requests(300, late=0.9), control)


def test_beside_a_perfect_control_an_arm_that_misses_three_times_its_allowance_is_not_cleared():
    guard = beside(requests(600))
    assert [first_time(Guard.is_cleared, guard, requests(300, 0.15, seed=s)) for s in range(40)] == [
        None
    ] * 40
    assert first_time(Guard.is_cleared, guard, requests(300)) == 65


def test_an_arm_that_leans_towards_harm_is_not_cleared():
    guard, doubtful = beside(requests(60)), count(requests(30, 0.15), SLO, LATER)
    assert guard.leans_to_harm(doubtful) and not guard.harm(doubtful) and not guard.is_cleared(doubtful)


def test_a_growing_queue_is_harm_and_a_passing_burst_is_not():
    swamped = [Outcome(at, 2 * at, "ok", first_token=2 * at - 0.5) for at in range(1, 200)]
    burst = outcomes(200) + [Outcome(90, 120, "ok", first_token=119)] * 80
    guard = Guard(SLO, {})
    assert "keep up" in guard.harm({BACKLOG: backlog(Requests.of(swamped), 0, 200)})
    assert guard.harm({BACKLOG: backlog(Requests.of(burst), 0, 200)}) is None
