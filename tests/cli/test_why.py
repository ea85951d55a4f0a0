from dataclasses import asdict

import pytest

from setpoint_cli.views.why import breakdown, describe
from setpoint_engine.core.wire import OutcomeRecord


@pytest.mark.parametrize(
    ("reason", "told"),
    [("no_engine", "because no engine was ready"), ("overloaded", "because the engines were full")],
)
def test_an_outage_is_told_from_overload(reason, told):
    outcome = asdict(OutcomeRecord("id", 1.0, end=3.0, ending="shed", reason=reason))
    assert told in describe(breakdown({"outcome": outcome, "records": [], "time": 0, "deployment": "chat"}))
