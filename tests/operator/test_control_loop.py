"""The whole system on a virtual clock. The scenarios that take longest are in `tests/control`."""

import json
import subprocess
import sys

import pytest

from testkit.processes import ROOT
from testkit.scenarios.control import FOLDER
from tests.support.control import counts, results, simulate

pytestmark = pytest.mark.slow


def test_the_command_prints_json_and_a_saved_count_gives_way_to_the_bounds():
    command = [sys.executable, "-m", "benchmarks.control", FOLDER / "lowered-bounds.yaml", "--json"]
    printed = json.loads(subprocess.run(command, cwd=ROOT, capture_output=True, check=True).stdout)
    assert printed["replicas"] == [[0, 6], [20, 2]] and printed["status"]["autoscaling"]["replicas"] == 2
    assert printed["requests"] > 200 and printed["missed"] == 0 and 0 < printed["lastFirstToken"] < 2
    assert 2 * 60 < 3600 * printed["replicaHours"] < 6 * 60


def test_a_starved_engine_is_mended_within_a_few_minutes():
    result = simulate("starved", until=lambda status: status.condition("SLOMet").status == "True")
    assert "Promoted" in results(result)
    assert result.status.condition("SLOMet").status == "True" and result.statuses[-1][0] < 480


def test_a_slow_spell_asks_for_no_replicas_and_is_forgotten():
    result = simulate("slow-spell")
    assert not any("It needs" in status.tuning.message for _, status in result.statuses)
    forecast = result.status.tuning.forecast
    assert result.status.slo.verdict == "met" and forecast.trusted and forecast.capacity >= forecast.offered


def test_engines_that_never_start_hold_up_no_scaling_down():
    result = simulate("no-room")
    assert max(counts(result)) > 4 and counts(result)[-2:] == [1, 0]


def test_knobs_that_stop_keeping_up_give_way_and_status_asks_for_replicas():
    result = simulate("one-sequence-trap")
    assert result.last_first_token < 3 and result.status.tuning.fallback
    assert result.status.slo.verdict == "missed" and "It needs" in result.status.tuning.message


def test_engines_that_are_loading_are_not_counted_as_serving():
    result = simulate("engines-loading", until=lambda status: "It needs" in status.tuning.message)
    assert any(f"It needs {count} replicas" in result.status.tuning.message for count in (3, 4))


def test_a_good_trial_is_not_blamed_for_what_its_fleet_sheds():
    assert results(simulate("overloaded-fleet", until=lambda status: status.tuning.trials)) == ["Promoted"]


def test_a_canary_that_turns_its_share_away_is_rolled_back():
    result = simulate("slow-canary", until=lambda status: status.rollout.history)
    assert [each.result for each in result.status.rollout.history] == ["RolledBack"]
