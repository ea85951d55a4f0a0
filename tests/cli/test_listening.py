"""Ports, and processes that outlive or lose to another."""

import json
import signal
import socket
import subprocess
import sys
from types import SimpleNamespace

import pytest

from setpoint_cli.support import IN_A_POD, CommandError, bind, port_may_be_taken
from setpoint_engine.core.wire import SUPERVISED_VARIABLE
from setpoint_operator.local import child as child_module
from setpoint_operator.local.child import Child
from testkit.engines.gateways import tenant
from testkit.engines.serving import Http
from testkit.manifests import write_manifest
from testkit.processes import SETPOINT, eventually, free_port, kill_tree, running, status_of, wait_for


@pytest.mark.parametrize(("is_in_a_pod", "family"), [(True, socket.AF_INET6), (False, socket.AF_INET)])
def test_in_a_pod_every_address_means_both_families(monkeypatch, is_in_a_pod, family):
    monkeypatch.setenv(IN_A_POD, "fd00::1") if is_in_a_pod else monkeypatch.delenv(IN_A_POD, raising=False)
    with bind("0.0.0.0", 0) as bound:  # it never listens
        assert bound.family == family
        assert family == socket.AF_INET or not bound.getsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY)


def test_the_second_to_listen_on_a_port_says_so():
    port = free_port()
    with bind("127.0.0.1", port) as winner, bind("127.0.0.1", port) as loser:
        winner.listen()
        with pytest.raises(CommandError, match="can't listen"), port_may_be_taken("127.0.0.1", port):
            loser.listen()


def test_of_two_ups_on_one_port_one_exits_and_the_other_serves(tmp_path):
    manifest, port = write_manifest(tmp_path / "m.yaml", model="m", replicas=0), free_port()
    commands = (
        [*SETPOINT, "up", manifest, f"--port={port}", f"--state-dir={tmp_path / name}"] for name in "ab"
    )
    ups = [
        subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE) for command in commands
    ]
    try:
        (loser,) = wait_for(lambda: [each for each in ups if each.poll() is not None], "one to give up")
        assert loser.returncode == 2 and b"can't listen" in loser.stderr.read()
    finally:
        for each in ups:
            kill_tree(each)


def test_an_orphan_leaves_though_a_request_is_open(tmp_path):
    (config := tmp_path / "gateway.json").write_text(
        json.dumps({"waking": {"hold_seconds": 600, "model": "m"}})
    )
    code = "import setpoint_cli.main as m, setpoint_engine.supervision as s; s.ORPHAN_SECONDS = 0.5; m.main()"
    command, env = [sys.executable, "-c", code], {SUPERVISED_VARIABLE: "1"}
    with running("gateway", "--config", config, command=command, env=env, stdin=subprocess.PIPE) as gateway:
        held = Http(gateway.url).send("POST", "/v1/completions", {})
        wait_for(lambda: Http(gateway.url).metric("setpoint_gateway_open_requests"), "the request")
        gateway.process.stdin.close()
        assert gateway.process.wait(60) == -signal.SIGKILL
        held.close()


async def test_an_engine_that_freezes_while_it_loads_is_replaced(tmp_path, session, monkeypatch):
    clock = SimpleNamespace(now=0)
    monkeypatch.setattr(
        child_module, "time", SimpleNamespace(monotonic=lambda: clock.now, time=lambda: clock.now)
    )
    engine = Child("engine", lambda _: ["sleep", "600"], tmp_path / "log", "127.0.0.1", None)
    engine.keep_running({})
    try:
        for clock.now in (1, 30):
            await engine.probe(session)
        assert engine.is_alive
        for clock.now in (100, 200):
            await engine.probe(session)
        await eventually(lambda: not engine.is_alive, "it to be killed")
        engine.keep_running({})
        assert engine.is_alive
    finally:
        engine.close()


def test_a_gateways_own_port_for_metrics_is_open_and_serves_through_a_drain(tmp_path):
    settings = {"waking": {"hold_seconds": 600, "model": "m"}, "tenants": [tenant("a").model_dump()]}
    (config := tmp_path / "gateway.json").write_text(json.dumps(settings))
    port = free_port()
    with running("gateway", "--config", config, "--metrics-port", port) as gateway:
        scraped = Http(f"http://127.0.0.1:{port}")
        held = Http(gateway.url).send("POST", "/v1/completions", {}, token="sk-a")
        wait_for(lambda: scraped.metric("setpoint_gateway_open_requests"), "the request")
        gateway.process.terminate()
        wait_for(lambda: not status_of(f"{gateway.url}/health"), "the drain")
        assert 'tenant="a"' in scraped.call("GET", "/metrics").text
        assert scraped.call("GET", "/v1/models").status == 404
        held.close()
