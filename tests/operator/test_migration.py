"""Resources as 519f385 stored them. `test_store` has state files, and `test_objects` pod templates."""

import json

import pytest

from setpoint_operator.control.plan import plan_pass
from setpoint_operator.manifest import parse_gateway_spec, parse_spec
from setpoint_operator.migration import migrated
from setpoint_operator.runtimes import runtime_of
from setpoint_operator.status import GatewayStatus, Status
from testkit.processes import ROOT
from tests.support.stored import is_within


def released(name):
    return json.loads((ROOT / f"tests/fixtures/{name}-519f385.json").read_text())


@pytest.mark.parametrize(
    ("name", "parse", "status"),
    [("llmdeployment", parse_spec, Status), ("llmgateway", parse_gateway_spec, GatewayStatus)],
)
def test_a_released_resource_opens_whole(name, parse, status):
    stored = released(name)
    assert is_within(stored["spec"], parse(stored["spec"]).model_dump(mode="json"))
    assert is_within(stored["status"], status.model_validate(stored["status"]).as_json())


def passes(status, *specs):
    """The operator starts anew before each, and so migrates each time. Gives the last plan."""
    for fields in specs:
        plan = plan_pass(parse_spec(fields), migrated(status), now=0)
        status = Status.model_validate(status.as_json() | {"rollout": plan.revisions.model_dump(mode="json")})
    return plan


def capacity_flags(spec):
    return [each for each in runtime_of(spec).arguments(spec, None, ()) if "--max-num" in each]


def test_a_capacity_that_vllm_was_never_given_restarts_no_engine_until_it_is_stated_anew():
    stored = released("llmdeployment")
    status, spec = Status.model_validate(stored["status"]), stored["spec"]
    kept = passes(status, spec, spec)
    assert (kept.revisions.candidate, capacity_flags(kept.stable)) == (None, [])
    assert capacity_flags(passes(status, spec, spec | {"model": "org/other"}).asked) == []
    stated = passes(status, spec, spec | {"engine": {}}, spec)
    assert stated.revisions.candidate and len(capacity_flags(stated.asked)) == 2


def test_a_new_resource_gets_the_capacity_that_it_states():
    spec = released("llmdeployment")["spec"]
    assert capacity_flags(passes(Status(), spec, spec).stable) == [
        "--max-num-seqs=1024",
        "--max-num-batched-tokens=32768",
    ]


def test_stored_probes_and_history_open_whole():
    stored = json.loads((ROOT / "tests/fixtures/tuning-with-probes.json").read_text())
    assert is_within(stored, Status.model_validate({"tuning": stored}).as_json()["tuning"])
