"""An LLMGateway's objects on a real control plane. It needs no engine; `make check-fleet` has those."""

import json

import pytest

from testkit.cluster.chart import NAMESPACE
from testkit.engines.serving import Http
from testkit.manifests import gateway, resource
from testkit.processes import ROOT

pytestmark = [pytest.mark.cluster, pytest.mark.xdist_group("cluster")]

WAYS_IN = {
    "service": {"type": "NodePort", "annotations": {"example.com/internal": "true"}},
    "ingress": {"host": "llm.example.com", "className": "nginx", "tlsSecretName": "tls"},
    "httpRoute": {"parentRefs": [{"name": "edge", "namespace": "infra"}], "hostnames": ["llm.example.com"]},
}


def test_the_ways_in_are_accepted_mended_and_removed_and_a_name_goes_to_one_deployment(cluster, own_node):
    def conditions():
        status = cluster.get("llmgateways", "door", "/apis/setpoint.dev/v1alpha1")["status"]
        return {
            each["type"]: each["message"] for each in status.get("conditions", ()) if each["status"] == "True"
        }

    def listed(kinds):
        found = json.loads(
            cluster.kubectl("get", kinds, "-l", "setpoint.dev/deployment=gateway.door", "-o=json").stdout
        )
        return {each["kind"]: each for each in found["items"]}

    joined = {"model": "m", "replicas": 0, "gateway": {"ref": "door"}}
    cluster.apply(resource("first", **joined))
    cluster.condition("first", "Joined", "False", "GatewayMissing")
    cluster.apply(gateway("door", **WAYS_IN), resource("second", **joined))
    assert "HTTPRoute; install its CRD" in cluster.until(
        lambda: conditions().get("Stalled"), "the missing CRD"
    )
    cluster.kubectl("create", "-f", ROOT / "tests/fixtures/httproute-crd.json")
    cluster.await_crds()
    cluster.apply(gateway("door", **WAYS_IN, pod={"labels": {"team": "platform"}}))
    cluster.until(lambda: "Ready" in conditions(), "the gateway")
    made = listed("services,ingresses,httproutes")
    assert made["Service"]["spec"]["type"] == "NodePort"
    assert [rule["timeouts"] for rule in made["HTTPRoute"]["spec"]["rules"]] == [{"request": "0s"}] * 2
    assert made["Ingress"]["metadata"]["annotations"]["nginx.ingress.kubernetes.io/proxy-buffering"] == "off"
    assert "/admin" not in json.dumps(made) and "/metrics" not in json.dumps(made)

    refusal = {"type": "Accepted", "status": "False", "reason": "Invalid", "message": "timeouts: unsupported"}
    refusal["lastTransitionTime"] = "2026-01-01T00:00:00Z"
    parent = {"parentRef": {"name": "edge"}, "controllerName": "example.com/gateway", "conditions": [refusal]}
    verdict = json.dumps({"status": {"parents": [parent]}})
    cluster.kubectl("patch", "httproute/door", "--subresource=status", "--type=merge", "-p", verdict)
    assert "timeouts: false" in cluster.until(lambda: conditions().get("Stalled"), "the route's refusal")
    cluster.apply(
        gateway(
            "door",
            **WAYS_IN | {"httpRoute": WAYS_IN["httpRoute"] | {"timeouts": False}},
            pod={"labels": {"team": "platform"}},
        )
    )
    cluster.until(
        lambda: "timeouts" not in listed("httproutes")["HTTPRoute"]["spec"]["rules"][0], "the field to go"
    )

    assert "goes to first" in cluster.condition("second", "Stalled", reason="NameConflict")["message"]
    assert cluster.condition("first", "Joined", reason="NameConflict") and cluster.condition("first", "Ready")
    assert cluster.status("first")["url"] == f"http://door.{NAMESPACE}.svc:8000"
    cluster.kubectl("delete", "llm", "first")
    cluster.condition("second", "Ready")
    cluster.until(lambda: len(cluster.pods("gateway.door", "gateway")) == 1, "one gateway")
    assert [model.id for model in Http(cluster.gateway_url("gateway.door")).openai.models.list()] == ["m"]

    cluster.kubectl("patch", "service/door", "-p", '{"spec": {"type": "LoadBalancer"}}')
    cluster.until(
        lambda: "Set spec.service.type on the LLMGateway" in cluster.kubectl("get", "events").stdout,
        "an Event",
    )
    cluster.apply(gateway("door", pod={"labels": {"team": "platform"}}))
    cluster.until(lambda: not listed("ingresses,httproutes"), "the ways in to go")
    cluster.until(lambda: listed("services")["Service"]["spec"]["type"] == "ClusterIP", "the Service")
    cluster.kubectl("delete", "llm/second", "llmgw/door")
