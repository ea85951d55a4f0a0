import base64
import io
import json
import subprocess
import sys
import zipfile
from dataclasses import asdict

import pytest
from aiohttp import web

from setpoint_engine.core.knobs import Capacity, Knob, Knobs
from setpoint_engine.core.records import FixedKnobs
from setpoint_operator.control.reconcile import Reconciler
from setpoint_operator.control.workloads import Member, Workloads, explain_exit
from setpoint_operator.kube.objects.children import Installation, preview
from setpoint_operator.manifest import parse_spec
from setpoint_operator.runtimes import policy_of
from setpoint_operator.runtimes.plugin import write_plugin
from setpoint_operator.runtimes.vllm import CPU_IMAGE, CUDA_IMAGE
from setpoint_operator.status import EngineDefaults, Status
from testkit.engines.gateways import fake_server
from testkit.manifests import TENANT, write_manifest
from testkit.processes import ADMIN_TOKEN, SETPOINT

H100 = Knobs(1024, 8192, 8192, 0.92)


def spec_of(**fields):
    return parse_spec({"model": "m", "runtime": "vllm"} | fields)


def children(**fields):
    objects = preview("chat", "team", spec_of(**fields), Installation("cpu", "cuda", "control"))
    by_name = {(each["kind"], each["metadata"]["name"]): each for each in objects}
    return by_name["ConfigMap", "chat-knobs"], by_name["Deployment", "chat-engine"]["spec"]["template"]


def container(**fields):
    return children(**fields)[1]["spec"]["containers"][0]


def test_the_official_image_gets_the_plugin_from_a_config_map():
    settings, template = children(pod={"env": [{"name": "PYTHONPATH", "value": "/mine"}]})
    (engine,) = template["spec"]["containers"]
    variables = {each["name"]: each.get("value") for each in engine["env"]}
    assert (engine["image"], engine["command"], engine["args"][:2]) == (CPU_IMAGE, ["vllm"], ["serve", "m"])
    assert variables["PYTHONPATH"] == "/plugin/setpoint-vllm.zip:/mine"
    archive = zipfile.ZipFile(io.BytesIO(base64.b64decode(settings["binaryData"]["setpoint-vllm.zip"])))
    assert "setpoint_vllm/middleware.py" in archive.namelist()
    assert container(resources={"limits": {"nvidia.com/gpu": 1}})["image"] == CUDA_IMAGE


def test_the_plugin_imports_with_the_standard_library_alone(tmp_path):
    code = f"import sys; sys.path.insert(0, {str(write_plugin(tmp_path))!r})"
    code += "; import setpoint_vllm.scheduler, setpoint_vllm.middleware"
    assert subprocess.run([sys.executable, "-I", "-S", "-c", code]).returncode == 0


@pytest.mark.parametrize(
    ("capacity", "flags"),
    [
        ({}, []),
        (
            {"maxNumSeqs": 1024, "maxNumBatchedTokens": 32768},
            ["--max-num-seqs=1024", "--max-num-batched-tokens=32768"],
        ),
        ({"maxNumSeqs": 1024}, ["--max-num-seqs=1024"]),
        (
            {"maxNumSeqs": 8, "maxNumBatchedTokens": 32768},
            ["--max-num-seqs=8", "--max-num-batched-tokens=32768"],
        ),
    ],
)
def test_only_a_capacity_that_was_given_overrules_vllms_own(capacity, flags):
    assert [each for each in container(engine={"capacity": capacity})["args"] if "--max-num" in each] == flags


def test_the_memory_share_rolls_the_pods_and_the_other_knobs_do_not():
    settings, template = children(engine={"maxNumSeqs": 4, "chunkSize": 64}, tenants=[TENANT])
    assert template == children()[1] != children(engine={"gpuMemoryUtilization": 0.5})[1]
    assert json.loads(settings["data"]["knobs.json"]) == {"maxNumSeqs": 4, "chunkSize": 64}


def test_the_tuner_starts_from_vllms_defaults_and_leaves_the_memory_alone():
    spec = spec_of(engine={"maxNumBatchedTokens": 512})
    policy = policy_of(spec, EngineDefaults(knobs=H100, subject=spec.policy().subject))
    assert (policy.start, policy.bounds(Knob.MEMORY)) == (Knobs(512, 512, 512, 0.92), (0.92, 0.92))
    assert policy.bounds(Knob.BUDGET) == (1, 8192) and "Memory" not in policy.as_patch(H100)
    assert policy_of(spec, EngineDefaults(knobs=H100, subject="another model")).defaults is None


def test_a_model_in_s3_is_fetched_by_our_image():
    (fetcher,) = children(model="s3://models/m")[1]["spec"]["initContainers"]
    assert (fetcher["image"], fetcher["command"]) == ("cpu", ["setpoint"])


async def test_status_says_why_an_engine_cannot_be_tuned(session):
    fixed, started_at = FixedKnobs("it is vLLM 9", Knobs(4, 8192, 8192, 0.92), Capacity(1024, 8192)), []

    async def answer(_):
        return web.json_response(asdict(fixed), status=501)

    class Backend:
        async def ensure_extra(self, extra):
            pass

        async def ensure(self, spec, knobs, rollout):
            started_at.append(knobs)

        async def workloads(self):
            return Workloads("http://chat", ADMIN_TOKEN, [Member("engine", url, True)], [])

        async def save(self, status):
            pass

    async with fake_server(answer) as url:
        reconciler = Reconciler(Backend(), session, Status())
        for _ in range(2):
            await reconciler.reconcile(spec_of(engine={"maxNumSeqs": 4}, slo={"latency": "1s"}), 1)
    tuning = reconciler.status.condition("Tuning")
    assert tuning.status == "False" and "Tuning is off, because it is vLLM 9." in tuning.message
    assert (started_at, reconciler.status.tuning.knobs) == ([None, fixed.knobs], fixed.knobs)


def test_a_failed_start_is_explained_by_its_root_cause():
    log = "(Worker pid=7) ValueError: no room for the KV cache\nRuntimeError: See root cause above.\n"
    assert explain_exit(1, log) == "it exited with code 1: ValueError: no room for the KV cache"


def test_up_says_how_to_get_a_vllm(tmp_path):
    manifest = write_manifest(tmp_path / "m.yaml", model="m", runtime="vllm")
    result = subprocess.run([*SETPOINT, "up", manifest], env={"PATH": ""}, capture_output=True, text=True)
    assert result.returncode == 2 and "pip install vllm==" in result.stderr


def test_plan_replays_vllms_rules_from_its_defaults(tmp_path):
    fields = {"slo": {"timeToFirstToken": "2s"}, "autoscaling": {"minReplicas": 0, "maxReplicas": 99}}
    manifest = write_manifest(tmp_path / "m.yaml", model="m", runtime="vllm", pricePerHour=1, **fields)
    rows = "".join(f"{second},900,20\n" for second in range(60))
    (tmp_path / "t.csv").write_text(f"time_s,prompt_tokens,output_tokens\n{rows}")
    command = [*SETPOINT, "plan", manifest, f"--trace={tmp_path}/t.csv", "--profile=llama2-70b-8xh100"]
    text = subprocess.check_output([*command, "--settings=10", "--price=7", "--stands-in"], text=True)
    table = {
        line.rsplit(maxsplit=2)[0]: line.split()[-2] for line in text.splitlines() if len(line.split()) > 2
    }
    assert (table["maxNumSeqs"], table["maxNumBatchedTokens"], table["Cost an hour"]) == (
        "1,024",
        "8,192",
        "7",
    )
    assert text.endswith("  autoscaling:\n    minReplicas: 0\n    maxReplicas: 1\n")
