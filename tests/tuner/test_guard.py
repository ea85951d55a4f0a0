import random
from statistics import median

import pytest

from setpoint_tuner.deciding.guard import BACKLOG, beside, count, count_backlog, harm, is_cleared, tolerances
from setpoint_tuner.observation import Outcome
from setpoint_tuner.slo import Slo, Target

SLO = Slo(95, {Target.LATENCY: 1})


def requests(size, late=0.0, lost=0.0, seed=0):
    rng = random.Random(seed)
    return [
        Outcome(at, at + (2 if rng.random() < late else 0.5), "failed" if rng.random() < lost else "ok")
        for at in range(1, size + 1)
    ]


def fires_after(arm, control):
    tolerated = tolerances(count(control, SLO, 1e9), SLO)
    return next((n for n in range(5, len(arm), 5) if harm(count(arm[:n], SLO, 1e9), tolerated)), None)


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


def test_an_arm_that_leans_towards_harm_is_not_cleared():
    tolerated = tolerances(count(requests(60), SLO, 1e9), SLO)
    doubtful = count(requests(12) + requests(8, late=1), SLO, 1e9)
    assert not harm(doubtful, tolerated) and not is_cleared(doubtful, tolerated)
    assert is_cleared(count(requests(20), SLO, 1e9), tolerated)


def test_a_growing_queue_is_harm_and_a_passing_burst_is_not():
    swamped = [Outcome(at, 2 * at, "ok", first_token=2 * at - 0.5) for at in range(1, 200)]
    burst = requests(200) + [Outcome(90, 120, "ok", first_token=119)] * 80
    assert "keep up" in harm({BACKLOG: count_backlog(swamped, 0, 200)}, {BACKLOG: 0.05})
    assert harm({BACKLOG: count_backlog(burst, 0, 200)}, {BACKLOG: 0.05}) is None


def test_with_no_slo_a_clearly_slower_arm_is_harm():
    assert "latency" in harm(*beside(requests(20, late=1), requests(100), Slo(), 1e9))
    assert harm(*beside(requests(20), requests(100), Slo(), 1e9)) is None
