import json
import os
import subprocess
import sys
from copy import deepcopy

import pytest
import yaml

from setpoint_operator.importing.attaching import attachments
from setpoint_operator.importing.workload import import_workloads
from setpoint_operator.kube.objects.children import Installation, preview
from setpoint_operator.manifest import ManifestError, parse_spec
from testkit.cluster.control_plane import TOOLS
from testkit.processes import SETPOINT

SIDECAR = {"name": "proxy", "image": "example/vllm-router", "args": ["--port=8000"]}
# As charts write them.
CONTAINERS = {
    "all in command": {
        "image": "lmcache/vllm-openai",
        "command": ["/opt/venv/bin/vllm", "serve", "a/b", "--port", "8000"],
    },
    "command and args": {
        "image": "llm-d-cuda",
        "command": ["vllm", "serve"],
        "args": ["a/b", "--port", "8200"],
    },
    "a script": {
        "image": "own",
        "command": ["/bin/sh", "-c"],
        "args": ["vllm serve a/b --trust-remote-code"],
    },
    "a branch": {"image": "own", "command": ["bash", "-c", "if true; then vllm serve a/b; fi"]},
    "the image's own": {
        "image": "vllm/vllm-openai:latest",
        "env": [{"name": "PYTHONPATH", "value": "/mine"}],
    },
}


def template(container):
    container = {"name": "vllm", "volumeMounts": [{"name": "shm", "mountPath": "/dev/shm"}]} | container
    spec = {"containers": [SIDECAR, container], "volumes": [{"name": "shm", "emptyDir": {}}]}
    return {"metadata": {"labels": {"app": "a"}}, "spec": spec}


def workload(container, name="chat"):
    spec = {"selector": {"matchLabels": {"app": "a"}}, "template": template(container)}
    return {
        "apiVersion": "apps/v1",
        "kind": "Deployment",
        "metadata": {"name": name, "namespace": "team"},
        "spec": spec,
    }


def groups(command):
    pod = template(
        {"image": "own", "command": ["sh", "-c", command], "resources": {"limits": {"nvidia.com/gpu": 8}}}
    )
    spec = {
        "replicas": 3,
        "leaderWorkerTemplate": {"size": 2, "leaderTemplate": pod, "workerTemplate": deepcopy(pod)},
    }
    return {
        "apiVersion": "leaderworkerset.x-k8s.io/v1",
        "kind": "LeaderWorkerSet",
        "metadata": {"name": "big"},
        "spec": spec,
    }


def without_ours(value):
    """Also in one order, since a merge may change that."""
    if isinstance(value, dict):
        return {key: kept for key, each in value.items() if (kept := without_ours(each)) != []}
    if isinstance(value, list) and all(isinstance(each, dict) for each in value):
        ours = ("setpoint", "PYTHONPATH", "SETPOINT_ADMIN_TOKEN_FILE")
        return sorted((without_ours(each) for each in value if each.get("name") not in ours), key=str)
    return value


@pytest.mark.cluster
@pytest.mark.parametrize(
    "theirs", [*map(workload, CONTAINERS.values()), groups("vllm serve a/b")], ids=[*CONTAINERS, "groups"]
)
def test_kustomize_adds_the_plugin_and_changes_nothing_else(theirs, tmp_path):
    (tmp_path / "theirs.yaml").write_text(json.dumps(theirs))
    (tmp_path / "kustomization.yaml").write_text("resources: [theirs.yaml]\ncomponents: [setpoint]\n")
    subprocess.run([*SETPOINT, "attach", tmp_path / "theirs.yaml", "-o", tmp_path / "setpoint"], check=True)
    built = {
        e["kind"]: e
        for e in yaml.safe_load_all(subprocess.check_output([TOOLS / "kubectl", "kustomize", tmp_path]))
    }
    patched = built[theirs["kind"]]
    assert without_ours(patched) == without_ours(theirs)
    assert built["LLMTuner"]["spec"]["targetRef"] == {
        "kind": theirs["kind"],
        "name": theirs["metadata"]["name"],
    }
    assert str(patched).count("setpoint-vllm.zip") == (1 if "template" in theirs["spec"] else 2)
    assert ("/mine:/setpoint/" in str(patched)) == ("/mine" in str(theirs))
    (again,) = attachments([patched], {})
    assert "zip:" not in str(again.patch)


def test_a_pool_is_the_target_only_where_it_has_one_workload():
    pool = {
        "kind": "InferencePool",
        "metadata": {"name": "pool"},
        "spec": {"selector": {"matchLabels": {"app": "a"}}},
    }
    decode, prefill = (workload(CONTAINERS["a script"], name) for name in ("decode", "prefill"))

    def targets(*objects):
        return [each.tuner["spec"]["targetRef"]["name"] for each in attachments(list(objects), {})]

    assert (targets(pool, decode), targets(pool, decode, prefill)) == (["pool"], ["decode", "prefill"])
    assert attachments([pool, decode], {})[0].tuner["metadata"]["namespace"] == "team"


@pytest.mark.parametrize(
    ("theirs", "message"),
    [
        (workload({"image": "own"}), "give --container"),
        (
            workload(CONTAINERS["a script"] | {"env": [{"name": "PYTHONPATH", "valueFrom": {"x": 1}}]}),
            "a plain value",
        ),
        (workload({"command": ["sh", "-c", "export PYTHONPATH=/app; vllm serve m"]}), "sets PYTHONPATH"),
        (workload({"command": ["sh", "-c", "VLLM_PLUGINS=x vllm serve m"]}), "sets VLLM_PLUGINS"),
        ({"kind": "Deployment", "metadata": {"name": "a"}, "spec": {"template": []}}, "isn't laid out"),
    ],
)
def test_what_cannot_be_patched_is_refused_with_the_cause(theirs, message):
    with pytest.raises(ManifestError, match=message):
        attachments([theirs], {})


def patched_containers(*objects):
    (found,) = attachments(list(objects), {})
    return found.patch["spec"]["template"]["spec"]["containers"]


def test_a_path_from_a_source_that_is_not_at_hand_is_kept_also_by_a_second_patch():
    container = {"command": ["vllm", "serve", "m"], "envFrom": [{"secretRef": {"name": "s"}}]}
    (first,) = patched_containers(workload(container))
    assert first["env"][0] == {"name": "PYTHONPATH", "value": "$(PYTHONPATH):/setpoint/setpoint-vllm.zip"}
    assert patched_containers(workload(container | first)) == [first]


def test_a_script_may_add_to_the_path_and_a_sidecar_may_name_vllm():
    theirs = workload({"command": ["sh", "-c", "export PYTHONPATH=/app:$PYTHONPATH; vllm serve m"]})
    watcher = {"name": "watch", "command": ["sh", "-c", "while true; do pgrep -f 'vllm serve'; done"]}
    theirs["spec"]["template"]["spec"]["containers"].append(watcher)
    assert [each["name"] for each in patched_containers(theirs)] == ["vllm"]


def test_two_files_are_not_taken_for_a_command():
    ran = subprocess.run([*SETPOINT, "attach", "a.yaml", "b.yaml"], capture_output=True, text=True)
    assert ran.returncode == 2 and "give one file" in ran.stderr


def test_a_command_runs_as_it_was_given_and_finds_the_entry_point(tmp_path):
    code = "import os, sys; from importlib.metadata import entry_points as e; "
    code += (
        "print(sys.argv[1:], os.environ['VLLM_PLUGINS'], *e(group='vllm.general_plugins').names); sys.exit(7)"
    )
    env = os.environ | {"XDG_CACHE_HOME": str(tmp_path), "VLLM_PLUGINS": "theirs"}
    ran = subprocess.run(
        [*SETPOINT, "attach", "--", sys.executable, "-c", code, "-o", "a b"],
        env=env,
        capture_output=True,
        text=True,
    )
    assert (ran.returncode, ran.stdout) == (7, "['-o', 'a b'] theirs,setpoint setpoint\n")


def test_groups_are_imported_and_rendered_as_groups():
    flags = (
        "--nnodes $(LWS_GROUP_SIZE) --node-rank ${LWS_WORKER_INDEX} --master-addr $LWS_LEADER_ADDRESS -tp 8"
    )
    (draft,) = import_workloads([groups(f"vllm serve a/b {flags}")])
    spec = parse_spec(draft.spec)
    assert (spec.nodes, spec.replicas, spec.engine.extra_args) == (2, 3, None) and "nnodes" not in str(
        draft.left_out
    )
    (made,) = (
        each
        for each in preview("big", "team", spec, Installation("", "", ""))
        if each["kind"] == "LeaderWorkerSet"
    )
    leader, worker = (
        made["spec"]["leaderWorkerTemplate"][f"{each}Template"] for each in ("leader", "worker")
    )
    ours, its = (each["spec"]["containers"][0] for each in (leader, worker))
    assert {"--nnodes=2", "--pipeline-parallel-size=2", "--node-rank=$(LWS_WORKER_INDEX)"} <= set(
        ours["args"]
    )
    assert set(ours["args"]) ^ set(its["args"]) == {"--api-server-count=1", "--headless"}
    assert (
        "readinessProbe" not in its
        and worker["metadata"]["labels"]["app.kubernetes.io/component"] == "worker"
    )
