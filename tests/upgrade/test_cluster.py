import json
from contextlib import ExitStack
from pathlib import Path

import pytest

from testkit.cluster.chart import installed
from testkit.cluster.containers import Installation
from testkit.engines.serving import Http
from testkit.load import crowd
from testkit.manifests import resource
from tests.upgrade.conftest import AS_RELEASED, KEY, RELEASE, SECRETS, results

NAMES = ("tuned", "trying")
OLD, OLD_ENGINE = "setpoint:released", "setpoint-engine:released"


@pytest.fixture
def cluster(tmp_path):
    images = dict.fromkeys((OLD, OLD_ENGINE), Installation(AS_RELEASED))
    names, chart = f"--set=image={OLD},engineImage={OLD_ENGINE}", RELEASE / "source/charts/setpoint"
    with installed(tmp_path, names, chart=chart, images=images) as cluster:
        yield cluster


def service(cluster, name):
    """What the Service would do: a ready gateway that hasn't been told to stop."""

    def url():
        pods = [pod for pod in cluster.node.live(f"{name}-gateway") if pod.is_ready and not pod.is_stopping]
        return f"http://{pods[0].address if pods else '127.0.0.1'}:{8000 if pods else 1}"

    return url


@pytest.mark.timeout(1200)
def test_an_upgrade_under_load_loses_nothing_and_rolls_no_engine(cluster, spec):
    def tuning(name):
        return cluster.status(name)["tuning"]

    def engines():
        return {pod.name: pod.process.pid for name in NAMES for pod in cluster.node.live(f"{name}-engine")}

    def old_pods():
        return [pod.name for pod in cluster.node.live("") if pod.container["image"] == OLD]

    def load(name, **shape):
        return crowd(service(cluster, name), key=KEY, **shape)

    cluster.apply(*SECRETS, *(resource(name, **spec) for name in NAMES))
    for name in NAMES:
        cluster.condition(name, "Ready")
    for pod in cluster.node.live(""):
        assert str(RELEASE) in Path(f"/proc/{pod.process.pid}/cmdline").read_text()

    with ExitStack() as stack:
        traffic = [stack.enter_context(load("tuned", clients=8))]
        cluster.until(lambda: "Promoted" in results(tuning("tuned")), "a promotion")
        # A trickle keeps the trial open for as long as the upgrade takes to begin.
        traffic.append(stack.enter_context(load("trying", clients=None, rate=0.2)))
        with load("trying") as burst:
            trial = cluster.until(lambda: tuning("trying").get("trial"), "a trial")
            cluster.node.pods[cluster.leader()].main_process.suspend()
        before, started = {name: tuning(name) for name in NAMES}, engines()
        assert before["trying"]["trial"]["number"] == trial["number"]
        cluster.node.pods[cluster.leader()].main_process.resume()

        cluster.helm("upgrade", "--reuse-values", "--set=engineImage=setpoint-engine:test")
        cluster.until(lambda: not old_pods(), "the old operator and gateways to go")
        for name in NAMES:
            cluster.condition(name, "Ready")
        with load("trying") as second_burst:  # the new operator tunes the old engine
            cluster.until(lambda: "Promoted" in results(tuning("trying")), "a promotion")

    assert engines() == started
    assert [
        each.error for flow in (*traffic, burst, second_burst) for each in flow.samples if each.error
    ] == []
    for name in NAMES:
        after, kept = tuning(name), before[name]["trials"]
        print(name, [(each["result"], each["reason"]) for each in after["trials"]])
        assert after["trials"][: len(kept)] == kept
        assert [each["number"] for each in after["trials"]] == list(range(1, len(after["trials"]) + 1))
        assert (
            after["knobs"] == [each for each in after["trials"] if each["result"] == "Promoted"][-1]["knobs"]
        )
        cluster.until(lambda name=name: stored_knobs(cluster, name) == tuning(name)["knobs"], "the ConfigMap")
        assert Http(service(cluster, name)()).complete().status == 401
    assert tuning("trying")["trials"][trial["number"] - 1]["knobs"] == trial["knobs"]


def stored_knobs(cluster, name):
    return json.loads(cluster.get("configmaps", f"{name}-knobs")["data"]["knobs.json"])
