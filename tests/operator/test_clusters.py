"""What GKE, OpenShift and a real vLLM need of the pods."""

import json

import pytest
import yaml

from setpoint_operator.control.routes import pool_of
from setpoint_operator.control.workloads import Rollout, explain_exit
from setpoint_operator.kube.objects.children import Installation, Situation, children
from setpoint_operator.kube.objects.common import Owner
from setpoint_operator.kube.sync.pods import refusal_of
from setpoint_operator.manifest import ManifestError, parse_bundle, parse_spec
from setpoint_operator.runtimes import runtime_of
from setpoint_operator.spec.tenancy import TenantKeys
from testkit.manifests import resource

ON_GKE = {
    "resources": {"limits": {"nvidia.com/gpu": 1}},
    "pod": {
        "nodeSelector": {"cloud.google.com/gke-accelerator": "nvidia-l4", "region": "eu"},
        "tolerations": [
            {"key": "nvidia.com/gpu", "operator": "Exists"},
            {"key": "team", "operator": "Exists"},
        ],
    },
}


def pods(assigns_users=False, **fields):
    spec, installation = (
        parse_spec({"model": "org/m"} | fields),
        Installation("a", "b", "c", assigns_users=assigns_users),
    )
    situation = Situation(None, "", TenantKeys({}, {}), rollout=Rollout("abc", check=spec))
    return {
        each["metadata"]["name"].removeprefix("chat-"): each["spec"]["template"]["spec"]
        for each in children(Owner("chat", "team", "uid"), spec, situation, installation)
        if each["kind"] == "Deployment"
    }


def vllm(*flags, **fields):
    return pods(runtime="vllm", engine={"extraArgs": list(flags)}, **fields)["engine"]["containers"][0]


def test_a_check_asks_for_no_gpu_node_unless_it_needs_an_engines_claim():
    check = pods(**ON_GKE)["check"]
    assert (check["nodeSelector"], [each["key"] for each in check["tolerations"]]) == (
        {"region": "eu"},
        ["team"],
    )
    beside = pods(**ON_GKE, model="pvc://models/m")["check"]
    assert list(beside["affinity"]["podAffinity"]) == ["requiredDuringSchedulingIgnoredDuringExecution"]


def test_on_openshift_no_pod_names_its_user_and_elsewhere_a_refusal_names_the_field():
    made = pods(assigns_users=True, runtime="vllm", source={"cacheClaimName": "cache"})
    assert [set(each["securityContext"]) for each in made.values()] == [
        {"runAsNonRoot", "seccompProfile"}
    ] * 3
    failure = {"type": "ReplicaFailure", "status": "True", "message": "runAsUser: Invalid value: 65532"}
    assert "Set pod.securityContext" in refusal_of({"status": {"conditions": [failure]}})


def test_an_accelerator_that_no_default_image_can_use_needs_an_image():
    manifest = resource(model="m", runtime="vllm", resources={"limits": {"amd.com/gpu": 1}})
    with pytest.raises(ManifestError, match=r"set pod\.image"):
        parse_bundle(yaml.safe_dump(manifest).encode(), for_cluster=True)


def test_what_is_not_asked_for_has_a_default_and_a_limit_is_left_to_set_its_request():
    def requests(**resources):
        return pods(model="/m", resources=resources)["engine"]["containers"][0]["resources"].get("requests")

    assert requests() == {"cpu": "2", "memory": "4Gi"}
    assert requests(limits={"cpu": 1}, requests={"memory": "1Gi"}) == {"memory": "1Gi"}


@pytest.mark.parametrize(
    ("limits", "gib"), [({}, "4"), ({"memory": "32Gi"}, "8"), ({"nvidia.com/gpu": 1}, None)]
)
def test_vllm_on_a_cpu_is_told_how_much_memory_to_take(limits, gib):
    env = {each["name"]: each.get("value") for each in vllm(resources={"limits": limits})["env"]}
    assert env.get("VLLM_CPU_KVCACHE_SPACE") == gib


def test_vllm_may_write_to_tmp_and_a_write_elsewhere_names_the_field():
    assert {"name": "scratch", "mountPath": "/tmp"} in vllm()["volumeMounts"]
    log = "OSError: [Errno 30] Read-only file system: '/usr/lib/flashinfer_cubin/cubins'"
    assert "readOnlyRootFilesystem: false" in explain_exit(1, log)


@pytest.mark.parametrize(
    ("flags", "env", "pinned"),
    [
        ([], {}, ["--revision"]),
        (["--tokenizer", "other/repo"], {}, ["--revision", "--tokenizer-revision=main"]),
        (
            ["--tokenizer=other/repo", "--tokenizer-revision=v2"],
            {},
            ["--revision", "--tokenizer-revision=v2"],
        ),
        (["--hf_config_path", "other/repo"], {}, []),
        ([], {"VLLM_USE_MODELSCOPE": "True"}, []),
    ],
)
def test_the_pin_names_only_the_models_repository(flags, env, pinned):
    def revisions(arguments):
        return sorted(
            each if "tokenizer" in each else each.split("=")[0] for each in arguments if "revision" in each
        )

    pod = {"env": [{"name": name, "value": value} for name, value in env.items()]}
    spec = parse_spec({"model": "org/m", "runtime": "vllm", "engine": {"extraArgs": flags}, "pod": pod})
    here = spec.at_commit("abc" if runtime_of(spec).can_pin(spec) else None)
    assert (
        revisions(vllm(*flags, pod=pod)["args"])
        == revisions(runtime_of(spec).arguments(here, None, ()))
        == pinned
    )


def test_pages_may_call_what_vllm_would_let_them_and_our_engine_only_with_a_key():
    def origins(**fields):
        return pool_of("chat", parse_spec({"model": "m"} | fields), "").allowed_origins

    own = {"extraArgs": ["--allowed-origins", json.dumps(["https://a.example"])]}
    assert (origins(runtime="vllm"), origins(runtime="vllm", engine=own)) == (["*"], ["https://a.example"])
    assert (origins(), origins(gateway={"ref": "front"})) == ([], ["*"])
