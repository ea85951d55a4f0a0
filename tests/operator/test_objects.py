import pytest

from setpoint_engine.core.knobs import Knobs
from setpoint_operator.kube import crd
from setpoint_operator.kube.engine_objects import engine_objects
from setpoint_operator.kube.objects import Owner
from setpoint_operator.kube.pods import as_member
from setpoint_operator.manifest import parse_spec
from tests.support.processes import ROOT


def template(knobs=None, **fields):
    _, deployment = engine_objects(
        Owner("chat", "team", "uid"), parse_spec({"model": "m"} | fields), knobs or Knobs(), "image"
    )
    return deployment["spec"]["template"]


@pytest.mark.parametrize("path", ["crds/llmdeployments.yaml", "charts/setpoint/files/llmdeployments.yaml"])
def test_the_crd_on_disk_is_current(path):
    assert (ROOT / path).read_text() == crd.as_yaml(), "run `make crd`"


def test_only_what_needs_a_new_process_changes_the_pod_template():
    live = {
        "replicas": 3,
        "slo": {"latency": "1s"},
        "engine": {"maxNumSeqs": 2},
        "tuning": {"mode": "Disabled"},
    }
    assert template(Knobs(7), **live) == template()
    assert template(engine={"maxModelLen": 512}) != template()


def test_a_models_name_stays_text():
    arguments = template(model="--api-key=$(SETPOINT_ADMIN_TOKEN)")["spec"]["containers"][0]["args"]
    assert arguments[-2:] == ["--", "--api-key=$$(SETPOINT_ADMIN_TOKEN)"]


def test_a_slow_load_is_allowed_and_service_variables_are_off():
    pod = template()["spec"]
    probe = pod["containers"][0]["startupProbe"]
    assert (probe["periodSeconds"] * probe["failureThreshold"], pod["enableServiceLinks"]) == (3600, False)


def crashed(**ended):
    return {
        "containerStatuses": [
            {"state": {"waiting": {"reason": "CrashLoopBackOff"}}, "lastState": {"terminated": ended}}
        ]
    }


@pytest.mark.parametrize(
    ("status", "problem"),
    [
        ({}, None),
        ({"containerStatuses": [{"state": {"waiting": {"reason": "ContainerCreating"}}}]}, None),
        (
            {"containerStatuses": [{"state": {"waiting": {"reason": "ErrImagePull", "message": "denied"}}}]},
            "ErrImagePull: denied",
        ),
        (
            {"conditions": [{"type": "PodScheduled", "reason": "Unschedulable", "message": "full"}]},
            "it can't be scheduled: full",
        ),
        (crashed(reason="OOMKilled"), "it ran out of memory (OOMKilled); raise resources.limits.memory"),
        (crashed(exitCode=2, message="loading\nerror: no such model\n"), "no such model"),
        (
            crashed(exitCode=139, message="INFO Serving"),
            "it exited with code 139; its log ends: INFO Serving",
        ),
        (crashed(reason="OOMKilled") | {"conditions": [{"type": "Ready", "status": "True"}]}, None),
    ],
)
def test_a_pods_real_problem_is_named(status, problem):
    assert as_member({"metadata": {"name": "pod"}, "status": status}, None).problem == problem
