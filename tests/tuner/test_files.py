import os

from setpoint_tuner.files import write_atomically


def test_a_write_that_another_overtakes_still_ends_whole(tmp_path, monkeypatch):
    path = tmp_path / "plugin.zip"

    def overtake(_descriptor):
        monkeypatch.undo()
        write_atomically(path, "the other's, which is longer")

    monkeypatch.setattr(os, "fsync", overtake)
    write_atomically(path, "ours")

    assert {each.name: each.read_text() for each in tmp_path.iterdir()} == {"plugin.zip": "ours"}


def test_a_file_beside_it_is_left_alone(tmp_path):
    (theirs := tmp_path / "chat.yaml.tmp").write_text("theirs")

    write_atomically(tmp_path / "chat.yaml", "ours")

    assert theirs.read_text() == "theirs"
