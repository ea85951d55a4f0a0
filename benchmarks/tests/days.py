"""`make check-control` runs this, since it takes minutes."""

from benchmarks.control.generate import generate
from testkit.scenarios.control import ControlScenario


def test_a_day_is_drawn_for_a_fleet_too_large_to_have_a_quick_one():
    day = ControlScenario.model_validate(generate(317))
    assert day.specs[0].autoscaling.max_replicas > 80
