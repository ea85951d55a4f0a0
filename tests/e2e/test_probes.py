"""`setpoint probe` on real engines, under `setpoint up` and on a real control plane."""

import json
import signal
import time

import pytest

from testkit.engines.serving import Http
from testkit.processes import wait_for
from testkit.sites import NAME, OnCluster, site

SLO = {"latency": "2s"}
BRIEFLY = ("--minutes", 0.1, "--json")


def use(where):
    for length in range(20, 50):
        assert Http(where.url).complete(prompt=[5] * length, max_tokens=40, ignore_eos=True).status == 200


def probes(where):
    return where.status().tuning.probes


def until_it_measures(where):
    wait_for(lambda: probes(where) and "Slice" in probes(where).message, where.logs, seconds=300, every=0.5)


@pytest.mark.slow
def test_under_up_users_come_first_and_the_winner_is_saved_and_rolled_out(tiny_model, tmp_path):
    alternatives = [
        {"name": "missing", "model": "/no/such/model"},
        {"name": "free", "engine": {"maxModelLen": 256}, "pricePerHour": 0.001},
    ]
    tuning = {"mode": "Disabled", "alternatives": alternatives}
    with site("local", tmp_path) as where:
        where.apply({"model": tiny_model, "slo": SLO, "pricePerHour": 1, "tuning": tuning})
        where.wait_until_ready()
        refused = where.run("probe")
        assert refused.returncode == 1 and "too little traffic to copy" in refused.stderr
        assert "run `setpoint probe` first" in where.run("save", where.manifest, "--cheapest").stderr

        use(where)
        time.sleep(3)  # an idle replica is lent, and a busy one's probe gets an engine of its own
        engines, probing = where.engine_processes(), where.start("probe")
        until_it_measures(where)
        assert Http(where.url).complete().status == 200
        assert "changes no figure" in probing.communicate()[1] and probing.returncode == 1

        done = where.run("probe", *BRIEFLY)
        assert done.returncode == 0, done.stderr
        free, spec, missing = json.loads(done.stdout)["results"]
        assert [each["name"] for each in (free, spec, missing)] == ["free", "spec", "missing"]
        assert all(
            each["heldAt"] < each.get("missedAt", float("inf")) and each["knobs"] for each in (free, spec)
        )
        assert "is not a folder" in missing["problem"] and "missing: " in where.run("status").stdout
        wait_for(lambda: where.engine_processes() == engines, "the extra engine to stop")
        assert where.run("report", "-o", tmp_path / "report.html").returncode == 0
        assert "Setting, cheapest first" in (tmp_path / "report.html").read_text()

        assert "maxModelLen=256" in where.run("save", where.manifest, "--alternative=free").stdout
        wait_for(
            lambda: Http(where.url).complete(prompt=[5] * 300).status == 400,
            "the alternative to be rolled out",
            seconds=300,
            every=1,
        )
    assert "`setpoint up` isn't running" in where.run("probe").stderr


@pytest.mark.cluster
@pytest.mark.xdist_group("cluster")
def test_on_a_cluster_its_pod_goes_however_it_ends(cluster, own_node, tiny_model):
    def is_clear():
        selector = f"setpoint.dev/deployment={NAME},app.kubernetes.io/component=probe"
        left = cluster.kubectl(
            "get", "deploy,pods,configmaps,networkpolicies", "-o=name", "-l", selector
        ).stdout
        return not left and "setpoint.dev/probe" not in cluster.resource(NAME)["metadata"].get(
            "annotations", {}
        )

    where, alternatives = OnCluster(cluster), [{"name": "short", "engine": {"maxModelLen": 256}}]
    where.apply(
        {"model": tiny_model, "slo": SLO, "tuning": {"mode": "Disabled", "alternatives": alternatives}}
    )
    where.wait_until_ready()
    use(where)
    done = where.run("probe", *BRIEFLY)
    assert done.returncode == 0, done.stderr
    assert {each["name"] for each in json.loads(done.stdout)["results"] if "heldAt" in each} == {
        "spec",
        "short",
    }
    cluster.until(is_clear, "the probe's objects to go")

    probing = where.start("probe")
    until_it_measures(where)
    probing.send_signal(signal.SIGINT)
    probing.communicate()
    cluster.until(lambda: "no longer asked for" in probes(where).message, "the probe to be withdrawn")

    probing = where.start("probe", *BRIEFLY)
    cluster.until(lambda: cluster.pods(NAME, "probe"), "an extra pod")
    cluster.kill_operator()
    assert "the operator stopped" in probing.communicate()[1] and probing.returncode == 1
    cluster.until(is_clear, "the next operator to remove the probe's objects")
    assert (
        probes(where).measurement.number == 1 and "ProbeMeasured" in cluster.kubectl("get", "events").stdout
    )
    cluster.kubectl("delete", "llm", NAME)
