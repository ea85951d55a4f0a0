"""Probes in the whole system, on a virtual clock."""

import pytest

from setpoint_tuner.probing.state import Ending, ProbeState
from tests.support.control import simulate

pytestmark = pytest.mark.slow
EXTRA = {"replicas": 1, "tuning": {"probes": "Extra"}}


def probes(status):
    return status.tuning.probes or ProbeState()


def until_one_ends(spec=None, **fields):
    return simulate("spare-replica", spec, fields=fields, until=lambda status: probes(status).last)


@pytest.fixture(scope="module")
def start():
    """When the first probe does."""
    return simulate("spare-replica", until=lambda status: probes(status).running).statuses[-1][0]


def test_a_spare_replica_is_measured_and_its_requests_count_nowhere():
    result = until_one_ends()
    (measured,), tuning = probes(result.status).measurement.results, result.status.tuning
    assert measured.name == "spec" and measured.held_at < measured.missed_at <= 1.15 * measured.held_at
    assert measured.predicted == pytest.approx(measured.capacity, rel=0.25) and len(measured.curve) > 2
    assert (
        tuning.forecast.capacity == pytest.approx(measured.capacity, rel=0.15) and tuning.forecast.correction
    )
    assert (
        result.missed() == 0 and max(status.tokens_per_second or 0 for _, status in result.statuses) < 2 * 64
    )
    assert result.replica_hours == pytest.approx(3 * result.statuses[-1][0] / 3600, rel=0.01)


@pytest.mark.xdist_group("probe start")
def test_a_burst_takes_the_replica_back_and_no_figure_changes(start):
    burst = start + 30
    result = until_one_ends(rate=[[burst, 8], [burst + 1, 60]])
    last = probes(result.status).last
    assert last.result is Ending.CUT_SHORT and "needed the replica" in last.message
    assert result.statuses[-1][0] < burst + 10 and result.missed() == 0
    assert not probes(result.status).measurement and not result.status.tuning.forecast.correction


@pytest.mark.xdist_group("probe start")
def test_a_moments_crowd_only_pauses_it(start):
    crowd = int(start) + 30
    result = until_one_ends(rate=[[crowd, 8], [crowd + 0.1, 40], [crowd + 0.9, 40], [crowd + 1, 8]])
    assert any("Pausing" in probes(status).message for _, status in result.statuses)
    assert probes(result.status).last.result is Ending.MEASURED and result.missed() == 0


@pytest.mark.xdist_group("probe start")
def test_an_edit_cuts_it_short(start):
    result = until_one_ends(edits=[{"at": start + 10, "spec": {"slo": {"timeToFirstToken": "2s"}}}])
    assert "the spec changed" in probes(result.status).last.message


def test_a_busy_lone_replica_is_never_lent():
    result = simulate("spare-replica", {"replicas": 1}, fields={"seconds": 400})
    assert "no replica can be spared" in probes(result.status).message and not probes(result.status).last


def test_an_extra_pod_that_finds_no_room_is_given_up():
    result = until_one_ends(EXTRA, room=1, rate=[[0, 2]])
    assert "no node has room" in probes(result.status).last.message and result.missed() == 0


def test_alternatives_are_ranked_by_cost_and_one_that_cannot_run_is_named():
    alternatives = [
        {"name": "unfit", "engine": {"extraArgs": ["--seed=1"]}},
        {"name": "cheap", "pricePerHour": 1},
    ]
    result = until_one_ends({"pricePerHour": 2, "tuning": {"alternatives": alternatives}})
    measurement = probes(result.status).measurement
    cheap, spec, unfit = measurement.results
    assert (measurement.cheapest, spec.name, unfit.held_at) == ("cheap", "spec", None)
    assert cheap.relative_cost.low < 0.5 < cheap.relative_cost.high < 1 and "pricePerHour: 1" in cheap.patch
    assert "extraArgs" in unfit.problem and result.status.replicas == 3
