import shutil

import pytest

from setpoint_operator.fetch import FetchError, fetch
from tests.support import s3


@pytest.fixture
def bucket(tiny_model, tmp_path, monkeypatch):
    files = shutil.copytree(tiny_model, tmp_path / "bucket")
    (files / "pytorch_model.bin").write_text("never read")
    with s3.bucket(files) as served:
        for name, value in (s3.CREDENTIALS | {"AWS_ENDPOINT_URL": served.endpoint}).items():
            monkeypatch.setenv(name, value)
        served.files = files
        yield served


def contents(folder):
    return {file.name: file.read_bytes() for file in folder.glob("[!.]*") if file.suffix != ".bin"}


def test_only_what_has_changed_is_fetched_again(bucket, tmp_path):
    (bucket.files / "model.safetensors.index.json").write_text("{}")
    fetch(s3.URL, tmp_path / "model")
    assert "pytorch_model.bin" not in bucket.downloads
    bucket.downloads.clear()
    (bucket.files / "config.json").write_text("{}")
    (bucket.files / "model.safetensors.index.json").unlink()
    fetch(f"{s3.URL}/", tmp_path / "model")
    assert bucket.downloads == ["config.json"] and contents(tmp_path / "model") == contents(bucket.files)


def test_a_wrong_folder_or_key_is_named(bucket, tmp_path, monkeypatch):
    with pytest.raises(FetchError, match=r"s3://models/other has no config\.json"):
        fetch("s3://models/other", tmp_path / "model")
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", "wrong")
    with pytest.raises(FetchError, match=r"can't be fetched.*InvalidAccessKeyId"):
        fetch(s3.URL, tmp_path / "model")


def test_all_that_shapes_an_answer_is_fetched_and_no_copy_for_another_program(bucket, tmp_path):
    needed = [
        "1_Pooling/config.json",
        "2_Dense/pytorch_model.bin",
        "modeling_x.py",
        "vocab.txt",
        "spiece.model",
    ]
    others = ["onnx/model.onnx", "original/consolidated.00.pth", "tf_model.h5", ".cache/huggingface/x.lock"]
    others += ["global_step500/optim_states.pt", "awq/model.safetensors"]
    (bucket.files / "modules.json").write_text('[{"path": "2_Dense"}]')
    for name in needed + others:
        (bucket.files / name).parent.mkdir(parents=True, exist_ok=True)
        (bucket.files / name).write_text(name)
    fetch(s3.URL, folder := tmp_path / "model")
    assert [(folder / name).read_text() for name in needed] == needed
    assert not set(others) & set(bucket.downloads)
