"""`make check-control`: the scenarios that take a minute or more each."""

from itertools import pairwise

from tests.support.control import counts, simulate


def test_no_replica_is_added_for_a_target_that_a_lone_request_misses():
    result = simulate("target-out-of-reach")
    assert counts(result) == [2] and "even a lone request misses" in result.status.autoscaling.reason


def test_engines_that_are_starting_count():
    result = simulate("step")
    assert max(counts(result)) <= 5 and counts(result)[-1] == 4


def test_scaling_leads_a_ramp_and_knobs_that_were_tuned_before_it_do_no_harm():
    tuned, fixed = (simulate("ramp", {"tuning": {"mode": mode}}) for mode in ("Apply", "Disabled"))
    assert tuned.missed() <= fixed.missed() + 0.005 and fixed.missed() < 0.05


def test_with_slow_starts_no_scaling_down_is_soon_undone():
    result = simulate("bursts")
    moves = [(at, after - before) for (_, before), (at, after) in pairwise(result.replicas)]
    assert not any(first < 0 < second and then - at < 120 for (at, first), (then, second) in pairwise(moves))
    assert result.missed() < 0.05
