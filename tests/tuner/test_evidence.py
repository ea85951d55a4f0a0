import numpy as np
import pytest

from setpoint_tuner.evidence import Samples, Tally


@pytest.mark.parametrize("share", [0.01, 0.05, 0.4])
def test_the_true_share_is_ruled_out_no_more_often_than_stated_however_often_it_is_read(share):
    histories = (np.random.default_rng(0).random((300, 1500)) < share).cumsum(axis=1)
    tallies = [[Tally(missed[n - 1], n) for n in range(10, 1501, 10)] for missed in histories]
    assert sum(any(each.is_below(share) for each in readings) for readings in tallies) <= 0.05 * 300
    assert sum(any(each.is_above(share) for each in readings) for readings in tallies) <= 0.01 * 300


def test_its_range_narrows_around_the_share():
    few, many = Tally(10, 100), Tally(1000, 10_000)
    assert few.low < many.low < 0.1 < many.high < few.high < 0.25
    assert (Tally().low, Tally().high) == (0, 1)


def test_a_bunch_of_misses_is_worth_about_one():
    arrivals = np.arange(3000.0)
    apart, together = (Samples.of(arrivals, each) for each in (arrivals % 10 == 0, arrivals % 200 < 20))
    assert apart.tally() == (300, 3000)
    assert together.tally().share == pytest.approx(0.1) and 5 < together.tally().missed < 40


def test_a_change_at_the_very_end_of_a_sparse_history_leaves_something_to_judge():
    rng = np.random.default_rng(0)
    for requests in rng.integers(1, 400, 200):
        arrivals = rng.exponential(rng.choice([1, 100]), requests).cumsum()
        gaps, is_last = np.full(requests, 50.0), np.arange(requests) >= requests - rng.integers(1, 6)
        since, tally = Samples(arrivals, gaps * (is_last == rng.choice([True, False])), gaps).latest(60)
        assert since in arrivals and tally.total > 0
