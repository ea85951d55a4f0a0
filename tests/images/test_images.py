"""`make check-images`: the chart and an example, with every pod running from its built image."""

import json
import os
from pathlib import Path

import psutil
import pytest
import yaml

from scripts.build_images import IMAGES, buildah
from testkit.cluster.chart import installed
from testkit.cluster.containers import BuiltImage
from testkit.engines.serving import Http
from testkit.load import crowd
from testkit.processes import REAL_MODEL, ROOT

NAME = "poor-start"


@pytest.fixture(scope="module")
def images():
    def unpack(name):
        config = json.loads(buildah("inspect", "--type=image", name))["OCIv1"]["config"]
        variables = dict(each.split("=", 1) for each in config["Env"])
        return BuiltImage(Path(buildah("mount", buildah("from", "--pull-never", name))), variables)

    yield {name: unpack(name) for name in IMAGES.values()}
    buildah("rm", "--all")


@pytest.fixture(scope="module")
def cluster(images, tmp_path_factory):
    names = f"--set=image={IMAGES['control']},engineImage={IMAGES['engine']}"
    with installed(tmp_path_factory.mktemp("cluster"), names, images=images) as cluster:
        example = yaml.safe_load((ROOT / f"examples/{NAME}.yaml").read_text())
        to_reach_the_hub = (name for name in os.environ if name.startswith(("HF_HUB_", "HF_ENDPOINT")))
        example["spec"]["pod"] = {
            "env": [{"name": name, "value": os.environ[name]} for name in to_reach_the_hub]
        }
        cluster.apply(example)
        cluster.condition(NAME, "Ready")
        yield cluster


def test_they_hold_this_checkout_and_no_stale_layer(images):
    sources = {Path(*path.relative_to(ROOT).parts[1:]): path for path in ROOT.glob("*/setpoint_*/**/*.py")}
    for image in images.values():
        (site,) = (each.parent for each in image.root.glob("usr/local/lib/python*/*-packages/setpoint_cli"))
        assert [
            name for name, path in sources.items() if (site / name).read_bytes() != path.read_bytes()
        ] == []


def test_each_pod_is_pid_1_of_a_read_only_root_and_not_root(cluster):
    pods = cluster.node.live("")
    assert sorted(pod.container["name"] for pod in pods) == ["engine", "gateway", "operator"]
    for pod in pods:
        process = pod.main_process
        status = dict(
            line.split(":", 1) for line in Path(f"/proc/{process.pid}/status").read_text().splitlines()
        )
        mounts = [line.split() for line in Path(f"/proc/{process.pid}/mounts").read_text().splitlines()]
        assert status["NSpid"].split()[-1] == "1" and int(status["CapEff"], 16) == 0
        assert set(process.uids()) == {65532}
        assert [options.split(",")[0] for _, path, _, options, *_ in mounts if path == "/"] == ["ro"]


def test_a_completion_comes_through_them_from_the_native_kernels(cluster):
    question = [{"role": "user", "content": "What is the capital of France?"}]
    answer = Http(cluster.gateway_url(NAME)).openai.chat.completions.create(
        model=REAL_MODEL, messages=question, temperature=0, max_tokens=20
    )
    assert "Paris" in answer.choices[0].message.content
    (engine,) = cluster.node.live(f"{NAME}-engine")
    assert "Kernels: cpu" in engine.log


def test_the_operator_searches_and_promotes(cluster):
    def results():
        return [each["result"] for each in cluster.status(NAME)["tuning"]["trials"]]

    with crowd(cluster.gateway_url(NAME)) as traffic:
        cluster.until(lambda: "Promoted" in results(), "a promotion")
    assert [each.error for each in traffic.samples if each.error] == []


def test_each_ends_cleanly_on_sigterm(cluster):
    """PID 1 gets no signal that it has no handler for."""
    pods = cluster.node.live("")
    started = [each for pod in pods for each in psutil.Process(pod.process.pid).children(recursive=True)]
    cluster.kubectl("delete", "llm", NAME)
    cluster.helm("uninstall")
    cluster.until(lambda: not any(each.is_running() for each in started), "the pods to stop")
    assert [(pod.restarts, pod.process.wait()) for pod in pods] == [(0, 0)] * 3
