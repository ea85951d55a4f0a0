import json
import os
import subprocess

from testkit.engines.serving import Http
from testkit.load import crowd
from testkit.manifests import write_manifest
from testkit.processes import SETPOINT, running, wait_for
from tests.upgrade.conftest import AS_RELEASED, KEY, RELEASE, SECRETS, results

OLD_SETPOINT = [RELEASE / "site/bin/setpoint"]


def run(command, *arguments):
    env = os.environ | (AS_RELEASED if command == OLD_SETPOINT else {})
    return subprocess.check_output([*command, *arguments], env=env, text=True)


def test_a_state_folder_a_trace_and_a_profile_from_the_release_open_whole(spec, tmp_path):
    def tuning():
        return json.loads((tmp_path / "chat/state.json").read_text())["resource"]["status"]["tuning"]

    def until(probe, what):
        return wait_for(probe, lambda: f"{what}: {tuning()}\n{up.log}", seconds=240)

    manifest, trace, profile = (tmp_path / name for name in ("chat.yaml", "trace.jsonl", "profile.json"))
    arguments = ("up", write_manifest(manifest, beside=SECRETS, **spec), "--state-dir", tmp_path)
    with running(*arguments, command=OLD_SETPOINT, env=AS_RELEASED) as up:
        with crowd(up.url, key=KEY):
            until(lambda: "Promoted" in results(tuning()), "a promotion")
        run(OLD_SETPOINT, "export", "--state-dir", tmp_path, "-o", trace)
        up.process.terminate()
        up.process.wait()
    before = tuning()

    with running(*arguments) as up:
        assert Http(up.url).call("POST", "/v1/completions", {"prompt": "Hi"}, token=KEY).status == 200
        assert (tuning()["knobs"], tuning()["trials"]) == (before["knobs"], before["trials"])
        (engine,) = json.loads((tmp_path / "chat/gateway.json").read_text())["engines"]
        token = (tmp_path / "chat/admin-token").read_text()
        assert Http(engine).call("GET", "/admin/knobs", token=token).json == before["knobs"]

    run(OLD_SETPOINT, "profile", spec["model"], "-o", profile, "--seconds=10")
    write_manifest(manifest, model=spec["model"], slo={"timeToFirstToken": "1s"})
    then, now = (
        json.loads(run(command, "plan", manifest, "--trace", trace, "--profile", profile, "--json"))
        for command in (OLD_SETPOINT, SETPOINT)
    )
    assert now["requests"] == then["requests"] == len(trace.read_text().splitlines())
    assert now["start"]["knobs"] == then["start"]["knobs"]
    assert 0.8 < now["start"]["tokensPerSecond"] / then["start"]["tokensPerSecond"] < 1.25
