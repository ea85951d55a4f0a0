"""Replicas of several pods, as a LeaderWorkerSet. A leader is an engine to all the rest of Setpoint."""

from copy import deepcopy

from setpoint_operator.kube.objects.common import (
    COMPONENT_LABEL,
    ENGINE,
    KINDS,
    PROBE,
    WORKER,
    Object,
    Owner,
    selector,
)
from setpoint_operator.runtimes.vllm import as_worker
from setpoint_operator.spec.names import GROUP_KIND

# Its StatefulSets add the group's number, and a hash that must fit a label.
LONGEST_NAME = 40
_RANK_FLAGS = ("--master-addr=$(LWS_LEADER_ADDRESS)", "--node-rank=$(LWS_WORKER_INDEX)")
_OF_A_SERVER = ("ports", "startupProbe", "readinessProbe", "livenessProbe")


def in_groups(deployment: Object, nodes: int) -> Object:
    """What takes that Deployment's place. With one node, it is the Deployment."""
    if nodes == 1:
        return deployment
    spec = deployment["spec"]
    leader = deepcopy(spec["template"])
    leader["spec"]["containers"][0]["args"] += _RANK_FLAGS
    worker = deepcopy(leader)
    worker["metadata"]["labels"][COMPONENT_LABEL] = WORKER
    container = worker["spec"]["containers"][0]
    container["args"] = as_worker(container["args"])
    worker["spec"]["containers"] = [
        {name: each for name, each in container.items() if name not in _OF_A_SERVER}
    ]
    groups = {
        "replicas": spec["replicas"],
        "startupPolicy": "LeaderCreated",  # a leader can't be ready alone
        "rolloutStrategy": {
            "type": "RollingUpdate",
            "rollingUpdateConfiguration": spec["strategy"]["rollingUpdate"],
        },
        "leaderWorkerTemplate": {
            "size": nodes,
            "restartPolicy": "RecreateGroupOnPodRestart",
            "leaderTemplate": leader,
            "workerTemplate": worker,
        },
    }
    return deployment | {"apiVersion": KINDS[GROUP_KIND], "kind": GROUP_KIND, "spec": groups}


def ranks_policy(owner: Owner) -> Object:
    """Ranks choose their ports as they start."""
    ranks = selector(owner, ENGINE, PROBE, WORKER)
    rules = {
        "podSelector": ranks,
        "policyTypes": ["Ingress"],
        "ingress": [{"from": [{"podSelector": ranks}]}],
    }
    return owner.child("NetworkPolicy", WORKER, spec=rules)


def wound_down(workload: Object, replicas: int) -> Object:
    """Engines of the other kind of workload, which serve while those that replace them start."""
    metadata = {
        name: workload["metadata"][name] for name in ("name", "namespace", "labels", "ownerReferences")
    }
    kind = "Deployment" if "template" in workload["spec"] else GROUP_KIND
    spec = workload["spec"] | {"replicas": min(replicas, workload["spec"]["replicas"])}
    return {"apiVersion": KINDS[kind], "kind": kind, "metadata": metadata, "spec": spec}
