"""`make check-node`: the chart and the built images, on two real kubelets."""

import shutil
import subprocess
from contextlib import ExitStack

import pytest
from huggingface_hub import snapshot_download

from scripts.build_images import ARCHIVES, IMAGES
from testkit.cluster.chart import CHART, OPERATOR_NAMESPACE, Cluster, create_namespaces
from testkit.processes import REAL_MODEL
from testkit.real_node.nodes import real_nodes

# What must outlast the loss of the second node.
ON_THE_FIRST = {"kubernetes.io/hostname": "node-1"}


@pytest.fixture(scope="session")
def plane_and_nodes(tmp_path_factory):
    with real_nodes(tmp_path_factory.mktemp("cluster"), ARCHIVES) as running:
        yield running


@pytest.fixture(scope="session")
def nodes(plane_and_nodes):
    return plane_and_nodes[1]


@pytest.fixture(scope="session")
def cluster(plane_and_nodes, tiny_model, tmp_path_factory):
    """Its claim `models` has the folders `real` and `tiny`."""
    plane, models = plane_and_nodes[0], tmp_path_factory.mktemp("models")
    shutil.copytree(tiny_model, models / "tiny")
    shutil.copytree(
        snapshot_download(REAL_MODEL, allow_patterns=["*.json", "*.safetensors"]), models / "real"
    )
    subprocess.run(["chmod", "-R", "a+rX", models], check=True)
    with ExitStack() as stack:
        cluster = Cluster(plane, None, stack)
        create_namespaces(cluster)
        values = {"image": IMAGES["control"], "engineImage": IMAGES["engine"], "nodeSelector": ON_THE_FIRST}
        flags = [f"--namespace={OPERATOR_NAMESPACE}", "--wait=legacy", "--values=-"]
        plane.run("helm", "install", "setpoint", CHART, *flags, stdin=values)
        access, size = {"accessModes": ["ReadOnlyMany"]}, {"storage": "1Gi"}
        volume = access | {"capacity": size, "hostPath": {"path": str(models)}}
        claim = access | {"resources": {"requests": size}, "volumeName": "models"}
        cluster.apply(
            *(
                {"apiVersion": "v1", "kind": kind, "metadata": {"name": "models"}, "spec": spec}
                for kind, spec in (("PersistentVolume", volume), ("PersistentVolumeClaim", claim))
            )
        )
        yield cluster
