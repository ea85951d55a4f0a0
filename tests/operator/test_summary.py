"""What status and `setpoint up` say of overload, and of a rollout."""

from pathlib import Path

from setpoint_cli.views.status import show
from setpoint_engine.core.knobs import Knobs
from setpoint_operator.control.summary import Stamp, summarise
from setpoint_operator.control.workloads import Member, Workloads
from setpoint_operator.local.narration import Narrator
from setpoint_operator.manifest import parse_spec
from setpoint_operator.status import Status
from setpoint_operator.status.rollout import Candidate, Revision, RolloutState
from setpoint_tuner.observation import Observation, Outcome
from setpoint_tuner.slo import Judgement
from setpoint_tuner.state import TunerState

ENGINE, NOW = Member("engine", "http://engine", True), 1000


def summary(engines=(ENGINE,), outcomes=(), rollout=None):
    workloads = Workloads("http://chat", "", engines, [Member("gateway", "http://gateway", True)])
    seen, tuner = Observation(frozenset(), [], outcomes), TunerState(knobs=Knobs())
    spec = parse_spec({"model": "m"})
    return summarise(
        Stamp(Status(), 1, NOW), spec, workloads, seen, Judgement({}), tuner, None, rollout=rollout
    )


def test_in_overload_it_gives_the_queue_and_the_sheds(capsys):
    waiting, streaming = [Outcome(NOW - 5)] * 3, Outcome(NOW - 5, first_token=NOW - 4)
    ended = [
        Outcome(NOW - age, NOW - age, how)
        for age, how in ((1, "shed"), (9, "shed"), (99, "shed"), (1, "failed"))
    ]
    status = summary(outcomes=[*waiting, streaming, *ended])
    show({"metadata": {"name": "chat"}, "spec": {}, "status": status.as_json()})
    assert "Waiting for a first token: 3. Shed in the last minute: 2." in capsys.readouterr().out


def test_a_clean_rollout_raises_no_alarm():
    narrator, old = Narrator((said := []).append), Member("old", "http://old", True, is_current=False)
    replacing = RolloutState(
        stable=Revision(id="b", spec={}), candidate=Candidate(id="b", stage="Replacing", since=0)
    )
    for status in (
        summary(),
        summary([old], rollout=replacing),
        summary([old, ENGINE], rollout=replacing),
        summary([]),
    ):
        narrator.tell_of_deployment(status, Path())
    assert [each for each in said if "Not ready" in each] == ["Not ready: 0 of 1 engines are ready."]
