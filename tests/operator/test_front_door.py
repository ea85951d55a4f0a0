"""Joining an LLMGateway, the ways in, and what is said of hand edits."""

import json
from base64 import b64decode

import pytest
import yaml

from setpoint_gateway.config import CANARY_ANNOTATION, PoolConfig
from setpoint_operator.control.routes import claims_of, joining_of, shared_config
from setpoint_operator.control.workloads import CanaryEngines, Rollout
from setpoint_operator.kube.objects.children import Installation, Situation, children, preview_gateway
from setpoint_operator.kube.objects.common import Owner
from setpoint_operator.kube.sync.hand_edits import account_of_edit
from setpoint_operator.manifest import ManifestError, parse_gateway_spec, parse_spec, read_local_bundle
from setpoint_operator.spec.tenancy import TenantKeys
from testkit.manifests import gateway, resource

OWNER, INSTALLATION, NO_KEYS = (
    Owner("chat", "team", "uid"),
    Installation("cpu", "cuda", "control"),
    TenantKeys({}, {}),
)


def by_name(objects):
    return {(each["kind"], each["metadata"]["name"]): each for each in objects}


def objects_of(rollout=None, **fields):
    situation = Situation(None, "token", NO_KEYS, rollout=rollout or Rollout())
    return by_name(children(OWNER, parse_spec({"model": "m"} | fields), situation, INSTALLATION))


def pod_of(objects, name):
    return objects["Deployment", name]["spec"]["template"]["spec"]


def test_a_name_stays_with_the_deployment_that_serves_it_and_both_are_told():
    older, newer = PoolConfig(name="older", model="a"), PoolConfig(name="newer", model="b", adapters=["a"])
    first = shared_config([older, newer], claims_of([older, newer], None), parse_gateway_spec({}), NO_KEYS, 1)
    assert {pool.name: pool.names for pool in first.pools} == {"older": ["a"], "newer": ["b"]}
    renamed = older.model_copy(update={"model": "b"})
    claims = claims_of([renamed, newer], first)
    loser, winner = (joining_of(pool, "front", claims) for pool in (renamed, newer))
    assert (loser.has_lost_its_model, winner.is_joined, winner.reason) == (True, True, "NameConflict")
    assert "claimed by newer and older, and goes to newer" in winner.message == loser.message


def test_joining_swaps_the_gateway_for_a_route_and_leaves_the_engines_alone():
    alone, joined = objects_of(), objects_of(gateway={"ref": "front"})
    assert joined["Deployment", "chat-engine"] == alone["Deployment", "chat-engine"]
    assert not {("Service", "chat"), ("Deployment", "chat-gateway")} & joined.keys()
    assert json.loads(b64decode(joined["Secret", "chat-route"]["data"]["pool.json"]))["model"] == "m"
    front = by_name(preview_gateway("front", "team", parse_gateway_spec({}), INSTALLATION))
    peers = joined["NetworkPolicy", "chat-engine"]["spec"]["ingress"][0]["from"]
    assert {"podSelector": front["Deployment", "front-gateway"]["spec"]["selector"]} in peers
    assert joined["ConfigMap", "chat-knobs"]["data"]["gateway-only"] == "true"


def test_pods_take_their_settings_and_spread_among_their_own_kind():
    spread = [{"maxSkew": 1, "topologyKey": "zone", "whenUnsatisfiable": "DoNotSchedule"}]
    volume, mount = (
        {"name": "lora", "persistentVolumeClaim": {"claimName": "lora"}},
        {"name": "lora", "mountPath": "/lora"},
    )
    objects = objects_of(
        pod={"topologySpreadConstraints": spread, "volumes": [volume], "volumeMounts": [mount]},
        gateway={"pod": {"resources": {"limits": {"memory": "1Gi"}}, "nodeSelector": {"pool": "system"}}},
    )
    engine, front = pod_of(objects, "chat-engine"), pod_of(objects, "chat-gateway")
    assert volume in engine["volumes"] and mount in engine["containers"][0]["volumeMounts"]
    assert (front["nodeSelector"], front["containers"][0]["resources"]) == (
        {"pool": "system"},
        {"limits": {"memory": "1Gi"}},
    )
    for pod, name in ((engine, "chat-engine"), (front, "chat-gateway")):
        assert (
            pod["topologySpreadConstraints"][0]["labelSelector"]
            == objects["Deployment", name]["spec"]["selector"]
        )


@pytest.mark.parametrize("runtime", ["setpoint", "vllm"])
def test_a_check_has_no_gpu_and_a_canary_has_its_own_commit(runtime):
    new = parse_spec(
        {
            "model": "new",
            "runtime": runtime,
            "resources": {"limits": {"nvidia.com/gpu": 1, "memory": "512Mi"}},
        }
    )
    objects = objects_of(Rollout("aaa", new, CanaryEngines(new, None, "bbb", 10)), runtime=runtime)
    assert objects["Deployment", "chat-engine"] == objects_of(runtime=runtime)["Deployment", "chat-engine"]
    (check,) = pod_of(objects, "chat-check")["containers"]
    assert check["resources"] == {
        "requests": {"cpu": "100m", "memory": "512Mi"},
        "limits": {"memory": "512Mi"},
    }
    assert check["image"] == pod_of(objects, "chat-canary")["containers"][0]["image"]
    assert (
        objects["Deployment", "chat-canary"]["spec"]["template"]["metadata"]["annotations"][CANARY_ANNOTATION]
        == "10"
    )
    for name, commit in (("chat-engine", "aaa"), ("chat-canary", "bbb")):
        (container,) = pod_of(objects, name)["containers"]
        (pin,) = (
            each["valueFrom"]["configMapKeyRef"]
            for each in container["env"]
            if each["name"].endswith("COMMIT")
        )
        assert objects["ConfigMap", pin["name"]]["data"][pin["key"]] == commit
        assert ("--revision=$(SETPOINT_MODEL_COMMIT)" in container["args"]) == (runtime == "vllm")


@pytest.mark.parametrize(
    ("child", "fields", "advice"),
    [
        (("Service", "chat"), {"f:type": {}}, "(spec.type). Set spec.gateway.service.type on"),
        (("Deployment", "chat-gateway"), {"f:replicas": {}}, "Set spec.gateway.replicas on"),
        (
            ("Deployment", "chat-engine"),
            {"f:template": {"f:spec": {"f:containers": {'k:{"name":"engine"}': {".": {}, "f:image": {}}}}}},
            "(spec.template.spec.containers.image). Set spec.pod.image on",
        ),
        (("PodDisruptionBudget", "chat-engine"), {"f:maxUnavailable": {}}, "No field sets that."),
    ],
)
def test_a_hand_edit_is_answered_with_the_field_to_use(child, fields, advice):
    edited = objects_of()[child]
    edited["metadata"]["managedFields"] = [
        {"manager": "kubectl-edit", "operation": "Update", "fieldsV1": {"f:spec": fields}}
    ]
    assert advice in account_of_edit(OWNER, edited)


@pytest.mark.parametrize(
    ("documents", "message"),
    [
        (
            [resource(model="m", gateway={"ref": "front"})],
            "joins LLMGateway front, which must be in the same file",
        ),
        ([gateway(), gateway("other")], "it has 2 LLMGateways"),
        ([gateway(), resource(model="m"), resource(model="n")], "are named chat"),
        ([gateway(replica=2)], r"spec.replica is not a field \(did you mean replicas"),
    ],
)
def test_a_file_that_up_cannot_run_is_refused_with_the_cause(tmp_path, documents, message):
    (path := tmp_path / "all.yaml").write_text(yaml.safe_dump_all(documents))
    with pytest.raises(ManifestError, match=message):
        read_local_bundle(path)
