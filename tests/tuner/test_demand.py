import numpy as np
import pytest

from setpoint_tuner.demand import Demand


def demand_of(points, seed=0, burstiness=1):
    """At the last of these pairs of a second and a rate."""
    now, shape = points[-1][0], burstiness**-2
    expected = np.interp(np.arange(now + 1), *zip(*points, strict=True)).cumsum()
    counts = np.random.default_rng(seed).gamma(shape, 1 / shape, 2 * int(expected[-1])).cumsum()
    return Demand.of(np.interp(counts[counts < expected[-1]], expected, np.arange(now + 1)), now)


@pytest.mark.parametrize("burstiness", [1, 3])
def test_steady_traffic_is_seldom_taken_for_a_trend(burstiness):
    found = [demand_of([(0, 5), (900, 5)], seed, burstiness) for seed in range(40)]
    assert sum(each.expected_in(300) != pytest.approx(5, rel=0.2) for each in found) <= 3


def test_a_step_shows_within_seconds_and_is_not_taken_for_a_ramp():
    demand = demand_of([(0, 10), (600, 10), (601, 30), (625, 30)])
    assert demand.rate == demand.expected_in(300) == pytest.approx(30, rel=0.15)


def test_a_quick_rise_in_bursty_traffic_is_not_followed_ahead():
    found = [demand_of([(0, 8), (300, 8), (380, 24)], seed, 3) for seed in range(100)]
    assert max(each.expected_in(300) for each in found) < 2 * 24


def test_a_ramp_is_followed_ahead():
    demand = demand_of([(0, 5), (400, 5), (900, 15)])
    assert (demand.rate, demand.expected_in(300)) == pytest.approx((15, 21), rel=0.1)


@pytest.mark.parametrize("arrivals", [[], [100.0], [100.0] * 50])
def test_few_arrivals_or_all_at_once_give_a_finite_rate(arrivals):
    demand = Demand.of(np.array(arrivals), 100)
    assert 0 <= demand.expected_in(300) <= len(arrivals)
