import json
import shutil

import pytest

from setpoint_operator.local.store import StateError, Store
from tests.support.processes import ROOT

RELEASED = ROOT / "tests/fixtures/state-v1.json"


@pytest.fixture
def path(tmp_path):
    (tmp_path / "chat").mkdir()
    return shutil.copy(RELEASED, tmp_path / "chat/state.json")


@pytest.mark.parametrize("sample", sorted(RELEASED.parent.glob("state-*.json")), ids=lambda path: path.name)
def test_state_from_a_released_version_opens_whole(path, tmp_path, sample):
    store = Store(tmp_path)
    shutil.copy(sample, path)
    store.save(store.load("chat"))
    assert json.loads(path.read_text()) == json.loads(sample.read_text())


@pytest.mark.parametrize(
    "damage",
    [b"", b"{", b"[]", b"\xff\x00", RELEASED.read_bytes().replace(b"maxNumSeqs", b"x")],
    ids=range(5),
)
def test_damaged_state_is_set_aside_not_overwritten(path, tmp_path, damage, caplog):
    path.write_bytes(damage)
    assert Store(tmp_path).load_or_set_aside("chat") is None
    assert [each.read_bytes() for each in path.parent.glob("state.damaged-*")] == [damage]
    assert "is damaged" in caplog.text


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
