"""Changes to a resource, to its children and to the operator, on a real control plane."""

import json
import re

import pytest
import yaml

from testkit.cluster.chart import CRD, NAMESPACE, OPERATOR_NAMESPACE
from testkit.cluster.process_node import GPU
from testkit.engines.serving import Http
from testkit.load import crowd
from testkit.manifests import resource, secret, tenant
from testkit.processes import ROOT
from tests.support import s3
from tests.support.prometheus import prometheus

pytestmark = [pytest.mark.cluster, pytest.mark.xdist_group("cluster")]

DOOMED = f"{NAMESPACE}-doomed"
CHILD_KINDS = "deploy,services,configmaps,secrets,sa,roles,rolebindings,pdb,networkpolicies"


@pytest.fixture(scope="module")
def chat(cluster, model):
    """Applies the shared deployment with these fields, waits until it is ready, and gives its gateway."""

    def apply(*, wait=True, **fields):
        cluster.apply(resource("chat", **{"model": model, "tuning": {"mode": "Disabled"}} | fields))
        return wait and cluster.condition("chat", "Ready") and Http(cluster.gateway_url("chat"))

    yield apply
    cluster.kubectl("delete", "llm", "chat")


@pytest.fixture
def stalls(cluster):
    """Applies a resource that can't work, and gives its Stalled condition."""

    def apply(name, **fields):
        cluster.apply(resource(name, **fields))
        stalled = cluster.condition(name, "Stalled")
        cluster.kubectl("delete", "llm", name)
        return stalled

    return apply


def ask(http, key=None):
    return http.call("POST", "/v1/completions", {"prompt": "Hello", "max_tokens": 2}, token=key).status


def engines(cluster):
    return {
        name
        for name, pod in cluster.pods("chat", "engine").items()
        if "deletionTimestamp" not in pod["metadata"]
    }


def children(cluster):
    listing = cluster.kubectl("get", CHILD_KINDS, "-l", "setpoint.dev/deployment=chat", "-o", "json").stdout
    return {(each["kind"], each["metadata"]["name"]): each for each in json.loads(listing)["items"]}


def applies(cluster):
    """As the API server counts them, so that even one that changes nothing shows."""
    samples = cluster.kubectl("get", "--raw", "/metrics").stdout.splitlines()
    pattern = r'apiserver_request_total.*verb="APPLY"'
    ours = [sample for sample in samples if re.match(pattern, sample)]
    return sum(float(sample.rpartition(" ")[2]) for sample in ours)


def test_every_query_of_the_dashboard_has_data(cluster, own_node, chat, tmp_path):
    http = chat(slo={"latency": "30s"}, pricePerHour=2)
    flags = [
        f"--namespace={OPERATOR_NAMESPACE}",
        "--set=monitoring.podMonitor=true,monitoring.dashboard=true",
    ]
    chart = cluster.plane.run(
        "helm", "template", "setpoint", ROOT / "charts/setpoint", "--set=image=unused", *flags
    ).stdout
    objects = list(filter(None, yaml.safe_load_all(chart)))
    (dashboard,) = (json.loads(each["data"]["setpoint.json"]) for each in objects if "data" in each)
    queries = [target["expr"] for panel in dashboard["panels"] for target in panel.get("targets", [])]
    for name, value in {
        "$namespace": NAMESPACE,
        "$deployment": "chat",
        "$__rate_interval": "2m",
        "$__range": "2m",
    }.items():
        queries = [each.replace(name, value) for each in queries]
    monitors = [each for each in objects if each["kind"] == "PodMonitor"]

    with prometheus(tmp_path, monitors, cluster.plane.kubeconfig) as query, crowd(http.url, rate=8):

        def have_data():
            queries[:] = [q for q in queries if all(each["value"][1] == "NaN" for each in query(q))]
            return not queries

        assert len(queries) > 20
        cluster.until(have_data, queries)
        assert query("setpoint_operator_leader == 1")


def test_a_scale_down_and_a_rollout_under_load_lose_no_request(cluster, chat):
    http = chat(replicas=2)
    assert cluster.status("chat")["readyReplicas"] == 2
    with crowd(http.url, clients=4) as traffic:
        cluster.until(lambda: len(traffic.samples) > 8, "traffic")
        cluster.kubectl("scale", "llm/chat", "--replicas=1")
        cluster.until(lambda: len(cluster.pods("chat", "engine")) == 1, "an engine to go")
        old = engines(cluster)
        chat(engine={"maxModelLen": 512})
        cluster.until(lambda: not old & cluster.pods("chat", "engine").keys(), "the old engine to go")
    assert [sample.error for sample in traffic.samples if sample.error] == []
    assert [model.max_model_len for model in http.openai.models.list()] == [512]
    assert cluster.status("chat")["readyReplicas"] == http.metric("setpoint_gateway_ready_engines") == 1


@pytest.fixture
def steady(chat):
    return lambda **fields: chat(**{"engine": {"maxModelLen": 512}} | fields)


def test_a_broken_revision_leaves_the_old_one_serving(cluster, steady):
    http, old = steady(), engines(cluster)
    steady(model="/no/such/model", wait=False)
    assert "is not a folder" in cluster.condition("chat", "Stalled")["message"]
    assert ask(http) == 200 and cluster.condition("chat", "Reconciling", "False")
    steady()
    assert engines(cluster) == old


def test_tenants_come_and_rotate_with_no_restart(cluster, steady):
    http = steady()
    pods = cluster.pods("chat", "engine") | cluster.pods("chat", "gateway")
    engine = Http(cluster.url(pods[engines(cluster).pop()]))
    cluster.apply(secret("search-key", token="first-key\n"))
    cluster.apply(secret("evals-key", token="theirs"), namespace=OPERATOR_NAMESPACE)
    steady(tenants=[tenant("search"), tenant("evals")], slo={"latency": "30s"})
    assert (
        "evals: Secret evals-key is missing" in cluster.condition("chat", "TenantsReady", "False")["message"]
    )
    cluster.until(lambda: (ask(http), ask(engine)) == (401, 401), "the gateway and the engine to close")
    assert (ask(http, "first-key"), ask(http, "theirs"), ask(engine, "first-key")) == (200, 401, 401)

    cluster.apply(secret("search-key", token="second-key"))
    cluster.until(lambda: ask(http, "second-key") == 200, "the new key")
    assert ask(http, "first-key") == 401
    operator = cluster.operators()[cluster.leader()]
    seen = json.dumps(cluster.status("chat")) + "".join(map(cluster.log, [operator, *pods.values()]))
    assert "first-key" not in seen and "second-key" not in seen

    steady(tenants=[tenant("search")], suspend=True)
    cluster.apply(secret("search-key", token="third-key"))
    cluster.until(lambda: ask(http, "second-key") == 401, "a key to be revoked while it is suspended")
    assert "Every gateway has the current keys" in cluster.condition("chat", "TenantsReady")["message"]

    steady()
    cluster.until(lambda: ask(http) == 200, "the gateway to open")
    assert pods.keys() == (cluster.pods("chat", "engine") | cluster.pods("chat", "gateway")).keys()


def test_children_are_repaired_but_not_while_suspended(cluster, steady):
    steady()
    before, old = children(cluster), engines(cluster)
    steady(suspend=True)
    cluster.kubectl("delete", "networkpolicy/chat-engine", "secret/chat-admin")
    cluster.kubectl("label", "role/chat-gateway", "setpoint.dev/deployment-")
    cluster.kubectl("patch", "service/chat", "-p", '{"spec": {"selector": {"added": "by-hand"}}}')
    cluster.kubectl("patch", "configmap/chat-knobs", "-p", '{"data": {"gateway-only": null}}')
    cluster.kubectl("patch", "pdb/chat-engine", "-p", '{"spec": {"maxUnavailable": 0}}')
    assert steady(suspend=True, replicas=3) and cluster.condition("chat", "Ready")["reason"] == "Suspended"
    assert ("Secret", "chat-admin") not in children(cluster) and engines(cluster) == old

    def content(objects):
        return {key: [each.get(part) for part in ("spec", "data", "rules")] for key, each in objects.items()}

    steady()
    cluster.until(lambda: content(children(cluster)) == content(before), "the repair")
    assert engines(cluster) == old


def test_a_pod_that_copies_the_labels_is_not_taken_for_an_engine(cluster, steady):
    steady()
    real = cluster.pods("chat", "engine")[engines(cluster).pop()]
    # With no node it is never run, but it would be counted.
    spec = real["spec"] | {"nodeName": None, "schedulerName": "none"}
    labels = {key: value for key, value in real["metadata"]["labels"].items() if key != "pod-template-hash"}
    cluster.apply(
        {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "copy", "labels": labels}, "spec": spec}
    )
    steady(pricePerHour=1)
    assert cluster.status("chat")["replicas"] == 1
    cluster.kubectl("delete", "pod", "copy")


def test_the_chart_is_upgraded_and_uninstalled_around_a_running_engine(cluster, steady):
    http, old = steady(), engines(cluster)
    cluster.kubectl(
        "patch",
        CRD,
        "--field-manager=helm",
        "--type=json",
        "-p",
        json.dumps([{"op": "remove", "path": "/spec/versions/0/additionalPrinterColumns"}]),
    )
    cluster.kubectl("create", "namespace", DOOMED)
    cluster.helm(
        "upgrade",
        "--force-conflicts",
        f"--set=engineImage=newer,replicas=2,namespaces={{{NAMESPACE},{DOOMED}}}",
    )
    cluster.until(lambda: cluster.leader() in cluster.operators(), "a new leader")
    assert "TUNING" in cluster.kubectl("get", "llm").stdout

    def roles():
        pods = cluster.operators().items()
        return {Http(cluster.url(pod)).call("GET", "/health").json["role"]: name for name, pod in pods}

    def passes(name):
        pod = cluster.operators()[name]
        is_up = any(each["ready"] for each in pod["status"].get("containerStatuses", []))
        return Http(cluster.url(pod)).metric("setpoint_operator_pass_seconds_count") if is_up else -1

    first = cluster.until(lambda: len(roles()) == 2 and roles(), "one operator to lead, and one to wait")
    cluster.until(lambda: passes(first["leading"]) >= 3, "some passes")
    assert passes(first["waiting"]) == 0 and engines(cluster) == old
    cluster.kubectl("delete", "namespace", DOOMED, "--timeout=2m")  # with its Role; the others must go on
    count = applies(cluster)
    cluster.kubectl("delete", "pod", first["leading"], "-n", OPERATOR_NAMESPACE)
    cluster.until(lambda: cluster.leader() not in (None, first["leading"]), "the Lease to pass on")
    cluster.condition("chat", "Ready")
    cluster.until(lambda: passes(cluster.leader()) >= 3, "some passes")
    if cluster.node:  # others write to a real cluster
        assert applies(cluster) == count > 0
    account = f"--as=system:serviceaccount:{OPERATOR_NAMESPACE}:setpoint-operator"
    assert (
        cluster.kubectl("auth", "can-i", "get", "secrets", "-n", "default", account, check=False).stdout
        == "no\n"
    )

    cluster.helm("uninstall")
    try:
        cluster.until(lambda: not cluster.operators(), "the operator to go")
        assert ask(http) == 200 and engines(cluster) == old and cluster.resource("chat")
        cluster.kubectl("create", "namespace", DOOMED)
        cluster.apply(resource("doomed", model="m"), namespace=DOOMED)
        cluster.kubectl("delete", "namespace", DOOMED, "--timeout=2m")
        assert "finalizers" not in cluster.resource("chat")["metadata"]
    finally:
        cluster.helm("install")


def test_it_scales_to_zero_and_a_request_wakes_it(cluster, steady):
    autoscaling = {"minReplicas": 0, "maxReplicas": 1, "scaleDownAfter": "1s", "scaleToZeroAfter": "3s"}
    http = steady(autoscaling=autoscaling)
    stored = cluster.resource("chat")
    cluster.condition("chat", "Ready", reason="ScaledToZero")
    cluster.until(lambda: not cluster.pods("chat", "engine"), "the engine to go")
    cluster.until(lambda: http.call("GET", "/ready").status == 200, "the gateway to have its config")
    assert ask(http) == 200
    assert cluster.resource("chat")["spec"] == stored["spec"]
    assert "Scaled" in cluster.kubectl("get", "events").stdout


def test_a_lost_admin_secret_is_made_anew_and_rolls_the_pods(cluster):
    def templates():
        deployments = (
            cluster.get("deployments", f"idle-{each}", "/apis/apps/v1") for each in ("engine", "gateway")
        )
        return {json.dumps(each["spec"]["template"]) for each in deployments}

    cluster.apply(resource("idle", model="m", replicas=0))
    cluster.condition("idle", "Ready")
    before = templates()
    cluster.apply(resource("idle", model="m", replicas=0, suspend=True))
    cluster.condition("idle", "Tuning", "False", "Suspended")
    cluster.kubectl("delete", "secret", "idle-admin")
    cluster.kill_operator()
    cluster.apply(resource("idle", model="m", replicas=0))
    cluster.until(lambda: not templates() & before, "new pod templates")
    cluster.condition("idle", "Ready")
    cluster.kubectl("delete", "llm", "idle")


def test_a_model_from_s3_is_cached_and_a_surge_with_no_gpu_is_named(cluster, own_node, tiny_model):
    storage = {"accessModes": ["ReadWriteMany"]}
    size = {"storage": "1Gi"}
    volume = storage | {"capacity": size, "hostPath": {"path": "/unused"}}
    claim = storage | {"resources": {"requests": size}, "volumeName": "cache"}
    bound = {"name": "cache", "annotations": {"pv.kubernetes.io/bind-completed": "yes"}}
    cluster.apply(
        {"apiVersion": "v1", "kind": "PersistentVolume", "metadata": {"name": "cache"}, "spec": volume},
        {"apiVersion": "v1", "kind": "PersistentVolumeClaim", "metadata": bound, "spec": claim},
        secret("aws", **s3.CREDENTIALS),
    )
    with s3.bucket(tiny_model) as bucket:
        source = {
            "s3": {"endpoint": bucket.endpoint, "credentialsSecretName": "aws"},
            "cacheClaimName": "cache",
        }
        spec = {"model": s3.URL, "source": source, "resources": {"limits": {GPU: 1}}}
        cluster.apply(resource("gpu", **spec))
        cluster.condition("gpu", "Ready")
        downloads, spec = list(bucket.downloads), spec | {"engine": {"maxModelLen": 256}}

        cluster.apply(resource("gpu", **spec))
        cluster.until(
            lambda: "spec.rollout.maxSurge: 0" in cluster.condition("gpu", "Reconciling")["message"], "advice"
        )
        cluster.apply(resource("gpu", **spec, rollout={"maxSurge": 0, "maxUnavailable": 1}))
        cluster.condition("gpu", "Ready")
    served = Http(cluster.gateway_url("gpu")).openai.models.list()
    assert [(model.id, model.max_model_len) for model in served] == [(s3.URL, 256)]
    assert bucket.downloads == downloads and "model.safetensors" in downloads
    cluster.kubectl("delete", "llm", "gpu")


@pytest.mark.parametrize(
    ("name", "fields", "cause"),
    [
        (
            "no-secret",
            {"source": {"tokenSecretRef": {"name": "hub", "key": "token"}}},
            'secret "hub" not found',
        ),
        ("no-claim", {"model": "pvc://absent/m"}, 'persistentvolumeclaim "absent" not found'),
        ("no-class", {"pod": {"priorityClassName": "absent"}}, "no PriorityClass with name absent"),
    ],
    ids=["secret", "claim", "admission"],
)
def test_the_real_cause_is_named(stalls, name, fields, cause):
    assert cause in stalls(name, **{"model": "m"} | fields)["message"]


def test_anothers_object_is_not_taken_over(cluster, stalls):
    cluster.kubectl("create", "service", "clusterip", "taken", "--tcp=80")
    assert stalls("taken", model="/m")["reason"] == "NameTaken"
    assert "ownerReferences" not in cluster.get("services", "taken")["metadata"]
