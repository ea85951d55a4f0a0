"""Every request goes through a Service's address, by kube-proxy's rules."""

import psutil
import pytest
import yaml
from openai import OpenAIError

from scripts.build_images import IMAGES
from testkit.background import in_background
from testkit.cluster.chart import NAMESPACE
from testkit.engines.serving import Http
from testkit.load import crowd
from testkit.manifests import resource, secret, tenant
from testkit.processes import ROOT, status_of, wait_for
from tests.node.conftest import ON_THE_FIRST

SMALL = {"requests": {"cpu": "100m", "memory": "256Mi"}, "limits": {"memory": "2Gi"}}
TINY = {"model": "pvc://models/tiny", "resources": SMALL, "tuning": {"mode": "Disabled"}}
ON_EACH_NODE = {"maxSkew": 1, "topologyKey": "kubernetes.io/hostname", "whenUnsatisfiable": "ScheduleAnyway"}


@pytest.fixture
def serve(cluster):
    """Applies `chat` with these fields, waits until it is ready, and gives its Service's URL."""

    def apply(**spec):
        cluster.apply(resource("chat", **spec))
        cluster.condition("chat", "Ready")
        url = f"http://{cluster.get('services', 'chat')['spec']['clusterIP']}:8000"
        cluster.until(lambda: status_of(f"{url}/ready") == 200, "the Service to route")
        return url

    yield apply
    cluster.kubectl("delete", "llm", "chat")
    cluster.kubectl("delete", "pods", "--all", "--force")


def live(cluster, component):
    pods = cluster.pods("chat", component)
    return {name: pod for name, pod in pods.items() if "deletionTimestamp" not in pod["metadata"]}


def errors(traffic):
    assert len(traffic.samples) > 10
    return [each.error for each in traffic.samples if each.error]


def test_the_real_model_answers_and_is_tuned_with_no_restart(cluster, serve):
    def results():
        return [each["result"] for each in cluster.status("chat")["tuning"]["trials"]]

    example = yaml.safe_load((ROOT / "examples/poor-start.yaml").read_text())["spec"]
    url = serve(**example | {"model": "pvc://models/real", "servedModelName": "chat", "resources": SMALL})
    question = [{"role": "user", "content": "What is the capital of France?"}]
    answer = Http(url).openai.chat.completions.create(
        model="chat", messages=question, temperature=0, max_tokens=20
    )
    assert "Paris" in answer.choices[0].message.content

    before = live(cluster, "engine").keys()
    with crowd(url) as traffic:
        cluster.until(lambda: "Promoted" in results(), "a promotion")
    assert errors(traffic) == [] and cluster.status("chat")["tuning"]["knobs"]["maxNumSeqs"] > 1
    restarts = {
        name: pod["status"]["containerStatuses"][0]["restartCount"]
        for name, pod in live(cluster, "engine").items()
    }
    assert restarts == dict.fromkeys(before, 0)


def test_a_pod_reaches_it_at_the_url_in_its_status(cluster, serve):
    serve(**TINY)
    (engine,) = live(cluster, "engine")
    script = "import sys, urllib.request as web; print(web.urlopen(sys.argv[1]).read().decode())"
    models = f"{cluster.status('chat')['url']}/v1/models"
    assert TINY["model"] in cluster.kubectl("exec", engine, "--", "python", "-c", script, models).stdout


def test_an_engine_roll_and_a_gateway_roll_under_load_lose_no_request(cluster, serve):
    url, changes = serve(**TINY), {}
    with crowd(url, clients=4) as traffic:
        for component, change in (
            ("engine", {"engine": {"maxModelLen": 512}}),
            ("gateway", {"gateway": {"pod": {"annotations": {"rolled": "once"}}}}),
        ):
            old = cluster.pods("chat", component).keys()
            serve(**TINY, **(changes := changes | change))
            cluster.until(
                lambda old=old, component=component: not old & cluster.pods("chat", component).keys(),
                f"the old {component} to go",
            )
    assert errors(traffic) == []
    assert [model.max_model_len for model in Http(url).openai.models.list()] == [512]


def test_a_request_wakes_it_from_zero(cluster, serve):
    autoscaling = {"minReplicas": 0, "maxReplicas": 1, "scaleDownAfter": "1s", "scaleToZeroAfter": "5s"}
    url = serve(**TINY, autoscaling=autoscaling)
    cluster.condition("chat", "Ready", reason="ScaledToZero")
    cluster.until(lambda: not cluster.pods("chat", "engine"), "the engine to go")
    assert Http(url).complete().status == 200


def test_requests_are_held_though_zero_is_asked_for_with_a_short_delay(cluster, serve):
    url = serve(**TINY)
    autoscaling = {"minReplicas": 0, "maxReplicas": 1, "scaleDownAfter": "1s", "scaleToZeroAfter": "1s"}
    cluster.apply(resource("chat", **TINY, autoscaling=autoscaling))
    cluster.until(lambda: not live(cluster, "engine"), "the engine to be stopped")
    assert Http(url).complete().status == 200


def test_a_frozen_engine_is_restarted_without_waiting_out_its_grace_and_status_says_so(cluster, serve):
    url = serve(**TINY)
    (engine,) = (
        each
        for each in psutil.process_iter()
        if "serve" in each.cmdline() and TINY["model"] in str(each.cmdline())
    )
    engine.suspend()
    # Far below the pod's grace of 300 s, and far above the 45 s that its probes allow.
    wait_for(lambda: not engine.is_running(), "the kubelet to end it", seconds=150)
    cluster.until(lambda: cluster.status("chat").get("engineRestarts") == 1, "the restart to be counted")
    cluster.condition("chat", "Ready")
    assert "it was killed" in cluster.status("chat")["incidents"][-1]["cause"]
    assert "EngineRestarted" in cluster.kubectl("get", "events").stdout and Http(url).complete().status == 200


def test_gateways_stay_on_different_nodes_through_rolls_and_lose_no_kept_alive_request(cluster, serve):
    def ask_until(done):
        with Http(url).openai as client:
            while not done.wait(0.1):
                try:
                    answers.append(
                        bool(client.completions.create(model=TINY["model"], prompt="a", max_tokens=1))
                    )
                except OpenAIError as error:
                    answers.append(error)

    url, answers, placed = serve(**TINY, gateway={"replicas": 2}), [], []
    with in_background(ask_until):
        for roll in range(4):
            old = live(cluster, "gateway").keys()
            serve(**TINY, gateway={"replicas": 2, "pod": {"annotations": {"roll": str(roll)}}})
            cluster.until(
                lambda old=old: not old & cluster.pods("chat", "gateway").keys(), "the old ones to go"
            )
            placed.append(sorted(pod["spec"]["nodeName"] for pod in live(cluster, "gateway").values()))
    assert placed == [["node-1", "node-2"]] * 4 and set(answers) == {True}


def test_evictions_are_named_whether_by_a_drain_or_for_disk(cluster, serve):
    def cause_for(pod):
        incidents = cluster.status("chat").get("incidents", ())
        return next(
            (each["cause"] for each in incidents if (each["member"], each["reason"]) == (pod, "Evicted")),
            None,
        )

    small = {"volumes": [{"name": "small", "emptyDir": {"sizeLimit": "1Mi"}}]}
    spec = TINY | {"pod": small | {"volumeMounts": [{"name": "small", "mountPath": "/small"}]}}
    serve(**spec)
    (drained,) = live(cluster, "engine")
    eviction = {"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": drained}}
    cluster.plane.call("POST", f"/api/v1/namespaces/{NAMESPACE}/pods/{drained}/eviction", eviction)
    assert "EvictionByEvictionAPI" in cluster.until(lambda: cause_for(drained), "the drain to be named")

    cluster.until(lambda: drained not in cluster.pods("chat", "engine"), "it to go")
    serve(**spec)
    (full,) = live(cluster, "engine")
    cluster.kubectl("exec", full, "--", "python", "-c", "open('/small/x', 'wb').write(bytes(8 << 20))")
    assert "exceeds the limit" in cluster.until(lambda: cause_for(full), "the full disk to be named")


def test_an_init_container_and_a_sidecar_share_the_engines_volumes_and_a_401_has_an_id(cluster, serve):
    mounts = {"volumeMounts": [{"name": "shared", "mountPath": "/shared"}]}
    node = {"name": "NODE", "valueFrom": {"fieldRef": {"fieldPath": "spec.nodeName"}}}

    def container(name, script):
        return {
            "name": name,
            "image": IMAGES["control"],
            "command": ["sh", "-c", script],
            "env": [node],
        } | mounts

    pod = {
        "volumes": [{"name": "shared", "emptyDir": {}}],
        "nodeSelector": ON_THE_FIRST,
        "initContainers": [container("first", "echo $NODE > /shared/log")],
        "sidecars": [container("beside", "echo beside >> /shared/log; exec sleep 600")],
    }
    cluster.apply(secret("a-key", token="sk-a"))
    url = serve(**TINY, pod=pod | mounts, tenants=[tenant("a")])
    (engine,) = live(cluster, "engine")
    assert cluster.kubectl("exec", engine, "--", "cat", "/shared/log").stdout.split() == ["node-1", "beside"]
    refused = Http(url).complete()
    assert (refused.status, len(refused.headers["X-Request-Id"]), status_of(f"{url}/metrics")) == (
        401,
        32,
        401,
    )


def test_it_serves_on_when_one_of_two_nodes_is_lost(cluster, nodes, serve):
    """The last test, since that node doesn't come back."""

    def placed():
        return sorted(pod["spec"].get("nodeName", "") for pod in live(cluster, "engine").values())

    spread = {"topologySpreadConstraints": [ON_EACH_NODE]}
    url = serve(**TINY, replicas=2, pod=spread, gateway={"pod": {"nodeSelector": ON_THE_FIRST}})
    assert placed() == ["node-1", "node-2"]
    nodes[1].lose()
    cluster.until(lambda: cluster.status("chat")["readyReplicas"] == 1, "status to show the loss")
    with crowd(url, clients=4) as traffic:
        cluster.until(
            lambda: placed() == ["node-1"] * 2 and cluster.status("chat")["readyReplicas"] == 2,
            "a new engine",
        )
        cluster.condition("chat", "Ready")
    assert errors(traffic) == []
