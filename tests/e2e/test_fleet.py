"""Tenants and scaling to zero, under `setpoint up`."""

import json

import psutil
import pytest
import yaml

from setpoint_operator.local.store import Store
from testkit.engines.serving import Http
from testkit.manifests import resource
from testkit.processes import running, wait_for

BODY = {"prompt": "Hello", "max_tokens": 4, "ignore_eos": True}
TENANTS = [
    {"name": "search", "keySecretRef": {"name": "keys", "key": "search"}},
    {"name": "orphan", "keySecretRef": {"name": "absent", "key": "token"}},
]


def write(path, key, **spec):
    secret = {
        "apiVersion": "v1",
        "kind": "Secret",
        "metadata": {"name": "keys"},
        "stringData": {"search": key},
    }
    path.write_text(yaml.safe_dump_all([resource(**spec), secret]))
    return path


def ask(url, key):
    return Http(url).call("POST", "/v1/completions", BODY, token=key).status


def engines_of(up):
    return [child for child in psutil.Process(up.process.pid).children() if is_engine(child)]


def is_engine(process):
    try:
        return "serve" in process.cmdline()
    except psutil.NoSuchProcess:
        return False


@pytest.mark.slow
def test_tenants_come_live_and_stay_in_force_across_a_sleep(tiny_model, tmp_path):
    manifest, state = write(tmp_path / "chat.yaml", "sk-first", model=tiny_model), tmp_path / "state"

    def engine_urls():
        return json.loads((state / "chat" / "gateway.json").read_text())["engines"]

    def status():
        return Store(state).load("chat").status

    with running("up", manifest, "--state-dir", state) as up:
        first_engines = engines_of(up)
        assert ask(up.url, None) == 200

        write(manifest, "sk-first", model=tiny_model, tenants=TENANTS)
        wait_for(lambda: ask(*engine_urls(), None) == 401, "the engine to close", every=0.5)
        assert [ask(up.url, key) for key in ("sk-first", "sk-wrong", None)] == [200, 401, 401]
        wait_for(
            lambda: "Secret absent is missing" in status().model_dump_json(), "status to name the Secret"
        )

        write(manifest, "sk-second", model=tiny_model, tenants=TENANTS)
        wait_for(lambda: ask(up.url, "sk-second") == 200, "the new key", every=0.5)
        assert ask(up.url, "sk-first") == 401 and engines_of(up) == first_engines

        sleepy = {"minReplicas": 0, "maxReplicas": 1, "scaleToZeroAfter": "5s"}
        write(manifest, "sk-second", model=tiny_model, tenants=TENANTS, autoscaling=sleepy)
        wait_for(lambda: not engines_of(up), lambda: f"the engine to stop:\n{up.log}", seconds=120, every=0.5)
        assert ask(up.url, None) == 401 and status().autoscaling.replicas == 0
        assert ask(up.url, "sk-second") == 200
        assert ask(*engine_urls(), None) == 401

        kept = up.log + "".join(path.read_text("latin-1") for path in state.rglob("*") if path.is_file())
        assert "sk-first" not in kept and "sk-second" not in kept
