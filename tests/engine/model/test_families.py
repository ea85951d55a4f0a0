import shutil

import pytest
import torch
import transformers

from setpoint_engine.core.errors import SettingError
from setpoint_engine.kernels.library import KernelsUnavailableError
from setpoint_engine.model import loading
from tests.support.checkpoints import edit_config, write_checkpoint
from tests.support.engines import generate, make_engine, run_until_idle, submit

LLAMA3_ROPE = {"rope_type": "llama3", "rope_theta": 5000.0, "factor": 8.0, "low_freq_factor": 1.0}
LLAMA3_ROPE |= {"high_freq_factor": 4.0, "original_max_position_embeddings": 64}
FAMILIES = {
    "llama2": ("llama", {"num_key_value_heads": 4, "shard_size": "40KB"}),
    "llama3": ("llama", {"rope_parameters": LLAMA3_ROPE, "tie_word_embeddings": True}),
    "llama-linear-biased": (
        "llama",
        {"rope_parameters": {"rope_type": "linear", "factor": 2.0}, "attention_bias": True},
    ),
    "mistral": ("mistral", {"sliding_window": 9, "head_dim": 16}),
    "qwen2": ("qwen2", {"use_sliding_window": True, "sliding_window": 9, "max_window_layers": 1}),
    "qwen3": ("qwen3", {"head_dim": 32}),
}
PROMPT = list(range(3, 200, 3))


def prompt_logprobs(engine):
    (generation,) = submit(engine, prompt=PROMPT, max_tokens=1, echo=True, logprobs=0)
    run_until_idle(engine)
    return torch.tensor([token.logprob for token in generation.sampler.prompt_scores[1:]])


@pytest.mark.parametrize("kernels", ["cpu", "reference"])
@pytest.mark.parametrize("name", FAMILIES)
def test_each_family_matches_transformers(name, kernels, tmp_path):
    family, overrides = FAMILIES[name]
    reference = transformers.AutoModelForCausalLM.from_pretrained(
        write_checkpoint(tmp_path, family, **overrides)
    )
    engine, ids = make_engine(tmp_path, kernels=kernels, chunk=13), torch.tensor([PROMPT])

    with torch.no_grad():
        expected = reference(ids).logits[0, :-1].log_softmax(-1).gather(1, ids[0, 1:, None])[:, 0]
    torch.testing.assert_close(prompt_logprobs(engine), expected, atol=2e-4, rtol=0)
    tokens = reference.generate(ids, max_new_tokens=12, do_sample=False)[0, len(PROMPT) :].tolist()
    assert generate(engine, [{"prompt": PROMPT, "max_tokens": len(tokens)}])[0] == [tokens]


def test_a_config_from_transformers_4_means_the_same(tmp_path):
    expected = prompt_logprobs(make_engine(write_checkpoint(tmp_path, rope_parameters=LLAMA3_ROPE)))
    scaling = {key: value for key, value in LLAMA3_ROPE.items() if key != "rope_theta"}
    edit_config(tmp_path, rope_parameters=None, rope_scaling=scaling, rope_theta=5000.0)
    assert torch.equal(prompt_logprobs(make_engine(tmp_path)), expected)


@pytest.fixture
def folder(tiny_model, tmp_path):
    return shutil.copytree(tiny_model, tmp_path / "model")


def test_files_saved_on_windows_load_the_same(tiny_model, folder):
    for path in folder.glob("*.json"):
        path.write_text(path.read_text(), encoding="utf-8-sig", newline="\r\n")
    assert torch.equal(prompt_logprobs(make_engine(folder)), prompt_logprobs(make_engine(tiny_model)))


def test_a_template_may_mark_generated_text(folder):
    (folder / "chat_template.jinja").write_text(
        "a {%- generation %}{{ messages[0].content }}{% endgeneration -%} c"
    )
    assert make_engine(folder).model.chat_template.render([{"content": "b"}], {}) == "abc"


def test_without_native_kernels_it_runs_anyway_and_says_so(tiny_model, monkeypatch, caplog):
    def unavailable():
        raise KernelsUnavailableError("no compiler")

    monkeypatch.setattr(loading, "load_library", unavailable)
    assert make_engine(tiny_model).model.decoder.description == "reference"
    assert "several times slower" in caplog.text
    with pytest.raises(SettingError, match="--kernels cpu: no compiler"):
        make_engine(tiny_model, kernels="cpu")
