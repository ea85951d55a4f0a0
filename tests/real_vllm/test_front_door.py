"""Adapters, the check, the pinned commit and `setpoint why` on a vLLM that serves."""

import json
import os
import subprocess

import pytest

from setpoint_operator.runtimes.plugin import write_plugin
from testkit.engines.serving import Http
from testkit.engines.vllm import LOOPBACK_ONLY, WHEEL_ENVIRONMENT, vllm_spec
from testkit.manifests import gateway, resource
from testkit.processes import REAL_MODEL
from tests.fleet.conftest import cluster, platform  # noqa: F401
from tests.fleet.test_adapters import adapters_come_and_go
from tests.plugins.test_check import model_of

pytestmark = pytest.mark.timeout(1800)


def test_a_vllm_takes_adapters_is_seen_into_and_outlives_a_wrong_model(platform, tmp_path):  # noqa: F811
    spec = vllm_spec(REAL_MODEL, spare_cores=1, maxModelLen=256) | {"tuning": {"mode": "Disabled"}}
    adapters_come_and_go(platform, spec, tmp_path)
    engines, http = platform.engines("chat"), Http(platform.url("front"))
    assert len(platform.status("chat").model_commit) == 40
    body = {"model": "chat", "prompt": "Hello", "max_tokens": 4, "ignore_eos": True}
    assert http.call("POST", "/v1/completions", body, headers={"X-Request-Id": "mine"}).status == 200
    account = json.loads(platform.setpoint("why", "mine", "--json").stdout)
    assert None not in account["seconds"].values() and account["preemptions"] == 0

    spec |= {
        "model": "/no/such/model",
        "servedModelName": "chat",
        "gateway": {"ref": "front"},
        "adapters": [],
    }
    platform.apply(gateway(), resource(**spec, rollout={"maxSurge": 0, "maxUnavailable": 1}))
    assert "is not a folder" in platform.condition("chat", "Stalled", reason="CheckFailed").message
    assert http.call("POST", "/v1/completions", body).status == 200 and platform.engines("chat") == engines


def test_vllms_own_list_says_which_architectures_pass(tmp_path):
    models = [
        model_of(tmp_path / name, name) for name in ("Qwen3MoeForCausalLM", "Qwen3Model", "NoSuchForCausalLM")
    ]
    script = "import sys; from setpoint_vllm.check import check\n"
    script += "for each in sys.argv[1:]: print(check(each, None, []))"
    env = os.environ | LOOPBACK_ONLY | {"PYTHONPATH": str(write_plugin(tmp_path))}
    result = subprocess.run(
        [WHEEL_ENVIRONMENT / "bin/python", "-c", script, *models], env=env, capture_output=True, text=True
    )
    assert result.stdout.splitlines().count("None") == 2, result.stderr
    assert "is a NoSuchForCausalLM, which this vLLM doesn't serve" in result.stderr
