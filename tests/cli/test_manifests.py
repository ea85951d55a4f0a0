import json
import shutil
import subprocess

import yaml

from testkit.manifests import resource, write_manifest
from testkit.processes import ROOT, SETPOINT, kill_tree


def setpoint(*arguments, **options):
    return subprocess.run([*SETPOINT, *arguments], capture_output=True, text=True, **options)


def test_validate_gives_a_verdict_on_every_file(tmp_path):
    wrong = write_manifest(tmp_path / "wrong.yaml", model="m", replica=2)
    piped = yaml.safe_dump_all([resource("one", model="m"), resource("two", model="m")])
    result = setpoint("validate", wrong, "-", tmp_path / "absent.yaml", input=piped)
    assert (result.returncode, result.stdout) == (2, "-: one is valid\n-: two is valid\n")
    first, second = result.stderr.splitlines()
    assert "did you mean replicas?" in first and "absent.yaml: No such file" in second
    assert setpoint("validate", *(ROOT / "examples").glob("*.yaml")).returncode == 0


def test_render_prints_the_objects_and_no_key():
    text = setpoint("render", ROOT / "examples/shared.yaml", "-n", "team", check=True).stdout
    objects = list(yaml.safe_load_all(text))
    assert {each["metadata"]["namespace"] for each in objects} == {"team"}
    assert [each["spec"]["replicas"] for each in objects if each["kind"] == "Deployment"] == [1, 2]
    assert {value for each in objects if each["kind"] == "Secret" for value in each["data"].values()} == {""}


def test_status_watch_prints_each_change(tmp_path):
    state = tmp_path / "chat/state.json"
    state.parent.mkdir()
    shutil.copy(ROOT / "tests/fixtures/state-v1.json", state)
    command = [*SETPOINT, "status", "--watch", "--json", "--state-dir", tmp_path]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as watching:
        try:
            model = json.loads(watching.stdout.readline())["spec"]["model"]
            (tmp_path / "next").write_text(state.read_text().replace(model, "another"))
            (tmp_path / "next").replace(state)
            assert json.loads(watching.stdout.readline())["spec"]["model"] == "another"
        finally:
            kill_tree(watching)
