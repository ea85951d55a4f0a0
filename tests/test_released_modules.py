from importlib import import_module

import pytest

NAMES = {
    "setpoint_tuner.controller": "SetKnobs decide follow_spec pause describe",
    "setpoint_tuner.state": "Baseline ActiveTrial FinishedTrial Rest TunerState",
    "setpoint_tuner.planning": "Plan Planner Setting",
    "setpoint_tuner.profiles": "Profile ProfileError bundled_names load_profile",
    "setpoint_tuner.traces": "Trace TraceError read_trace",
    "setpoint_operator.spec": "Spec SloSpec EngineSpec",
}


@pytest.mark.parametrize("module", NAMES)
def test_a_module_that_was_moved_or_rebuilt_keeps_its_names(module):
    assert [name for name in NAMES[module].split() if not hasattr(import_module(module), name)] == []


def test_an_old_path_gives_the_same_module():
    from setpoint_tuner import traces
    from setpoint_tuner.offline import traces as moved

    assert traces is moved
