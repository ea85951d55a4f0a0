import math

import pytest

from setpoint_engine.core.knobs import Knobs
from setpoint_engine.core.records import StepRecord
from setpoint_tuner.observation import Outcome, Replica
from setpoint_tuner.scaling.fleet_load import growth, measure
from setpoint_tuner.scaling.sizing import size
from setpoint_tuner.slo import Slo, Target
from tests.support.scheduling import make_scheduler

CONFIG = make_scheduler().config
NOW, REPLICAS, PLACES = 1e9, 4, 40
SLO = Slo(95, {Target.LATENCY: 10})


def arrivals(each_minute, latency=2):
    """`each_minute` runs from the oldest to the last."""
    ages = [
        60 * (minute + index / count)
        for minute, count in enumerate(reversed(each_minute))
        for index in range(count)
    ]
    ends = ((NOW - age + latency, "ok") if age > latency else () for age in ages)
    return [Outcome(NOW - age, *end, dispatch=NOW - age) for age, end in zip(ages, ends, strict=True)]


def counts(batch, *, work=0.0, latency=2, each_minute=(200,) * 3, slo=SLO, target=0.85, capacity=None):
    """The fewest replicas that may stay, and the fewest to shrink to. `work` is a share of a step's time."""
    steps, start = [], NOW - 61
    while start < NOW:
        decodes = batch + (-batch // 2, batch // 2 + batch % 2)[len(steps) % 2] * bool(work)
        seconds = 0.5 * (1 - work + work * decodes / batch)
        steps.append(StepRecord(start, seconds, 0, 0, 0, decodes, decodes, 0, 0, batch, 0, 0, ()))
        start += seconds
    replicas = [Replica(f"e{i}", "", "", CONFIG, Knobs(PLACES), 0, 0, None, steps) for i in range(REPLICAS)]
    outcomes = arrivals(each_minute, latency)
    load = measure(replicas, outcomes, NOW - 60, NOW)
    need = size(load, replicas, outcomes, NOW, slo=slo, target_occupancy=target, capacity=capacity)
    return math.ceil(need.least), math.ceil(need.ample)


def test_occupancy_a_little_over_its_target_adds_no_replica_while_the_slo_is_seen_to_hold():
    assert counts(36)[0] == 4
    assert counts(36, slo=Slo())[0] == 5
    assert counts(36, each_minute=(10,) * 3)[0] == 5
    assert counts(36, target=0.7)[0] == 5
    assert counts(40)[0] == 5


def test_a_rising_load_gets_replicas_for_what_is_to_come_and_loses_none():
    assert counts(36, each_minute=(100, 200, 300))[0] == 7
    assert counts(20)[1] == 3
    assert counts(20, each_minute=(100, 200, 300))[1] == 4


def test_fewer_replicas_are_expected_to_take_slower_steps():
    assert counts(16)[1] == 2
    assert counts(16, work=0.5)[1] == 3


def test_replicas_stay_if_slower_steps_would_miss_the_slo():
    assert counts(8, work=0.5, latency=2)[1] == 3
    assert counts(8, work=0.5, latency=8)[1] == 4


@pytest.mark.parametrize("latency", [9.5, 30])
def test_a_latency_that_load_is_not_to_blame_for_keeps_no_replica(latency):
    assert counts(2, latency=latency)[1] == 1


def test_replicas_that_are_all_work_neither_grow_nor_shrink_while_batches_have_room():
    assert counts(8, work=1) == (4, 5)


def test_while_the_slo_is_met_a_low_capacity_figure_only_keeps_a_fleet_from_going_down_to_one():
    assert counts(10) == counts(10, capacity=15) == (2, 2)
    assert counts(2) == (1, 1)
    assert counts(2, capacity=3) == (1, 2)


def test_with_no_verdict_on_the_slo_a_low_capacity_figure_adds_replicas():
    assert counts(10, capacity=15, each_minute=(10,) * 3)[0] == 6


@pytest.mark.parametrize(
    ("each_minute", "expected"),
    [((), 1), ((300,), 1), ((5, 5, 12), 1), ((300, 300, 100), 1), ((300, 300, 390), 1.3), ((5, 5, 300), 1.5)],
)
def test_only_a_rise_beyond_chance_is_growth(each_minute, expected):
    assert growth(arrivals(each_minute), NOW) == pytest.approx(expected)
