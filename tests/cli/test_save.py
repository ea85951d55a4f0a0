import json
import subprocess

import pytest
import yaml

from setpoint_engine.core.knobs import Knobs
from setpoint_operator.local.store import Saved, Store
from setpoint_operator.manifest import ManifestError, objects_of
from setpoint_operator.manifest.saving import with_patch
from setpoint_operator.status import Status
from setpoint_tuner.state import TunerState
from testkit.manifests import resource
from testkit.processes import SETPOINT

KNOBS = {"maxNumSeqs": 8, "chunkSize": 64}
HEAD = """# café
apiVersion: setpoint.dev/v1alpha1
kind: LLMDeployment
metadata: {name: chat}
spec:
    model: m
"""
TAIL = "\n# keys\n---\nkind: Secret\nmetadata: {name: chat}\n"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
@pytest.mark.parametrize(
    ("before", "after"),
    [
        ("", "    engine:\n      maxNumSeqs: 8\n      chunkSize: 64\n"),
        (
            "    engine:\n        maxNumSeqs:  1  # few\n        dtype: auto # so\n    replicas: 2\n",
            "    engine:\n        maxNumSeqs:  8  # few\n        dtype: auto # so\n        chunkSize: 64\n"
            "    replicas: 2\n",
        ),
        ("    engine: {maxNumSeqs: 1}\n", "    engine: {chunkSize: 64, maxNumSeqs: 8}\n"),
        ("    engine:\n", '    engine: {"chunkSize": 64, "maxNumSeqs": 8}\n'),
        (
            "    pod:\n      annotations:\n        a: |\n          text\n",
            "    pod:\n      annotations:\n        a: |\n          text\n"
            "    engine:\n      maxNumSeqs: 8\n      chunkSize: 64\n",
        ),
    ],
    ids=["absent", "block", "flow", "empty", "after-text"],
)
def test_nothing_else_in_the_file_changes(before, after, newline, encoding):
    def file(lines):
        return (HEAD + lines + TAIL).replace("\n", newline).encode(encoding)

    assert with_patch(file(before), "chat", {"engine": KNOBS}) == file(after)


def test_json_stays_json():
    saved = with_patch(json.dumps(resource(model="m"), indent=2).encode(), "chat", {"engine": KNOBS})
    assert json.loads(saved) == resource(model="m", engine=KNOBS)


def test_a_value_that_an_anchor_shares_is_left_for_a_person():
    shared = HEAD + "    engine: {maxNumSeqs: &n 2}\n    replicas: *n\n"
    with pytest.raises(ManifestError, match="without changing something else"):
        with_patch(shared.encode(), "chat", {"engine": KNOBS})


def test_save_writes_what_was_promoted_to_that_deployment_alone(tmp_path):
    def save(**spec):
        file.write_text(yaml.safe_dump_all([resource("other", model="m"), resource(**spec)]))
        command = [*SETPOINT, "save", file, f"--state-dir={tmp_path}"]
        return subprocess.run(command, capture_output=True, text=True).stderr

    file, promoted = tmp_path / "m.yaml", Knobs(8, 128, 64, 0.85)
    (tmp_path / "chat").mkdir()
    Store(tmp_path).save(Saved("chat", 1, {"model": "m"}, Status(tuning=TunerState(knobs=promoted))))
    assert "tuned for another model" in save(model="another")
    file.chmod(0o640)
    assert "tuning.bounds" in save(model="m", tuning={"bounds": {"maxNumSeqs": {"max": 4}}})
    assert save(replicas=2) == "" and "maxNumSeqs: 8" in file.read_text()
    (overlay := tmp_path / "kustomization.yaml").write_text("patches: [{path: m.yaml}]")
    running = {"model": "m", "engine": {"dtype": "float16"}}
    Store(tmp_path).save(Saved("chat", 1, running, Status(tuning=TunerState(knobs=promoted))))
    assert save(model="m") == ""
    overlay.unlink()
    assert "tuned for another model" in save(model="m")
    Store(tmp_path).save(Saved("chat", 1, {"model": "m"}, Status(tuning=TunerState(knobs=promoted))))
    assert save(model="m") == ""
    assert [each["spec"].get("engine") for each in yaml.safe_load_all(file.read_text())] == [
        None,
        promoted.by_name(),
    ]
    assert file.stat().st_mode & 0o777 == 0o640


START = "apiVersion: setpoint.dev/v1alpha1\nkind: LLMDeployment\nmetadata: {name: chat}\n"


@pytest.mark.parametrize(
    "text",
    [
        f"{START}spec:\n  model: m\n  resources:\n    requests: &all\n      cpu: 2\n    limits: *all\n",
        f"{START}x: &e {{dtype: float16}}\nspec:\n  engine: *e\n  model: é\n",
        f"{START}x: &s {{engine: {{dtype: float16}}}}\nspec:\n  <<: *s\n  model: m",
        f"{START}x: &s {{model: m}}\nspec: *s\n",
        f"{START}spec:\n  pod:\n    tolerations:\n    - key: a\n",
        f"{START}spec: {{model: 'pvc://a/b', replicas: 2, }}\n...\n",
        START,
        f"{START}spec:\n  pod:\n    annotations:\n      a: |\n        no line end",
        f"kind: Secret\n\ufeff---\n{START}spec:\n  model: m\n",
        json.dumps({"kind": "List", "items": [resource("other"), resource(model="m")]}, indent="\t"),
    ],
    ids=[
        "alias-last",
        "alias",
        "merge",
        "spec-alias",
        "patch",
        "flow",
        "no-spec",
        "text-last",
        "joined",
        "list",
    ],
)
def test_any_layout_is_written(text):
    *others, wanted = objects_of(text.encode())
    spec = wanted.get("spec", {})
    wanted["spec"] = spec | {"engine": spec.get("engine", {}) | KNOBS}
    assert objects_of(with_patch(text.encode(), "chat", {"engine": KNOBS})) == [*others, wanted]


@pytest.mark.parametrize(
    "pod", ["", "  pod:\n    env:\n    - {name: A, value: a} # old\n    - name: B\n      value: b\n"]
)
def test_an_alternatives_patch_may_reach_any_section(pod):
    text = f"{START}spec:\n  model: m # kept\n{pod}  resources: {{limits: {{cpu: 2}}}}\n"
    patch = {"model": "q", "pod": {"env": [{"name": "C"}]}, "resources": {"limits": {"nvidia.com/gpu": 2}}}
    (saved,) = objects_of(content := with_patch(text.encode(), "chat", patch))
    assert saved["spec"] == patch | {"resources": {"limits": {"cpu": 2, "nvidia.com/gpu": 2}}}
    assert b"# kept" in content
