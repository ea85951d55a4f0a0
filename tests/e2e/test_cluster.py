"""An example, from `kubectl apply` to its removal, on a real control plane."""

import json
import os
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest
import yaml

from testkit.cluster.chart import NAMESPACE
from testkit.engines.serving import Http
from testkit.load import crowd
from testkit.manifests import RIGHT_SPECS, SPELLINGS, WRONG_SPECS, resource, spelled
from testkit.processes import REAL_MODEL, ROOT, SETPOINT

pytestmark = [pytest.mark.cluster, pytest.mark.xdist_group("cluster")]

CHILD_KINDS = "deploy,rs,pods,services,configmaps,secrets,sa,roles,rolebindings,pdb,networkpolicies"
NAME = "poor-start"


def test_the_api_server_gives_the_verdicts_of_validate(cluster):
    def refusal(fields, name="chat"):
        document = resource(name, **{"model": "m"} | fields)
        return cluster.kubectl("create", "--dry-run=server", "-f", "-", stdin=document, check=False).stderr

    with ThreadPoolExecutor(2) as pool:
        wrong = [fields for fields, _ in WRONG_SPECS]
        assert [each for each, why in zip(wrong, pool.map(refusal, wrong), strict=True) if not why] == []
        assert set(pool.map(refusal, RIGHT_SPECS)) == {""}
    assert "must be a duration above zero" in refusal({"slo": {"latency": "soon"}})
    assert "must name cpu, memory" in refusal({"resources": {"limits": {"memroy": "1Gi"}}})
    owned = {"runtime": "vllm", "engine": {"extraArgs": ["--seed=1", "--max_num_seqs=8"]}}
    assert "--max_num_seqs is set by Setpoint" in refusal(owned)
    assert "set pod.image" in refusal({"resources": {"limits": {"amd.com/gpu": 1}}})
    assert "metadata.name must be" in refusal({}, "1.5b")
    cluster.kubectl("apply", "--dry-run=server", "-f", ROOT / "examples")
    assert "GPUs" in cluster.kubectl("explain", "llm.spec.engine.tensorParallelSize").stdout


def test_kubectl_reads_yaml_as_validate_does(cluster, tmp_path):
    def is_taken(line):
        (tmp_path / "m.yaml").write_text(spelled(line))
        return not cluster.kubectl(
            "apply", "--dry-run=server", "-f", tmp_path / "m.yaml", check=False
        ).returncode

    assert {line: is_taken(line) for line in SPELLINGS} == SPELLINGS


def test_what_render_prints_is_accepted_at_the_restricted_level(cluster, tmp_path):
    documents = [resource(f"m{index}", **{"model": "m"} | each) for index, each in enumerate(RIGHT_SPECS)]
    (tmp_path / "all.yaml").write_text(yaml.safe_dump_all(documents))
    command = [*SETPOINT, "render", "-n", NAMESPACE, tmp_path / "all.yaml", ROOT / "examples/rag-gpu.yaml"]
    (tmp_path / "objects.yaml").write_bytes(subprocess.check_output(command))
    cluster.kubectl("create", "--dry-run=server", "--warnings-as-errors", "-f", tmp_path / "objects.yaml")


@pytest.fixture(scope="class")
def url(cluster):
    example = yaml.safe_load((ROOT / f"examples/{NAME}.yaml").read_text())
    assert example["spec"]["model"] == REAL_MODEL
    cluster.apply(example)
    cluster.kubectl("wait", f"llm/{NAME}", "--for=condition=Ready", "--timeout=9m")
    yield cluster.gateway_url(NAME)
    cluster.kubectl("delete", "llm", NAME, "--timeout=10s")
    children = ("get", CHILD_KINDS, "-l", f"setpoint.dev/deployment={NAME}")
    cluster.until(lambda: not cluster.kubectl(*children).stdout, "its children to go")


@pytest.fixture(scope="class")
def tuned(cluster, url):
    """The operator is killed in the middle of a trial, and its successor must carry on from status."""
    with crowd(url) as traffic:
        cluster.until(lambda: tuning(cluster).get("trial"), "a trial")
        cluster.kill_operator()
        cluster.until(
            lambda: any(t["result"] == "Promoted" for t in tuning(cluster)["trials"]), "a promotion"
        )
    return traffic


@pytest.mark.real_model
class TestAnExample:
    def test_it_answers(self, cluster, url):
        question = [{"role": "user", "content": "What is the capital of France?"}]
        answer = Http(url).openai.chat.completions.create(
            model=REAL_MODEL, messages=question, temperature=0, max_tokens=20
        )
        assert "Paris" in answer.choices[0].message.content
        (gateway,) = cluster.pods(NAME, "gateway").values()
        assert (
            cluster.get("services", NAME)["spec"]["selector"].items() <= gateway["metadata"]["labels"].items()
        )

    def test_it_is_tuned_with_no_restart_though_the_operator_is_killed(self, cluster, tuned):
        assert [sample.error for sample in tuned.samples if sample.error] == []
        pods = [*cluster.pods(NAME, "engine").values(), *cluster.pods(NAME, "gateway").values()]
        assert [pod["status"]["containerStatuses"][0]["restartCount"] for pod in pods] == [0, 0]
        numbers = [trial["number"] for trial in tuning(cluster)["trials"]]
        assert numbers == list(range(1, len(numbers) + 1)) and tuning(cluster)["knobs"]["maxNumSeqs"] > 1

        def stored_knobs():
            return json.loads(cluster.get("configmaps", f"{NAME}-knobs")["data"]["knobs.json"])

        cluster.until(lambda: stored_knobs() == tuning(cluster)["knobs"], "the knobs to reach the ConfigMap")
        operator = cluster.operators()[cluster.leader()]
        assert "forbidden" not in "".join(map(cluster.log, [operator, *pods])).lower()
        lines = cluster.log(operator).splitlines()
        assert [line for line in lines if not line.startswith("{")] == [], cluster.log(operator)
        assert all(json.loads(line)["message"] for line in lines)

    def test_the_tuning_shows(self, cluster, tuned):
        header, row = (line.split() for line in cluster.kubectl("get", "llm", NAME).stdout.splitlines())
        assert header == ["NAME", "MODEL", "READY", "P95", "TARGET", "TOKENS/S", "TUNING", "AGE"]
        assert (len(row), row[1], row[2], row[4]) == (8, REAL_MODEL, "1", "2s")
        assert "TrialPromoted" in cluster.kubectl("get", "events").stdout
        env = os.environ | {"KUBECONFIG": str(cluster.plane.kubeconfig)}
        assert "Promoted" in subprocess.check_output(
            [*SETPOINT, "status", NAME, "-n", NAMESPACE], env=env, text=True
        )

    def test_a_context_names_the_cluster_and_its_namespace(self, cluster, tuned, tmp_path):
        config = json.loads(cluster.plane.kubeconfig.read_text())
        config["contexts"] = [
            {"name": "broken", "context": {"cluster": "absent", "user": "test"}},
            {"name": "work", "context": {"cluster": "test", "user": "test", "namespace": NAMESPACE}},
        ]
        (path := tmp_path / "kubeconfig").write_text(json.dumps(config | {"current-context": "broken"}))

        def status(*flags):
            env = os.environ | {"KUBECONFIG": str(path)}
            return subprocess.run([*SETPOINT, "status", *flags], env=env, text=True, capture_output=True)

        assert "Promoted" in status(NAME, "--context", "work").stdout
        rows = [line.split()[:3] for line in status("-A", "--context", "work").stdout.splitlines()]
        assert [NAMESPACE, NAME, "LLMDeployment"] in rows
        assert "your kubeconfig has broken, work" in status("--context", "play").stderr

    def test_a_restart_of_the_api_server_loses_nothing(self, cluster, own_node, url, tuned):
        history, engines = tuning(cluster)["trials"], cluster.pods(NAME, "engine").keys()
        with crowd(url, clients=2) as traffic:
            cluster.plane.restart_api_server()
            cluster.kubectl("delete", "service", NAME)
            cluster.kubectl("patch", "llm", NAME, "--type=merge", "-p", '{"spec": {"pricePerHour": 3}}')
            cluster.condition(NAME, "Ready")
            cluster.kubectl("wait", "--for=create", f"service/{NAME}", "--timeout=2m")
        assert traffic.samples and [sample.error for sample in traffic.samples if sample.error] == []
        assert tuning(cluster)["trials"][: len(history)] == history
        assert cluster.pods(NAME, "engine").keys() == engines


def tuning(cluster):
    return cluster.status(NAME)["tuning"]
