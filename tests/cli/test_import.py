import subprocess

import pytest
import yaml

from setpoint_operator.importing.workload import import_workloads
from setpoint_operator.kube.objects.children import Installation, preview
from setpoint_operator.manifest import ManifestError, parse_manifests, parse_spec
from setpoint_operator.runtimes import runtime_of
from testkit.processes import ROOT, SETPOINT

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
  --dtype half --hf-overrides '{"a": 1}' 2>&1  # --seed 1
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
        {"args": [*FLAGS[:2], "org/m", *FLAGS[2:]]},
        {"command": ["vllm", "serve", "org/m"], "args": FLAGS},
        {
            "command": ["python3", "-m", "vllm.entrypoints.openai.api_server"],
            "args": [*FLAGS, "--model=$(MODEL)"],
        },
        {"command": ["/bin/bash", "-ec"], "args": [SCRIPT]},
        {"command": ["bash", "-c", 'exec vllm serve "$@"', "--"], "args": ["org/m", *FLAGS]},
    ],
    ids=["entry-point", "model-last", "model-between", "command", "module", "script", "arguments"],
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
    assert (
        "--api-key: anyone who reaches the Service can then" in result.stderr
        and "hush" not in result.stdout + result.stderr
    )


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
    assert draft.left_out == draft.wont_start == []
    token = {"name": "HUGGING_FACE_HUB_TOKEN", "valueFrom": {"secretKeyRef": {"name": "hub", "key": "token"}}}
    assert imported(args=["m"], env=[token]).spec["source"] == {
        "tokenSecretRef": {"name": "hub", "key": "token"}
    }


def test_all_that_is_not_carried_over_is_listed():
    draft = imported(
        {"kind": "Service", "metadata": {"name": "chat"}},
        image="vllm/vllm-openai:v0.7.1",
        args=["m", "--port=80", "--swap-space=4", "--max-num-seqs=many", "--seed=$(SEED)", "--hf-token=hush"],
        env=[{"name": "CORES", "valueFrom": {"resourceFieldRef": {"resource": "limits.cpu"}}}],
        securityContext={"privileged": True},
        livenessProbe={"httpGet": {"path": "/health"}},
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
    names += ["env CORES", "privileged", "livenessProbe", "volume templates", "hostIPC", "container warm"]
    assert [name for name in names if name not in listed] == [] and "hush" not in listed
    assert draft.spec == {"model": "m", "runtime": "vllm", "tuning": {"mode": "Recommend"}}


@pytest.mark.parametrize(
    ("container", "message"),
    [
        ({"image": "nginx", "args": ["m"]}, "no Deployment, StatefulSet, LeaderWorkerSet or Pod"),
        ({"args": ["--config=/etc/vllm.yaml"]}, "names no model"),
        ({"args": ["--config", "/etc/vllm.yaml"]}, "names no model"),
        ({"args": ["--config", "x.yaml", "--quantization", "awq"]}, "names no model"),
        ({"args": ["--lora-modules", "a=/a", "b=/b"]}, "names no model"),
        ({"image": "vllm/vllm-router", "args": ["--policy", "round_robin"]}, "no Deployment"),
        ({"image": "acme/vllm-proxy", "args": ["--model", "m"]}, "no Deployment"),
        ({"command": ["sh", "-c", "test -d /m || vllm serve m"]}, "only after"),
        ({"command": ["sh", "-c", "M=a; [ -d /b ] && M=/b; vllm serve $M"]}, "a variable whose value"),
        ({"command": ["sh", "-c", "vllm serve $(cat /m)"]}, "a variable whose value"),
        (
            {"command": ["sh", "-c", "vllm serve ${M:-a}"], "envFrom": [{"secretRef": {"name": "s"}}]},
            "a variable",
        ),
        ({"args": ["$(MODEL)"]}, "a variable whose value isn't in the file"),
        ({"command": ["sh", "-c", "vllm serve 'm"]}, "script can't be read"),
        ({"command": ["sh", "-c", "if [ -d /m ]; then vllm serve /m; else vllm serve m; fi"]}, "inside `if`"),
        ({"command": ["sh", "-c", "vllm serve m > log --seed 1"]}, "arguments after a redirection"),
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


VARIABLES = {"DRAFTS": '{"method": "ngram", "n": 3}', "TWO": " a  b ", "NONE": ""}


@pytest.mark.parametrize(
    "written",
    [
        "--x 1  # the small one",
        '--x "$DRAFTS"',
        """--x '{"$ref": "$TWO"}' a#b""",
        '--x $TWO c$TWO"d" "$TWO $TWO" $NONE "$NONE" "" e',
        '--x ${UNSET:-7} "${NONE:-8}" ${NONE-9} ${TWO:-10}x',
        r'--x "{\"a\": \"\$b\"}" a\ b "one\two"',
        "--x a\\\nb \\\n  c",
        "--x $LOCAL",
    ],
)
def test_a_script_gives_vllm_the_words_that_a_shell_would(written):
    before = 'LOCAL="l $TWO"; '
    script = f"{before}printf '%s\\0' {written}"
    printed = subprocess.run(
        ["bash", "-c", script], env=VARIABLES, capture_output=True, text=True, check=True
    )
    env = [{"name": name, "value": value} for name, value in VARIABLES.items()]
    draft = imported(command=["env", "bash", "-c", f"{before}vllm serve acme/m {written}"], env=env)
    assert (draft.spec["model"], draft.spec["engine"]["extraArgs"]) == (
        "acme/m",
        printed.stdout.split("\0")[:-1],
    )


def test_what_a_script_exports_is_kept_and_flags_from_elsewhere_are_named():
    draft = imported(command=["sh", "-c", "export A=1; B=2; C=3 vllm serve m --seed 1 $MORE"])
    assert draft.spec["pod"]["env"] == [{"name": "A", "value": "1"}, {"name": "C", "value": "3"}]
    assert draft.spec["engine"]["extraArgs"] == ["--seed", "1"] and draft.left_out[0].startswith("$MORE: ")


def mounting(**volumes):
    """Each is a path, and the volume's source."""
    return {
        "volumeMounts": [{"name": name, "mountPath": path} for name, (path, _) in volumes.items()],
        "pod": {"volumes": [{"name": name} | source for name, (_, source) in volumes.items()]},
    }


def pod_of(draft):
    objects = preview("chat", "team", parse_spec(draft.spec), Installation("cpu", "cuda", "gateway"))
    return next(each for each in objects if each["kind"] == "Deployment")["spec"]["template"]["spec"]


CLAIM = {"persistentVolumeClaim": {"claimName": "disk"}}


def test_each_path_that_is_kept_is_mounted():
    volumes = mounting(
        model=("/data", CLAIM),
        templates=("/templates", {"configMap": {"name": "t"}}),
        tmp=("/tmp", {"emptyDir": {}}),
    )
    flags = ["--chat-template", "/templates/t.jinja", "--lora-modules", "a=/data/a"]
    draft = imported(
        args=["/data/m", *flags], env=[{"name": "TRITON_CACHE_DIR", "value": "/tmp/triton"}], **volumes
    )
    pod = pod_of(draft)
    paths = [each["mountPath"] for each in pod["containers"][0]["volumeMounts"]]
    assert [paths.count(each) for each in ("/data", "/templates", "/tmp")] == [1, 1, 1]
    assert sum("persistentVolumeClaim" in each for each in pod["volumes"]) == 1
    assert (draft.spec["model"], draft.left_out, draft.wont_start) == ("/data/m", [], [])


@pytest.mark.parametrize(
    ("fields", "why"),
    [
        (
            {"args": ["/host/m"]} | mounting(host=("/host", {"hostPath": {"path": "/m"}})),
            "/host/m is on volume host",
        ),
        ({"args": ["m", "--nnodes", "2"]}, "--nnodes 2"),
        (
            {"args": ["org/m"], "env": [{"name": "HF_HUB_OFFLINE", "value": "1"}]}
            | mounting(host=("/root/.cache", {"hostPath": {"path": "/c"}})),
            "the hub is offline",
        ),
        ({"args": ["m", "--chat-template=/root/t.jinja"]}, "only root can reach /root/t.jinja"),
    ],
)
def test_what_would_not_start_says_why(fields, why):
    (given,) = imported(**fields).wont_start
    assert why in given


@pytest.mark.parametrize(
    ("path", "env", "hub"),
    [
        ("/root/.cache/huggingface", {}, "/cache/hub"),
        ("/root/.cache", {}, "/cache/huggingface/hub"),
        ("/data", {"HF_HOME": "/data/hf"}, "/cache/hf/hub"),
        ("/data", {"HF_HUB_CACHE": "/data"}, "/cache"),
    ],
)
def test_the_hubs_cache_is_looked_for_where_it_is(path, env, hub):
    variables = [{"name": name, "value": value} for name, value in env.items()]
    pod = pod_of(imported(args=["org/m"], env=variables, **mounting(cache=(path, CLAIM))))
    given = {each["name"]: each.get("value") for each in pod["containers"][0]["env"]}
    assert (
        given.get("HF_HUB_CACHE", f"{given['HF_HOME']}/hub") == hub
        and {"name": "cache"} | CLAIM in pod["volumes"]
    )


def test_what_real_pods_use_carries_over():
    key = {"name": "keys", "key": "k"}
    env = [
        {"name": "KEY", "valueFrom": {"secretKeyRef": key}},
        {"name": "IP", "valueFrom": {"fieldRef": {"fieldPath": "status.podIP"}}},
    ]
    workload = deployment(
        args=["m", "--api-key", "$(KEY)"],
        env=env,
        envFrom=[{"configMapRef": {"name": "more"}}],
        securityContext={"capabilities": {"add": ["IPC_LOCK"]}},
        pod={
            "schedulerName": "volcano",
            "terminationGracePeriodSeconds": 900,
            "securityContext": {"runAsUser": 1000},
            "initContainers": [{"name": "warm", "image": "busybox"}],
        },
    )
    workload["spec"]["template"]["spec"]["containers"].append({"name": "logs", "image": "shipper"})
    scaler = {"kind": "ScaledObject", "spec": {"scaleTargetRef": {"name": "9.Chat"}, "minReplicaCount": 2}}
    (draft,) = import_workloads([workload, scaler])
    pod = pod_of(draft)
    (engine,) = pod["containers"]
    assert (pod["schedulerName"], pod["terminationGracePeriodSeconds"]) == ("volcano", 900)
    assert [(each["name"], each.get("restartPolicy")) for each in pod["initContainers"]] == [
        ("warm", None),
        ("logs", "Always"),
    ]
    assert (pod["securityContext"]["runAsUser"], engine["securityContext"]["capabilities"]["add"]) == (
        1000,
        ["IPC_LOCK"],
    )
    assert env[1] in engine["env"] and engine["envFrom"] == [{"configMapRef": {"name": "more"}}]
    assert (draft.spec["tenants"][0]["keySecretRef"], draft.spec["autoscaling"]["minReplicas"]) == (key, 2)


@pytest.mark.parametrize(
    "fields",
    [
        {
            "args": ["$(M)"],
            "env": [{"name": "M", "valueFrom": {"configMapKeyRef": {"name": "c", "key": "M"}}}],
        },
        {"command": ["sh", "-c", 'vllm serve "$M"'], "envFrom": [{"configMapRef": {"name": "c"}}]},
        {"args": ["--config=/etc/v/v.yaml"]} | mounting(v=("/etc/v", {"configMap": {"name": "c"}})),
    ],
)
def test_a_model_may_be_named_in_a_config_map_in_the_file(fields):
    config = {
        "kind": "ConfigMap",
        "metadata": {"name": "c"},
        "data": {"M": "acme/m", "v.yaml": "model: acme/m"},
    }
    assert imported(config, **fields).spec["model"] == "acme/m"


def test_names_that_are_alike_stay_apart_and_a_label_may_be_written_twice():
    names = ["a" * 50 + "-one", "a" * 50 + "-two", "b.c", "b-c"]
    text = yaml.safe_dump_all(deployment(args=["m"]) | {"metadata": {"name": name}} for name in names)
    printed = run("-", input=text.replace("metadata:\n", "metadata:\n  labels: {app: x, app: y}\n")).stdout
    assert len({each.name for each in parse_manifests(printed.encode(), for_cluster=True)}) == 4
    with pytest.raises(ManifestError, match="two of its LLMDeployments are named"):
        parse_manifests(f"{printed}---\n{printed}".encode(), for_cluster=True)


def test_a_folder_that_depends_on_where_it_runs_is_never_guessed():
    volumes = mounting(data=("/data", CLAIM))
    with pytest.raises(ManifestError, match="may be a folder in /data"):
        imported(command=["sh", "-c", "cd /data && vllm serve llama/v1"], **volumes)
    volumes["volumeMounts"][0]["subPathExpr"] = "$(V)"
    spec = imported(args=["/data/m"], **volumes).spec
    assert (spec["model"], spec["pod"]["volumeMounts"]) == ("/data/m", volumes["volumeMounts"])


@pytest.mark.parametrize(
    "fields",
    [
        {"args": ["m"], "envFrom": [{"configMapRef": {"name": "c"}}]},
        {"args": ["m"], "env": [{"name": "VLLM_API_KEY", "value": "hush"}]},
        {"command": ["tini", "--", "env", "VLLM_API_KEY=hush", "vllm", "serve", "m"]},
    ],
)
def test_a_key_that_is_lost_is_named_wherever_it_came_from(fields):
    draft = imported(
        {"kind": "ConfigMap", "metadata": {"name": "c"}, "data": {"VLLM_API_KEY": "hush"}}, **fields
    )
    assert "anyone who reaches the Service" in str(draft.left_out) and "hush" not in str(vars(draft))


def test_two_vllms_in_a_pod_are_two_deployments():
    workload = deployment(args=["a/b"])
    workload["spec"]["template"]["spec"]["containers"].append(
        {"name": "two", "image": IMAGE, "args": ["c/d"]}
    )
    assert [(each.spec["model"], each.get("pod.sidecars")) for each in import_workloads([workload])] == [
        ("a/b", None),
        ("c/d", None),
    ]
