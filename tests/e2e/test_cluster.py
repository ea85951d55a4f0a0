"""The chart, the operator and its pods, on a real control plane."""

import json
import os
import subprocess
from types import SimpleNamespace

import pytest
import yaml

from tests.support.control_plane import control_plane
from tests.support.engines import Http
from tests.support.load import crowd
from tests.support.manifests import WRONG_SPECS, resource
from tests.support.node import running_node
from tests.support.processes import REAL_MODEL, ROOT, SETPOINT, wait_for

pytestmark = pytest.mark.cluster

RESOURCES = "/apis/setpoint.dev/v1alpha1/namespaces/default/llmdeployments"
CHILD_KINDS = "deployments,replicasets,pods,services,configmaps,secrets,serviceaccounts,roles,rolebindings"


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with control_plane(tmp_path_factory.mktemp("cluster")) as plane, running_node(plane) as node:
        plane.kubectl("label", "namespace", "default", "pod-security.kubernetes.io/enforce=restricted")
        plane.run(
            "helm",
            "install",
            "setpoint",
            ROOT / "charts/setpoint",
            "--namespace=setpoint",
            "--create-namespace",
        )
        plane.kubectl("wait", "--for=condition=Established", "crd/llmdeployments.setpoint.dev")

        def status(name):
            return plane.call("GET", f"{RESOURCES}/{name}")["status"]

        def until(probe, what):
            return wait_for(
                probe,
                lambda: f"{what}\n{plane.call('GET', RESOURCES)}\n{node.logs()}",
                seconds=240,
                every=0.5,
            )

        def condition(name, kind):
            def find():
                return next(
                    (
                        c
                        for c in status(name).get("conditions", [])
                        if (c["type"], c["status"]) == (kind, "True")
                    ),
                    None,
                )

            return until(find, f"{name} to be {kind}")

        yield SimpleNamespace(
            plane=plane, kubectl=plane.kubectl, node=node, status=status, until=until, condition=condition
        )


def test_the_api_server_refuses_what_up_refuses(cluster):
    def apply(document):
        return cluster.kubectl("apply", "--dry-run=server", "-f", "-", stdin=document, check=False)

    assert [fields for fields, _ in WRONG_SPECS if apply(resource(model="m", **fields)).returncode == 0] == []
    assert "must be a duration above zero" in apply(resource(model="m", slo={"latency": "soon"})).stderr
    assert "metadata.name must be" in apply(resource("1.5b", model="m")).stderr
    assert (
        apply(
            resource(
                model="m",
                engine={"gpuMemoryUtilization": 1},
                tuning={"bounds": {"gpuMemoryUtilization": {"min": 0.5}}},
            )
        ).stderr
        == ""
    )
    cluster.kubectl("apply", "--dry-run=server", "-f", ROOT / "examples")


@pytest.mark.real_model
def test_an_example_is_served_tuned_and_removed(cluster):
    kubectl, node = cluster.kubectl, cluster.node
    example = yaml.safe_load((ROOT / "examples/poor-start.yaml").read_text())
    assert example["spec"]["model"] == REAL_MODEL
    kubectl("apply", "-f", ROOT / "examples/poor-start.yaml")
    kubectl("apply", "-f", "-", stdin=resource("broken", model="/no/such/model"))
    assert "is not a folder" in cluster.condition("broken", "Stalled")["message"]
    cluster.condition("poor-start", "Ready")
    kubectl("delete", "llm", "broken")

    (gateway,), (engine,), (operator,) = map(
        node.live, ("poor-start-gateway", "poor-start-engine", "setpoint-operator")
    )
    url = f"http://{gateway.address}:8000"
    question = [{"role": "user", "content": "What is the capital of France?"}]
    answer = Http(url).openai.chat.completions.create(
        model=REAL_MODEL, messages=question, temperature=0, max_tokens=20
    )
    assert "Paris" in answer.choices[0].message.content
    service = cluster.plane.call("GET", "/api/v1/namespaces/default/services/poor-start")
    assert service["spec"]["selector"].items() <= gateway.manifest["metadata"]["labels"].items()

    def tuning():
        return cluster.status("poor-start")["tuning"]

    with crowd(url) as traffic:
        cluster.until(lambda: tuning().get("trial"), "a trial")
        operator.process.kill()  # mid-trial: its successor must carry on from status
        cluster.until(
            lambda: any(trial["result"] == "Promoted" for trial in tuning()["trials"]), "a promotion"
        )
    assert [sample.error for sample in traffic.samples if sample.error] == []
    assert node.live("poor-start-") in ([gateway, engine], [engine, gateway])
    assert (gateway.restarts, engine.restarts, operator.restarts) == (0, 0, 1)
    assert [trial["number"] for trial in tuning()["trials"]] == list(range(1, len(tuning()["trials"]) + 1))
    assert tuning()["knobs"]["maxNumSeqs"] > 1

    def stored_knobs():
        return json.loads(
            cluster.plane.call("GET", "/api/v1/namespaces/default/configmaps/poor-start-knobs")["data"][
                "knobs.json"
            ]
        )

    cluster.until(lambda: stored_knobs() == tuning()["knobs"], "the promoted knobs to reach the ConfigMap")
    header, row = (line.split() for line in kubectl("get", "llm", "poor-start").stdout.splitlines())
    assert header == ["NAME", "MODEL", "READY", "P95", "TARGET", "TOKENS/S", "TUNING", "AGE"]
    assert (len(row), row[1], row[2], row[4]) == (8, REAL_MODEL, "1", "2s")
    assert "TrialPromoted" in kubectl("get", "events").stdout
    env = os.environ | {"KUBECONFIG": str(cluster.plane.kubeconfig)}
    assert "Promoted" in subprocess.check_output(
        [*SETPOINT, "status", "poor-start", "-n", "default"], env=env, text=True
    )
    assert "forbidden" not in (operator.log + gateway.log).lower()

    kubectl("delete", "llm", "poor-start", "--timeout=10s")
    cluster.until(
        lambda: not kubectl("get", CHILD_KINDS, "-l", "setpoint.dev/deployment").stdout, "its children to go"
    )
    assert node.live("poor-start-") == []


def test_scaling_converges_and_the_gateway_follows(cluster, tiny_model):
    cluster.kubectl("apply", "-f", "-", stdin=resource("scaled", model=tiny_model))
    cluster.condition("scaled", "Ready")
    (gateway,) = cluster.node.live("scaled-gateway")
    http = Http(f"http://{gateway.address}:8000")
    for replicas in (2, 1):
        cluster.kubectl("scale", "llm/scaled", f"--replicas={replicas}")
        cluster.until(lambda n=replicas: cluster.status("scaled")["readyReplicas"] == n, "status to follow")
        cluster.until(
            lambda n=replicas: http.metric("setpoint_gateway_ready_engines") == n, "the gateway to follow"
        )
        assert http.complete().status == 200
    cluster.kubectl("delete", "llm", "scaled")


def test_a_strangers_object_is_not_taken_over(cluster):
    cluster.kubectl("create", "service", "clusterip", "taken", "--tcp=80")
    cluster.kubectl("apply", "-f", "-", stdin=resource("taken", model="/m"))
    assert cluster.condition("taken", "Stalled")["reason"] == "NameTaken"
    assert (
        "ownerReferences"
        not in cluster.plane.call("GET", "/api/v1/namespaces/default/services/taken")["metadata"]
    )
