import errno
import json
import os
import re
import shutil

import pytest
from hypothesis import HealthCheck, example, given, settings

from setpoint_cli.views.status import show
from setpoint_operator.local.store import StateError, Store
from testkit.processes import ROOT
from tests.support.damage import misfilled, spliced

RELEASED = ROOT / "tests/fixtures/state-v1.json"
SAMPLES = [path.read_bytes() for path in sorted(RELEASED.parent.glob("state-*.json"))]


@pytest.fixture
def path(tmp_path):
    (tmp_path / "chat").mkdir()
    return shutil.copy(RELEASED, tmp_path / "chat/state.json")


@pytest.mark.parametrize("sample", sorted(RELEASED.parent.glob("state-*.json")), ids=lambda path: path.name)
def test_state_from_a_released_version_opens_whole(path, tmp_path, sample):
    store = Store(tmp_path)
    shutil.copy(sample, path)
    store.save(store.load("chat"))
    opened, stored = (json.loads(each.read_text()) for each in (path, sample))
    new, old = (each["resource"]["status"]["tuning"] for each in (opened, stored))
    if trial := old.pop("trial", None):
        voided = new["trials"].pop()
        assert (voided["result"], voided["against"]) == ("Voided", trial["baseline"]["knobs"])
        assert all(voided.get(name) == trial.get(name) for name in ("number", "knobs", "prediction"))
        old |= {"phase": "Observing", "message": "Setpoint was upgraded."}
    assert opened == stored


@pytest.mark.parametrize(
    "damage",
    [b"", b"{", b"[]", b"\xff\x00", RELEASED.read_bytes().replace(b"resource", b"x")],
    ids=range(5),
)
def test_damaged_state_is_set_aside_not_overwritten(path, tmp_path, damage, caplog):
    path.write_bytes(damage)
    assert Store(tmp_path).load_or_set_aside("chat") is None
    assert [each.read_bytes() for each in path.parent.glob("state.damaged-*")] == [damage]
    assert "is damaged" in caplog.text


@settings(max_examples=500, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(content=spliced(SAMPLES) | misfilled(SAMPLES))
@example(content=re.sub(rb'"started": "[^"]*"', b'"started": 1e300', SAMPLES[0]))
@example(content=re.sub(rb'"model": "[^"]*"', b'"model": 7', SAMPLES[0]))
@example(content=re.sub(rb'"message": "[^"]*"', rb'"message": "\\ud800"', SAMPLES[0]))
def test_any_state_is_either_refused_in_words_or_can_be_shown_and_saved(path, tmp_path, content):
    store = Store(tmp_path)
    path.write_bytes(content)
    try:
        saved = store.load("chat").stopped()
    except StateError as error:
        assert re.search("is damaged|newer Setpoint", str(error))
    else:
        show(saved.as_resource())
        store.save(saved)
        assert store.load("chat").generation == saved.generation


def test_a_save_that_fails_leaves_the_last_state_whole(path, tmp_path, monkeypatch):
    def no_space(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    store = Store(tmp_path)
    monkeypatch.setattr(os, "fsync", no_space)
    with pytest.raises(OSError, match="No space"):
        store.save(store.load("chat").stopped())
    assert (path.read_bytes(), list(path.parent.iterdir())) == (RELEASED.read_bytes(), [path])


def test_a_trial_that_was_interrupted_is_voided_not_blamed(path, tmp_path):
    shutil.copy(RELEASED.with_stem("state-v1-mid-trial"), path)
    tuning = Store(tmp_path).load("chat").stopped().status.tuning
    assert (tuning.trial, tuning.trials[-1].result, tuning.phase) == (None, "Voided", "Waiting")


def test_state_from_a_newer_version_is_left_alone(path, tmp_path):
    path.write_text('{"formatVersion": 2}')
    with pytest.raises(StateError, match="newer Setpoint"):
        Store(tmp_path).load_or_set_aside("chat")
    assert path.exists()


def test_one_up_at_a_time_for_each_name(tmp_path):
    store = Store(tmp_path)
    with store.claim("chat"), store.claim("other"):
        assert store.is_running("chat")
        with pytest.raises(StateError, match="another `setpoint up`"), store.claim("chat"):
            pass
    assert not store.is_running("chat")
