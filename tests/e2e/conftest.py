import pytest

from testkit.cluster.chart import installed
from testkit.engines.checkpoints import write_checkpoint
from testkit.processes import REAL_MODEL


@pytest.fixture(scope="session")
def small_model(tmp_path_factory):
    """Large enough that reading its weights takes most of a step, so that batching pays as it really does."""
    folder = tmp_path_factory.mktemp("small-llama")
    return str(write_checkpoint(folder, hidden_size=512, intermediate_size=2048, num_hidden_layers=6))


@pytest.fixture(scope="session")
def cluster(tmp_path_factory):
    with installed(tmp_path_factory.mktemp("cluster")) as cluster:
        yield cluster


@pytest.fixture(scope="session")
def own_node(cluster):
    if not cluster.node:
        pytest.skip("it needs the suite's own API server and node, and SETPOINT_TEST_KUBECONFIG is set")
    return cluster.node


@pytest.fixture(scope="session")
def model(cluster, tiny_model):
    """One that the cluster's pods can load."""
    return tiny_model if cluster.node else REAL_MODEL
