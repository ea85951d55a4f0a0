"""`make check-upgrade`: the last release, really running, gives way to this checkout."""

import os
import sys
from pathlib import Path

import pytest

from testkit.engines.checkpoints import write_checkpoint
from testkit.load import POOR_START
from testkit.manifests import secret, tenant
from testkit.processes import ROOT

RELEASE = ROOT / f".tools/release-{os.environ['SETPOINT_TEST_RELEASE']}"
AS_RELEASED = {
    "PYTHONPATH": str(RELEASE / "site"),
    "PATH": f"{RELEASE / 'site/bin'}:{Path(sys.executable).parent}:{os.defpath}",
}
KEY = "key-of-search"
SECRETS = [secret("search-key", token=KEY), secret("evals-key", token="key-of-evals")]


@pytest.fixture(scope="session")
def spec(tmp_path_factory):
    assert (RELEASE / ".installed").exists(), "the release isn't installed; run `make check-upgrade`"
    model = write_checkpoint(tmp_path_factory.mktemp("model"), hidden_size=256, intermediate_size=1024)
    tenants = [tenant("search") | {"weight": 2}, tenant("evals")]
    return POOR_START | {"model": str(model), "tenants": tenants, "gateway": {"shedding": "Never"}}


def results(tuning):
    return [each["result"] for each in tuning["trials"]]
