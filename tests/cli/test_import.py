import subprocess

import pytest
import yaml

from setpoint_operator.importing.workload import import_workloads
from setpoint_operator.manifest import ManifestError, parse_manifests, parse_spec
from setpoint_operator.runtimes import runtime_of
from tests.support.processes import ROOT, SETPOINT

IMAGE = "vllm/vllm-openai:v0.32.0"
FLAGS = [
    "--max-num-seq",
    "96",
    "--max_model_len=2K",
    "-tp",
    "2",
    "--dtype",
    "half",
    "--hf-overrides",
    '{"a": 1}',
]
SCRIPT = """# the server
pip list && exec vllm serve ${MODEL} --max-num-seq 96 --max_model_len=2K -tp ${TP:-2} \\
  --dtype half --hf-overrides '{"a": 1}' 2>&1
"""


def run(*arguments, **options):
    return subprocess.run([*SETPOINT, "import", *arguments], capture_output=True, text=True, **options)


def deployment(pod=(), **container):
    pod = {"containers": [{"name": "server", "image": IMAGE} | container], **dict(pod)}
    return {"kind": "Deployment", "metadata": {"name": "9.Chat"}, "spec": {"template": {"spec": pod}}}


def imported(*beside, **fields):
    (draft,) = import_workloads([deployment(**fields), *beside])
    return draft


@pytest.mark.parametrize(
    "container",
    [
        {"args": ["org/m", *FLAGS]},
        {"args": [*FLAGS, "org/m"]},
        {"command": ["vllm", "serve", "org/m"], "args": FLAGS},
        {
            "command": ["python3", "-m", "vllm.entrypoints.openai.api_server"],
            "args": [*FLAGS, "--model=$(MODEL)"],
        },
        {"command": ["/bin/bash", "-ec"], "args": [SCRIPT]},
    ],
    ids=["entry-point", "model-last", "command", "module", "script"],
)
def test_each_way_to_start_vllm_means_the_same(container):
    draft = imported(env=[{"name": "MODEL", "value": "org/m"}], **container)
    assert (draft.metadata, draft.spec["model"]) == ({"name": "llm-9-chat"}, "org/m")
    assert draft.spec["engine"] == {
        "capacity": {"maxNumSeqs": 96},
        "maxNumSeqs": 96,
        "maxModelLen": 2048,
        "tensorParallelSize": 2,
        "dtype": "float16",
        "extraArgs": ["--hf-overrides", '{"a": 1}'],
    }


def test_the_engine_is_started_with_what_it_had():
    result = run(
        "--", "vllm", "serve", "org/m", "--max-num-batched-tokens=64k", "--seed", "1", "--api-key", "hush"
    )
    spec = parse_manifests(result.stdout.encode(), for_cluster=True)[0].spec
    arguments = runtime_of(spec).arguments(spec, None, ())
    assert arguments[:5] == ["serve", "org/m", "--seed", "1", "--max-num-batched-tokens=64000"]
    assert spec.tuning.mode == "Recommend"
    assert "--api-key: set spec.tenants" in result.stderr and "hush" not in result.stdout + result.stderr


def test_claims_secrets_and_placement_carry_over():
    def claim(name):
        return {"name": name, "persistentVolumeClaim": {"claimName": name}}

    draft = imported(
        args=["/data/llama", "--served-model-name", "chat"],
        resources={"limits": {"nvidia.com/gpu": 1, "cpu": 0.5}},
        volumeMounts=[
            {"name": "models", "mountPath": "/data", "subPath": "v2"},
            {"name": "cache", "mountPath": "/root/.cache/huggingface"},
        ],
        pod={"volumes": [claim("models"), claim("cache")], "nodeSelector": {"pool": "gpu"}},
    )
    spec = parse_spec(draft.spec)
    assert (spec.model, spec.served_name, spec.source.cache_claim_name) == (
        "pvc://models/v2/llama",
        "chat",
        "cache",
    )
    assert (spec.resources.gpus, spec.pod.node_selector, spec.pod.image) == (1, {"pool": "gpu"}, IMAGE)
    assert draft.left_out == []
    token = {"name": "HUGGING_FACE_HUB_TOKEN", "valueFrom": {"secretKeyRef": {"name": "hub", "key": "token"}}}
    assert imported(args=["m"], env=[token]).spec["source"] == {
        "tokenSecretRef": {"name": "hub", "key": "token"}
    }


def test_all_that_is_not_carried_over_is_listed():
    draft = imported(
        {"kind": "Service", "metadata": {"name": "chat"}},
        image="vllm/vllm-openai:v0.7.1",
        args=["m", "--port=80", "--swap-space=4", "--max-num-seqs=many", "--seed=$(SEED)", "--hf-token=hush"],
        env=[{"name": "IP", "valueFrom": {"fieldRef": {"fieldPath": "status.podIP"}}}],
        envFrom=[{"secretRef": {"name": "all"}}],
        volumeMounts=[{"name": "templates", "mountPath": "/templates"}],
        pod={"hostIPC": True, "initContainers": [{"name": "warm"}]},
    )
    listed = "\n".join(draft.left_out)
    names = [
        "Service chat",
        "v0.7.1",
        "--port",
        "--swap-space",
        "--max-num-seqs many",
        "--seed",
        "--hf-token",
    ]
    names += ["env IP", "envFrom", "volume templates", "hostIPC", "initContainers"]
    assert [name for name in names if name not in listed] == [] and "hush" not in listed
    assert draft.spec == {"model": "m", "runtime": "vllm", "tuning": {"mode": "Recommend"}}


@pytest.mark.parametrize(
    ("container", "message"),
    [
        ({"image": "nginx", "args": ["m"]}, "no Deployment, StatefulSet or Pod"),
        ({"args": ["--config=/etc/vllm.yaml"]}, "names no model"),
        ({"args": ["--config", "/etc/vllm.yaml"]}, "names no model"),
        ({"args": ["$(MODEL)"]}, "a variable whose value isn't in the file"),
        ({"command": ["sh", "-c", "vllm serve 'm"]}, "script can't be read"),
        ({"args": ["m"], "env": "A=1"}, "isn't laid out as Kubernetes objects are"),
    ],
)
def test_what_cannot_be_imported_says_why(container, message):
    with pytest.raises(ManifestError, match=message):
        imported(**container)


def test_what_kubectl_prints_can_be_piped_in():
    listing = {
        "kind": "List",
        "items": [yaml.safe_load((ROOT / "examples/from-vllm/deployment.yaml").read_text())],
    }
    (manifest,) = parse_manifests(run("-", input=yaml.safe_dump(listing)).stdout.encode(), for_cluster=True)
    assert (manifest.name, manifest.spec.replicas) == ("qwen", 2)
