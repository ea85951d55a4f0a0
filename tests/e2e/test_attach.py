"""An LLMTuner on real engines. The bundled one speaks the plugin's protocol; tests/real_vllm has a vLLM."""

import json
import os
import signal
import subprocess
import sys
from contextlib import ExitStack

import pytest
import yaml

from setpoint_operator.local.store import Store
from testkit.background import in_background
from testkit.cluster import theirs
from testkit.cluster.chart import NAMESPACE
from testkit.cluster.custom_kinds import install_custom_kinds, run_groups
from testkit.engines.serving import Http
from testkit.manifests import resource, tuner
from testkit.processes import ADMIN_TOKEN, SETPOINT, running, wait_for

PLAIN_SERVER = """import sys
from aiohttp import web
web.run_app(web.Application(), host="127.0.0.1", port=int(sys.argv[2]))
"""


def use(urls):
    for index in range(80):
        assert Http(urls[index % len(urls)]).complete(prompt=[5] * (20 + index), max_tokens=8).status == 200


def setpoint(*arguments, **variables):
    return subprocess.run(
        [*SETPOINT, *map(str, arguments)], env=os.environ | variables, capture_output=True, text=True
    )


@pytest.mark.slow
def test_under_up_it_judges_exports_and_leaves_the_engine_as_it_was(tiny_model, tmp_path):
    def status():
        return (saved := Store(tmp_path).load("theirs")) and saved.status

    def write(*endpoints):
        path.write_text(yaml.safe_dump(tuner(endpoints=endpoints, slo={"timeToFirstToken": "20s"})))

    path, here = tmp_path / "tuner.yaml", ("--state-dir", tmp_path)
    with ExitStack() as stack:
        engine = stack.enter_context(running("serve", tiny_model))
        write(f"{engine.url}/v1")
        assert "set SETPOINT_ADMIN_TOKEN" in setpoint("up", path, *here, SETPOINT_ADMIN_TOKEN="").stderr
        up = stack.enter_context(running("up", path, *here, ready=False))
        use([engine.url])
        wait_for(lambda: status() and status().slo and status().slo.verdict == "met", lambda: up.log)
        assert (
            status().wanted_replicas == 1
            and "what the engines see" in setpoint("status", *here, COLUMNS="300").stdout
        )
        assert "Wrote 80 requests" in setpoint("export", "-o", tmp_path / "trace.jsonl", *here).stdout
        assert setpoint("report", "-o", tmp_path / "report.html", *here).returncode == 0
        assert "can't be told to spare" in setpoint("probe", *here).stderr

        plain = stack.enter_context(running(command=[sys.executable, "-c", PLAIN_SERVER], ready=False))
        write(engine.url, plain.url)
        wait_for(lambda: "setpoint attach --" in status().condition("Stalled").message, lambda: up.log)
        assert list(status().unattached_pods) == [plain.url] and status().slo.verdict == "unknown"

        http, own = Http(engine.url), status().engines.knobs.by_name()
        assert http.call("PATCH", "/admin/knobs", {"maxNumSeqs": 3}, token=ADMIN_TOKEN).status == 200
        up.process.send_signal(signal.SIGINT)
        assert up.process.wait() == 0
        assert http.call("GET", "/admin/knobs", token=ADMIN_TOKEN).json == own


@pytest.mark.cluster
@pytest.mark.xdist_group("cluster")
def test_on_a_cluster_it_names_pods_until_they_are_patched_and_never_writes_to_them(
    cluster, own_node, tiny_model, tmp_path
):
    def until(probe, name=theirs.NAME):
        wait_for(
            lambda: probe(theirs.tuner_status(cluster, name)),
            lambda: theirs.tuner_status(cluster, name),
            seconds=300,
            every=0.5,
        )

    install_custom_kinds(cluster)
    workload = theirs.deployment("setpoint", ["serve", tiny_model], replicas=1)
    ours, patch = theirs.attached(
        [workload, theirs.pool()], "--container=server", "--time-to-first-token=20s"
    )
    cluster.apply(ours)
    until(lambda status: status.conditions and status.condition("Stalled").reason == "TargetMissing")
    cluster.apply(workload, theirs.pool())
    until(lambda status: "apply the patch" in str(status.unattached_pods))

    theirs.apply_as_the_docs_say(cluster, [patch])
    until(lambda status: status.condition("Ready").status == "True")
    use(wait_for(lambda: theirs.urls(cluster), "a ready pod"))
    until(lambda status: status.slo.verdict == "met")
    cluster.apply(tuner("second", targetRef={"kind": "Deployment", "name": theirs.NAME}))
    until(lambda status: "is for LLMTuner theirs" in str(status.unattached_pods), "second")

    where, kubeconfig = ("-n", NAMESPACE), str(cluster.plane.kubeconfig)
    exported = setpoint(
        "export", "-o", tmp_path / "trace.jsonl", "--name=theirs", *where, KUBECONFIG=kubeconfig
    )
    assert "Wrote 80 requests" in exported.stdout, exported.stderr
    assert (
        json.loads(setpoint("status", "theirs", "--json", *where, KUBECONFIG=kubeconfig).stdout)["kind"]
        == "LLMTuner"
    )
    managers = cluster.get("deployments", theirs.NAME, "/apis/apps/v1")["metadata"]["managedFields"]
    assert "setpoint" not in {each["manager"] for each in managers}
    refused = cluster.kubectl(
        "apply", "-f", "-", stdin=tuner("third", endpoints=["http://127.0.0.1:1"]), check=False
    )
    assert "for `setpoint up`" in refused.stderr

    cluster.kubectl("delete", "llmt", theirs.NAME, "second")
    use(theirs.urls(cluster))
    cluster.kubectl("delete", "deployment", theirs.NAME)


@pytest.mark.cluster
@pytest.mark.xdist_group("cluster")
def test_groups_need_their_crd_and_take_over_only_once_they_are_ready(cluster, own_node, tiny_model):
    cluster.kubectl("delete", "crd", "leaderworkersets.leaderworkerset.x-k8s.io", "--ignore-not-found")
    cluster.apply(resource("wide", model=tiny_model))
    cluster.condition("wide", "Ready")
    nowhere = {"nodeSelector": {"kind": "none"}}
    cluster.apply(
        resource("wide", model=tiny_model, runtime="vllm", nodes=2, pod=nowhere, rollout={"check": False})
    )
    assert "kubernetes-sigs/lws" in cluster.condition("wide", "Stalled")["message"]

    install_custom_kinds(cluster)
    with in_background(lambda stop: run_groups(cluster.plane, stop)):
        cluster.until(
            lambda: "worker wide-engine-0-1" in str(cluster.status("wide")), "its worker to be named"
        )
    assert (cluster.status("wide")["replicas"], cluster.status("wide")["readyReplicas"]) == (2, 1)
    assert Http(cluster.gateway_url("wide")).complete().status == 200
    cluster.kubectl("delete", "llm", "wide")
