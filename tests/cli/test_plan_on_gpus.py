"""`setpoint profile --gpu` and `setpoint plan --gpu`, as a user runs them."""

import json
import math
import subprocess

import pytest

from setpoint_operator.manifest import parse_spec, read_bundle
from setpoint_operator.runtimes import runtime_of
from setpoint_tuner.profiles import load_profile
from testkit.manifests import write_manifest
from testkit.processes import SETPOINT
from testkit.scenarios.models import CONFIGS

TRAFFIC = ("--rate", 30, "--prompt-tokens", "200-2000", "--output-tokens", "20-100", "--settings", 10)


def setpoint(*arguments, code=0):
    ran = subprocess.run([*SETPOINT, *map(str, arguments)], capture_output=True, text=True)
    assert ran.returncode == code and "Traceback" not in ran.stderr, ran.stderr
    return ran.stderr if code else ran.stdout


@pytest.fixture
def manifest(tmp_path):
    (model := tmp_path / "qwen<b>").mkdir()
    (model / "config.json").write_text(json.dumps(CONFIGS["qwen3-32b"]))
    engine = {"maxModelLen": 32768, "maxNumBatchedTokens": 4096, "preemptionMode": "swap"}
    slo = {"timeToFirstToken": "1s", "interTokenLatency": "50ms"}
    return write_manifest(tmp_path / "m.yaml", model=str(model), slo=slo, engine=engine)


def test_options_are_ranked_and_the_winner_is_a_manifest_whose_alternatives_start(manifest, tmp_path):
    outputs = ("-o", tmp_path / "plan.html", "-o", tmp_path / "winner.yaml")
    found = json.loads(
        setpoint("plan", manifest, "--gpu", "h100=3", "--gpu", "l40s=1", *TRAFFIC, "--json", *outputs)
    )
    options, peak = found["options"], found["peakTokensPerSecond"]
    assert peak == pytest.approx(30 * 60, rel=0.03) and len(options) + len(found["leftOut"]) == 16
    assert [each["costPerHour"] for each in options] == sorted(each["costPerHour"] for each in options)
    for each in options:
        needed = peak * (1 + found["error"]["upperQuartile"]) / each["tokensPerSecond"]
        assert each["replicas"] in (math.ceil(0.999 * needed), math.ceil(1.001 * needed))
        assert (
            each["costPerHour"]
            == each["replicas"] * each["tensorParallelSize"] * {"h100": 3, "l40s": 1}[each["gpu"]]
        )
    reasons = {(e["gpu"], e["tensorParallelSize"], e["precision"]): e["reason"] for e in found["leftOut"]}
    assert (
        "weights need 61" in reasons["l40s", 1, "bfloat16"]
        and "maxModelLen" in reasons["h100", 1, "bfloat16"]
    )
    assert "lone request" in reasons["l40s", 8, "bfloat16"]

    (winner,) = read_bundle(tmp_path / "winner.yaml").deployments
    specs = [winner.spec, *map(parse_spec, map(winner.spec.fields_under, winner.spec.tuning.alternatives))]
    assert len(specs) == 4 and winner.spec.replicas == options[0]["replicas"]
    for spec, option in zip(specs, options, strict=False):
        flags = runtime_of(spec).arguments(spec, None, [])
        assert ("--quantization=fp8" in flags) == (option["precision"] == "fp8")
        assert spec.resources.gpus == spec.engine.tensor_parallel_size == option["tensorParallelSize"]
        assert spec.engine.knobs == option["knobs"]
    page = (tmp_path / "plan.html").read_text()
    assert page.count("<svg") == 2 and "qwen&lt;b&gt;" in page and "<script" not in page


def test_an_estimated_profile_is_planned_with_and_scale_multiplies_the_traffic(manifest, tmp_path):
    flags = ("--tensor-parallel-size", 2, "--quantization=fp8", "--kv-cache-dtype", "fp8")
    said = setpoint("profile", tmp_path / "qwen<b>", "--gpu", "h200", *flags, "-o", tmp_path / "p.json")
    assert (
        "2 x h200 in fp8, with a KV cache in fp8" in said and not load_profile(tmp_path / "p.json").measured
    )
    once, often = (
        json.loads(
            setpoint("plan", manifest, "--profile", tmp_path / "p.json", *TRAFFIC, "--scale", scale, "--json")
        )
        for scale in (1, 10)
    )
    assert often["peakTokensPerSecond"] == pytest.approx(10 * once["peakTokensPerSecond"], rel=1e-3)
    assert often["best"]["replicas"] > 5 * once["best"]["replicas"] and once["simulated"] and once["error"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("--gpu", "h100", *TRAFFIC), "such as h100=2.5"),
        (("--gpu", "h100=nan", *TRAFFIC), "such as h100=2.5"),
        (("--gpu", "h100=1", "--gpu", "H100=2", *TRAFFIC), "twice"),
        (("--gpu", "h100=1"), "either --trace"),
        (("--gpu", "h100=1", *TRAFFIC, "--prompt-tokens", "9-3"), "--prompt-tokens must be"),
        (("--gpu", "h100=1", *TRAFFIC, "-o", "plan.pdf"), "must end in"),
        (TRAFFIC, "either --gpu"),
    ],
)
def test_wrong_flags_are_named(manifest, arguments, message):
    assert message in setpoint("plan", manifest, *arguments, code=2)


@pytest.mark.parametrize(
    ("engine", "message"),
    [
        ({"maxModelLen": 131072}, "40,960"),
        ({"dtype": "float32"}, "16 bits"),
        ({"extraArgs": ["--quantization=bitsandbytes"]}, "bitsandbytes isn't modelled"),
        ({"extraArgs": ["--pipeline_parallel_size=2"]}, "--pipeline-parallel-size isn't modelled"),
    ],
)
def test_what_the_estimate_would_ignore_is_refused(manifest, engine, message):
    write_manifest(manifest, model=str(manifest.parent / "qwen<b>"), runtime="vllm", engine=engine)
    assert message in setpoint("plan", manifest, "--gpu", "h100=1", *TRAFFIC, code=2)


def test_the_manifest_is_not_overwritten(manifest):
    before = manifest.read_bytes()
    assert "would overwrite" in setpoint(
        "plan", manifest, "--gpu", "h100=1", *TRAFFIC, "-o", manifest, code=2
    )
    assert manifest.read_bytes() == before


def test_a_gpus_file_is_not_overwritten(manifest, tmp_path):
    (gpu := tmp_path / "l4.yaml").write_text("name: l4")
    assert "would overwrite" in setpoint("plan", manifest, "--gpu", f"{gpu}=1", *TRAFFIC, "-o", gpu, code=2)
    assert gpu.read_text() == "name: l4"


def test_a_profile_from_a_downloaded_config_is_of_the_model_that_is_named(manifest, tmp_path):
    config, flags = tmp_path / "qwen<b>/config.json", ("--gpu", "h100", "-tp", 2, "-q", "fp8")
    setpoint("profile", "Qwen/Qwen3-32B", "--config", config, *flags, "-o", tmp_path / "p.json")
    assert load_profile(tmp_path / "p.json").is_of("Qwen/Qwen3-32B")
    assert "one of the inputs" in setpoint("profile", config, *flags, "-o", config, code=2)


def test_a_winner_keeps_room_to_scale_and_other_selectors_are_pointed_out(manifest, tmp_path):
    fields = {"autoscaling": {"maxReplicas": 200}, "pod": {"nodeSelector": {"pool": "l4"}}}
    write_manifest(manifest, model=str(tmp_path / "qwen<b>"), slo={"timeToFirstToken": "1s"}, **fields)
    said = setpoint("plan", manifest, "--gpu", "h200=3", *TRAFFIC, "-o", tmp_path / "winner.yaml")
    (winner,) = read_bundle(tmp_path / "winner.yaml").deployments
    assert winner.spec.autoscaling.max_replicas == 200 and "nodeSelector" in said


def test_a_winner_that_no_manifest_can_hold_is_still_ranked(manifest, tmp_path):
    outputs = ("-o", tmp_path / "winner.yaml", "-o", tmp_path / "plan.html")
    command = [
        *SETPOINT,
        *map(str, ("plan", manifest, "--gpu", "h200=3", *TRAFFIC, "--scale", 5000, *outputs)),
    ]
    ran = subprocess.run(command, capture_output=True, text=True)
    assert ran.returncode == 2 and "no manifest was written" in ran.stderr
    assert "h200" in ran.stdout and (tmp_path / "plan.html").exists()
