"""Which pods, ports and counts an LLMTuner finds."""

import pytest

from setpoint_operator.control.attached.claims import Target
from setpoint_operator.kube.target import find
from setpoint_operator.spec.tuner import TargetRef

LWS = "leaderworkerset.sigs.k8s.io"
HTTP, EXEC = {"readinessProbe": {"httpGet": {"port": 8000}}}, {"readinessProbe": {"exec": {}}}


class Cluster:
    def __init__(self, pods, **spec):
        self._pods, self._spec = pods, {"selector": {"matchLabels": {"a": "b"}}} | spec

    async def get(self, path):
        return {"spec": self._spec}

    async def each(self, path, selector):
        for each in self._pods:
            yield each


def pod(name, container, labels=None, is_patched=True):
    mounts = {"volumeMounts": [{"name": "setpoint"}]} if is_patched else {}
    return {
        "metadata": {"name": name, "labels": labels or {}},
        "spec": {
            "containers": [{"name": "c", "command": ["vllm", "serve", "m"]} | mounts | container],
            "volumes": [{"name": "setpoint", "secret": {"secretName": "t-setpoint"}}] * is_patched,
        },
        "status": {
            "podIP": "127.0.0.2",
            "phase": "Running",
            "conditions": [{"type": "Ready", "status": "True"}],
        },
    }


async def found_in(pods, kind="Deployment", **spec):
    return await find(Cluster(pods, **spec), "default", "t", TargetRef(kind=kind, name="w"))


@pytest.mark.parametrize(
    ("worker", "is_patched", "engines"),
    [(HTTP, True, 2), ({}, True, 1), (EXEC, True, 1), (EXEC | {"command": ["ray", "start"]}, False, 1)],
)
async def test_a_group_is_one_replica_and_its_workers_count_only_if_they_serve(worker, is_patched, engines):
    def labels(group, index):
        return {f"{LWS}/name": "w", f"{LWS}/group-index": group, f"{LWS}/worker-index": index}

    pods = [pod(f"w-{group}", HTTP, labels(group, "0")) for group in "01"]
    pods += [pod(f"w-{group}-1", worker, labels(group, "1"), is_patched) for group in "01"]
    found = await found_in(pods, "LeaderWorkerSet", replicas=2)
    assert (len(found.engines), found.engines_per_replica) == (2 * engines, engines)
    assert not any(each.problem for each in found.engines)


async def test_a_rollouts_surge_is_not_counted_as_wanted():
    found = await found_in([pod(name, {}) for name in "abc"], replicas=2)
    assert Target("", "", found.engines, "", "", replicas=found.replicas).engines_meant == 2


@pytest.mark.parametrize(
    ("name", "probe"), [("http", {}), ("api", {"readinessProbe": {"httpGet": {"port": "api"}}})]
)
async def test_a_port_that_the_command_does_not_show_is_the_one_that_serves(name, probe):
    ports = [{"name": "zmq", "containerPort": 5557}, {"name": name, "containerPort": 8080}]
    (engine,) = (await found_in([pod("a", {"ports": ports} | probe)])).engines
    assert engine.url.endswith(":8080")
