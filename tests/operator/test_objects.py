import json
from contextlib import suppress
from copy import deepcopy

import pytest

from setpoint_engine.core.knobs import Knobs
from setpoint_operator.kube.objects.children import Installation, preview
from setpoint_operator.kube.objects.common import Owner
from setpoint_operator.kube.objects.engines import Running, engine_objects
from setpoint_operator.kube.sync.drift import has_drifted, stamped
from setpoint_operator.kube.sync.pods import as_member
from setpoint_operator.manifest import ManifestError, parse_spec, read_manifest
from setpoint_operator.runtimes.interface import Platform
from testkit.manifests import NGRAM, RIGHT_SPECS, TENANT
from testkit.processes import ROOT


def template(knobs=None, **fields):
    _, deployment = engine_objects(
        Owner("chat", "team", "uid"),
        parse_spec({"model": "m"} | fields),
        knobs or Knobs(),
        Platform("image", "image"),
    )
    return deployment["spec"]["template"]


def engines(fields, image, running=None, is_edited=False):
    owner, spec, platform = Owner("chat", "team", "uid"), parse_spec(fields), Platform(image, image)
    return engine_objects(owner, spec, Knobs(), platform, running and Running(running, is_edited))[1]


def image_of(deployment):
    return deployment["spec"]["template"]["spec"]["containers"][0]["image"]


@pytest.mark.parametrize(
    "released",
    [
        each
        for path in sorted(ROOT.glob("tests/fixtures/engine-deployments-*"))
        for each in json.loads(path.read_text())
    ],
)
def test_a_newer_operator_keeps_a_released_pod_template_until_it_must_roll(released):
    fields, running = released["spec"], released["deployment"]
    for _ in range(2):
        running = engines(fields | {"replicas": 5}, "newer", running)
        assert running["spec"]["replicas"] == 5
        assert running["spec"]["template"] == released["deployment"]["spec"]["template"]
    for kept in (running, released["deployment"]):
        rolled = engines(fields | {"servedModelName": "another"}, "newer", kept)
        assert "--served-model-name=another" in rolled["spec"]["template"]["spec"]["containers"][0]["args"]
        assert rolled == engines(fields | {"servedModelName": "another"}, "newer")


@pytest.mark.parametrize("runtime", ["setpoint", "vllm"])
def test_a_running_template_is_kept_for_no_spec_that_needs_another(runtime):
    more = [
        {"engine": {"gpuMemoryUtilization": 0.5}},
        {"engine": {"capacity": {"maxNumSeqs": 1024}}},
        *({"engine": NGRAM | {"numSpeculativeTokens": tokens}} for tokens in (2, 3)),
        {"adapters": []},
    ]
    built = []
    for fields in ({}, *more, *RIGHT_SPECS):
        with suppress(ManifestError):  # it is for the other runtime
            built.append(engines({"model": "m"} | fields | {"runtime": runtime}, "image"))
    templates = [each["spec"].get("template") or each["spec"]["leaderWorkerTemplate"] for each in built]
    pairs = {
        (each["metadata"]["annotations"]["setpoint.dev/spec"], json.dumps(template))
        for each, template in zip(built, templates, strict=True)
    }
    assert len(dict(pairs)) == len(pairs) > 5


def test_a_hand_edit_of_a_kept_template_is_undone():
    running = engines({"model": "m"}, "first")
    edited = deepcopy(running)
    edited["spec"]["template"]["spec"]["containers"][0]["image"] = "by-hand"
    assert engines({"model": "m"}, "newer", edited, is_edited=True) == running


def test_an_image_of_the_users_own_holds_only_while_it_is_set():
    running = engines({"model": "m", "pod": {"image": "mine"}}, "default")
    assert (image_of(running), image_of(engines({"model": "m"}, "newer", running))) == ("mine", "newer")


def test_gpus_get_the_cuda_image_shared_memory_and_their_placement():
    spec = read_manifest(ROOT / "examples/rag-gpu.yaml").spec
    assert not (spec.source.cache_claim_name or spec.pod.node_selector)  # a stock cluster has neither
    objects = preview(
        "rag", "team", spec, Installation("cpu", "cuda", "control", "setpoint", ("monitoring",))
    )
    by_name = {(each["kind"], each["metadata"]["name"]): each for each in objects}
    deployment = by_name["Deployment", "rag-engine"]
    pod = deployment["spec"]["template"]["spec"]
    (container,) = pod["containers"]
    assert (container["image"], deployment["spec"]["replicas"]) == ("cuda", 2)
    assert {"--device=cuda", "--tensor-parallel-size=2", "--revision=main"} <= set(container["args"])
    assert {mount["mountPath"] for mount in container["volumeMounts"]} == {"/scratch", "/dev/shm"}
    assert "HF_TOKEN" in {variable["name"] for variable in container["env"]}
    assert pod["tolerations"] == [{"key": "nvidia.com/gpu", "operator": "Exists", "effect": "NoSchedule"}]
    gateway, operator, scraper = by_name["NetworkPolicy", "rag-engine"]["spec"]["ingress"][0]["from"]
    gateways = by_name["Deployment", "rag-gateway"]["spec"]["selector"]
    assert (gateway, len(operator), len(scraper)) == ({"podSelector": gateways}, 2, 1)


@pytest.mark.parametrize("name", ["nvidia.com/mig-3g.40gb", "nvidia.com/gpu.shared"])
def test_a_part_of_a_gpu_gets_the_cuda_image(name):
    spec = parse_spec({"model": "m", "resources": {"limits": {name: 1}}})
    assert (
        image_of(engine_objects(Owner("chat", "team", "uid"), spec, Knobs(), Platform("cpu", "cuda"))[1])
        == "cuda"
    )


def test_a_download_asks_for_its_disk_and_keeps_no_node_from_scaling_down():
    def disk(**fields):
        return (
            template(**fields)["spec"]["containers"][0]["resources"]
            .get("requests", {})
            .get("ephemeral-storage")
        )

    assert (disk(), disk(resources={"requests": {"ephemeral-storage": "1Ti"}})) == ("5Gi", "1Ti")
    assert disk(model="pvc://models/m") is disk(source={"cacheClaimName": "cache"}) is None
    annotations = template()["metadata"]["annotations"]
    assert annotations["cluster-autoscaler.kubernetes.io/safe-to-evict-local-volumes"] == "scratch"


def test_a_cache_claim_keeps_downloads():
    (container,) = template(source={"cacheClaimName": "cache"})["spec"]["containers"]
    assert {"name": "HF_HOME", "value": "/cache/huggingface"} in container["env"]


def test_a_model_on_a_claim_is_mounted_and_keeps_its_name():
    pod = template(model="pvc://models/llama/8b")["spec"]
    assert pod["containers"][0]["args"][-3:] == [
        "--served-model-name=pvc://models/llama/8b",
        "--",
        "/model/llama/8b",
    ]
    assert pod["volumes"][-1]["persistentVolumeClaim"] == {"claimName": "models", "readOnly": True}


def test_only_what_needs_a_new_process_changes_the_pod_template():
    live = {
        "replicas": 3,
        "slo": {"latency": "1s"},
        "engine": {"maxNumSeqs": 2},
        "tuning": {"mode": "Disabled", "bounds": {"chunkSize": {"max": 64}}},
        "tenants": [TENANT],
        "autoscaling": {"maxReplicas": 4},
        "rollout": {"maxSurge": 2},
        "gateway": {"replicas": 2},
        "pricePerHour": 2,
    }
    assert template(Knobs(7), **live) == template()
    for fields in ({"engine": {"maxModelLen": 512}}, {"pod": {"labels": {"team": "a"}}}):
        assert template(**fields)["metadata"]["annotations"] != template()["metadata"]["annotations"]


def test_a_pod_label_may_be_added_by_hand_but_not_changed():
    wanted = stamped(engines({"model": "m", "pod": {"labels": {"team": "a"}}}, "image"))
    for edit, is_drift in (({"added": "b"}, False), ({"team": "b"}, True)):
        actual = deepcopy(wanted)
        actual["spec"]["template"]["metadata"]["labels"] |= edit
        assert has_drifted(wanted, actual) is is_drift


def test_a_models_name_stays_text():
    arguments = template(model="--api-key=$(SETPOINT_ADMIN_TOKEN)")["spec"]["containers"][0]["args"]
    assert arguments[-2:] == ["--", "--api-key=$$(SETPOINT_ADMIN_TOKEN)"]


def test_a_slow_load_is_allowed_and_service_variables_are_off():
    pod = template()["spec"]
    probe = pod["containers"][0]["startupProbe"]
    assert (probe["periodSeconds"] * probe["failureThreshold"], pod["enableServiceLinks"]) == (3600, False)


def restarted(**ended):
    return {"containerStatuses": [{"state": {"running": {}}, "lastState": {"terminated": ended}}]}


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
        (
            {
                "initContainerStatuses": crashed(exitCode=2, message="error: no such bucket")[
                    "containerStatuses"
                ]
            },
            "no such bucket",
        ),
        (crashed(exitCode=2, message="loading\nerror: no such model\n"), "no such model"),
        (
            crashed(exitCode=139, message="INFO Serving"),
            "it exited with code 139; its log ends: INFO Serving",
        ),
        (restarted(exitCode=255, reason="Unknown"), None),
        (
            restarted(exitCode=137, reason="OOMKilled"),
            "it ran out of memory (OOMKilled); raise resources.limits.memory",
        ),
        (crashed(reason="OOMKilled") | {"conditions": [{"type": "Ready", "status": "True"}]}, None),
    ],
)
def test_a_pods_real_problem_is_named(status, problem):
    assert as_member({"metadata": {"name": "pod"}, "status": status}, None, 0).problem == problem


@pytest.mark.parametrize("statuses", ["containerStatuses", "initContainerStatuses"])
def test_a_pod_that_never_starts_is_a_problem_but_a_long_download_or_load_is_not(statuses):
    def problem(state, minutes):
        conditions = [{"type": "Initialized", "lastTransitionTime": "1970-01-01T00:00:00Z"}]
        waiting = [{"state": {"waiting": {"reason": "PodInitializing"}}}]
        status = {"conditions": conditions, "containerStatuses": waiting} | {statuses: [{"state": state}]}
        return as_member({"metadata": {"name": "pod"}, "status": status}, None, 60 * minutes).problem

    creating = {"waiting": {"reason": "ContainerCreating"}}
    assert (problem(creating, 19), problem({"running": {}}, 50)) == (None, None)
    assert "A volume may not mount" in problem(creating, 21)
