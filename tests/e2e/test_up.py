import json
import signal
import subprocess

import psutil
import pytest

from setpoint_operator.local.store import Store
from testkit.engines.serving import Http
from testkit.load import POOR_START, crowd
from testkit.manifests import secret, tenant, write_manifest
from testkit.processes import REAL_MODEL, ROOT, SETPOINT, running, wait_for
from tests.support import s3


def status(folder, *flags):
    return subprocess.check_output([*SETPOINT, "status", "--state-dir", folder, *flags], text=True)


def children(up):
    """Its gateway and engines. A search worker may be there too."""
    return [
        child for child in psutil.Process(up.process.pid).children() if "setpoint_cli" in command_of(child)
    ]


def command_of(process):
    try:
        return process.cmdline()
    except psutil.NoSuchProcess:
        return []


def are_gone(processes):
    def is_gone(process):
        try:
            return process.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    return all(map(is_gone, processes))


@pytest.mark.real_model
def test_the_first_example_answers_with_the_real_model(tmp_path):
    with running("up", ROOT / "examples/chat.yaml", "--state-dir", tmp_path) as up:
        question = [{"role": "user", "content": "What is the capital of France?"}]
        stream = Http(up.url).openai.chat.completions.create(
            model=REAL_MODEL, messages=question, temperature=0, max_tokens=20, stream=True
        )
        assert "Paris" in "".join(chunk.choices[0].delta.content or "" for chunk in stream)


@pytest.mark.slow
def test_it_serves_tunes_stops_and_resumes(small_model, tmp_path):
    manifest, store = write_manifest(tmp_path / "chat.yaml", model=small_model, **POOR_START), Store(tmp_path)
    with running("up", manifest, "--state-dir", tmp_path) as up:
        processes = children(up)
        with crowd(up.url) as traffic:
            # A search gives way to all else on the machine, so beside other tests it takes minutes.
            wait_for(lambda: "Promoted" in up.log, lambda: f"a promotion:\n{up.log}", seconds=900, every=0.5)
        assert [sample.error for sample in traffic.samples if sample.error] == []
        assert children(up) == processes and len(processes) == 2

        shown = json.loads(status(tmp_path, "--json"))["status"]
        assert (shown["url"], shown["readyReplicas"], shown["conditions"][0]["status"]) == (up.url, 1, "True")
        assert shown["tuning"]["knobs"]["maxNumSeqs"] > 1 and shown["tokensPerSecond"] > 0
        processes = psutil.Process(up.process.pid).children()
        up.process.send_signal(signal.SIGINT)
        assert up.process.wait(60) == 0
        wait_for(lambda: are_gone(processes), "its children to exit")
        assert "Traceback" not in up.log

    assert "`setpoint up` isn't running" in (view := status(tmp_path)) and "Promoted" in view
    promoted = store.load("chat").status.tuning.knobs
    (log,) = tmp_path.glob("chat/engine-*.log")
    log.unlink()
    with running("up", manifest, "--state-dir", tmp_path):
        assert f"Knobs: {promoted}" in log.read_text().partition("Serving on")[0]


@pytest.mark.slow
def test_it_follows_edits_restarts_a_dead_engine_and_dies_with_its_children(tiny_model, tmp_path):
    manifest, store = write_manifest(tmp_path / "chat.yaml", model=tiny_model), Store(tmp_path)

    def condition(kind):
        return store.load("chat").status.condition(kind)

    with running("up", manifest, "--state-dir", tmp_path) as up:
        http = Http(up.url)
        wait_for(lambda: "Ready at" in up.log, "it to be ready")
        manifest.write_text("spec: [")
        wait_for(lambda: "Keeping the last good manifest" in up.log, "the bad edit to be reported")
        write_manifest(manifest, model="/no/such/model")
        wait_for(lambda: condition("Stalled").status == "True", "the bad model to be reported")
        assert "is not a folder" in condition("Ready").message and http.complete().status == 200

        write_manifest(manifest, model=tiny_model, engine={"maxNumSeqs": 5})
        wait_for(lambda: condition("Ready").status == "True" and len(children(up)) == 2, "it to recover")
        assert store.load("chat").status.tuning.knobs.max_num_seqs == 5
        (engine,) = (child for child in children(up) if "serve" in child.cmdline())
        engine.kill()
        wait_for(lambda: http.complete().status == 200, "a new engine", every=0.5)
        wait_for(lambda: store.load("chat").status.engine_restarts == 1, "the restart to be counted")
        assert "it was killed" in store.load("chat").status.incidents[-1].cause

        processes = children(up)
        up.process.kill()
        wait_for(lambda: are_gone(processes), "its children to exit")


def test_a_wrong_model_ends_it_with_one_message(tmp_path):
    manifest = write_manifest(tmp_path / "chat.yaml", model="/no/such/model")
    with running("up", manifest, "--state-dir", tmp_path, ready=False) as up:
        assert up.process.wait(120) == 2
        assert up.log.splitlines()[-1].startswith("error: model '/no/such/model' is not a folder")
        assert "Traceback" not in up.log


@pytest.mark.slow
def test_tenants_and_scaling_to_zero_with_a_model_from_s3(tiny_model, tmp_path):
    manifest, store = tmp_path / "chat.yaml", Store(tmp_path)

    def write(key):
        write_manifest(
            manifest,
            beside=[secret("search-key", token=key), secret("aws", **s3.CREDENTIALS)],
            model=s3.URL,
            source={"s3": {"endpoint": bucket.endpoint, "credentialsSecretName": "aws"}},
            tenants=[tenant("search"), tenant("evals")],
            autoscaling={
                "minReplicas": 0,
                "maxReplicas": 1,
                "scaleDownAfter": "1s",
                "scaleToZeroAfter": "3s",
            },
        )

    def ask(key):
        return (
            Http(up.url).call("POST", "/v1/completions", {"prompt": "Hi", "max_tokens": 2}, token=key).status
        )

    def is_asleep():
        return (
            store.load("chat").status.condition("Ready").reason == "ScaledToZero" and len(children(up)) == 1
        )

    with s3.bucket(tiny_model) as bucket:
        write("first-key")
        with running("up", manifest, "--state-dir", tmp_path) as up:
            wait_for(lambda: "Ready at" in up.log and is_asleep(), lambda: up.log, seconds=180)
            assert (ask(None), ask("first-key")) == (401, 200)
            assert "evals: Secret evals-key is missing" in " ".join(status(tmp_path).split())
            write("second-key")
            wait_for(lambda: ask("first-key") == 401, "the old key to stop working", every=0.5)
            assert ask("second-key") == 200 and "first-key" not in up.log + status(tmp_path, "--json")
    assert bucket.downloads.count("model.safetensors") == 1
    assert {
        (tmp_path / "chat" / name).stat().st_mode & 0o777 for name in ("admin-token", "gateway.json")
    } == {0o600}
