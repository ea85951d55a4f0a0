"""The check before a rollout, as far as it goes with no vLLM."""

import json

import pytest

from setpoint_vllm.check import CheckError, check


def model_of(folder, architecture, weights="model.safetensors"):
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps({"architectures": [architecture]}))
    (folder / weights).touch()
    return str(folder)


def test_files_that_are_missing_are_named_unless_a_flag_says_where_else_they_are(tmp_path):
    bare = model_of(tmp_path / "bare", "LlamaForCausalLM", "README.md")
    for model, cause in (
        ("/no/such", "is not a folder"),
        (str(tmp_path), "no config.json"),
        (bare, "no weights"),
    ):
        with pytest.raises(CheckError, match=cause):
            check(model, None, [])
    assert check(bare, None, ["--load_format=dummy"]) is None
