"""`make check-fleet`: several real engines at once, under `setpoint up` and on the test control plane."""

import pytest

from testkit.cluster.chart import installed
from tests.support.platforms import Local, on_cluster


@pytest.fixture(scope="session")
def cluster(tmp_path_factory):
    with installed(tmp_path_factory.mktemp("cluster")) as cluster:
        yield cluster


@pytest.fixture(params=["local", "cluster"])
def platform(request, tmp_path):
    with (
        Local(tmp_path)
        if request.param == "local"
        else on_cluster(request.getfixturevalue("cluster")) as platform
    ):
        yield platform
