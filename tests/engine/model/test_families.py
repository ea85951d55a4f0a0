import functools
import shutil

import pytest
import torch
import transformers

from setpoint_engine.core.config import Preemption
from setpoint_engine.core.errors import SettingError
from setpoint_engine.core.knobs import Capacity
from setpoint_engine.kernels.library import KernelsUnavailableError
from setpoint_engine.model.loading import model as loading
from setpoint_engine.server.step_loop import Results
from testkit.engines.checkpoints import edit_config, greedy_tokens, write_checkpoint
from testkit.engines.serving import generate, make_engine, output_of, run_until_idle, submit

LLAMA3_ROPE = {"rope_type": "llama3", "rope_theta": 5000.0, "factor": 8.0, "low_freq_factor": 1.0}
LLAMA3_ROPE |= {"high_freq_factor": 4.0, "original_max_position_embeddings": 64}
YARN = {"rope_type": "yarn", "rope_theta": 500.0, "factor": 4.0, "original_max_position_embeddings": 256}
TUNED_YARN = {"beta_fast": 8, "beta_slow": 2, "truncate": False, "mscale": 2.0, "mscale_all_dim": 0.5}
EXPERTS = {"num_local_experts": 5, "num_experts_per_tok": 2}
QWEN_EXPERTS = {"num_experts": 6, "num_experts_per_tok": 3, "moe_intermediate_size": 20}
MULTIPLIERS = {"embedding_multiplier": 3.0, "attention_multiplier": 0.1, "residual_multiplier": 0.4}
MULTIPLIERS |= {"logits_scaling": 2.0}
GEMMA = {"head_dim": 16, "query_pre_attn_scalar": 40, "sliding_window": 5}
GEMMA |= {"layer_types": ["sliding_attention", "full_attention"]}
GEMMA |= {"rope_scaling": {"rope_type": "linear", "factor": 8.0}}
LONGROPE = {"rope_type": "longrope", "short_factor": [1, 1.5, 2], "long_factor": [2, 5, 9]}
PHI_MINI = {"rope_parameters": LONGROPE | {"partial_rotary_factor": 0.5}, "pad_token_id": 0}
PHI_MINI |= {"original_max_position_embeddings": 128, "tie_word_embeddings": True}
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
    "qwen2-yarn": ("qwen2", {"rope_parameters": YARN}),
    "llama-yarn-tuned": ("llama", {"rope_parameters": YARN | TUNED_YARN}),
    "qwen3-moe": ("qwen3_moe", QWEN_EXPERTS | {"norm_topk_prob": True, "mlp_only_layers": [0]}),
    "qwen3-moe-stacked": ("qwen3_moe", QWEN_EXPERTS | {"original_names": False, "decoder_sparse_step": 2}),
    "mixtral": ("mixtral", EXPERTS | {"sliding_window": 9}),
    "mixtral-stacked": ("mixtral", EXPERTS | {"original_names": False}),
    "granite": ("granite", MULTIPLIERS | {"attention_bias": True}),
    "granite-moe": ("granitemoe", MULTIPLIERS | EXPERTS | {"tie_word_embeddings": True}),
    "gemma3-text": ("gemma3_text", GEMMA),
    "gemma3": ("gemma3", GEMMA),
    "phi3": ("phi3", {"sliding_window": 9, "pad_token_id": 0}),
    "phi4-mini": ("phi3", PHI_MINI),
}
# The interpreter is slow, so it gets each family once.
INTERPRETED = ["llama3", "mistral", "qwen2-yarn", "qwen3", "qwen3-moe", "mixtral", "granite", "granite-moe"]
INTERPRETED += ["gemma3-text", "phi4-mini"]
PROMPT = list(range(3, 200, 3))


def prompt_logprobs(engine, prompt=PROMPT):
    (generation,) = submit(engine, prompt=prompt, max_tokens=1, echo=True, logprobs=0)
    run_until_idle(engine)
    return torch.tensor([token.logprob for token in generation.sampler.prompt_scores[1:]])


def assert_scores_match(engine, reference, prompt):
    ids = torch.tensor([prompt])
    with torch.no_grad():
        expected = reference(ids).logits[0, :-1].log_softmax(-1).gather(1, ids[0, 1:, None])[:, 0]
    torch.testing.assert_close(prompt_logprobs(engine, prompt), expected, atol=2e-4, rtol=0)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    @functools.cache
    def save(name):
        family, overrides = FAMILIES[name]
        folder = write_checkpoint(tmp_path_factory.mktemp(name), family, **overrides)
        return folder, transformers.AutoModelForCausalLM.from_pretrained(folder)

    return save


@pytest.mark.parametrize(
    ("kernels", "preemption"), [("cpu", Preemption.SWAP), ("reference", Preemption.RECOMPUTE)]
)
@pytest.mark.parametrize("name", FAMILIES)
def test_each_family_matches_transformers_batched_chunked_and_preempted(saved, name, kernels, preemption):
    folder, reference = saved(name)
    engine = make_engine(
        folder, kernels=kernels, threads=1, chunk=13, block_size=2, max_blocks=40, preemption=preemption
    )
    assert_scores_match(engine, reference, PROMPT)

    prompts = [PROMPT[:30], *([token] * 4 for token in range(5, 13))]
    tokens, steps = generate(engine, [{"prompt": prompt, "max_tokens": 12} for prompt in prompts])
    assert tokens == [greedy_tokens(reference, prompt, 12) for prompt in prompts]
    assert any(step.preemptions for step in steps)


@pytest.mark.parametrize("name", INTERPRETED)
@pytest.mark.slow
def test_so_it_does_on_triton(saved, name):
    folder, reference = saved(name)
    small = {"capacity": Capacity(2), "seqs": 2, "max_model_len": 16, "block_size": 4, "max_blocks": 4}
    engine, prompts = make_engine(folder, kernels="triton", chunk=8, **small), [PROMPT[:11], PROMPT[20:24]]
    generations = [submit(engine, prompt=each, max_tokens=2, logprobs=0)[0] for each in prompts]
    assert any(step.preemptions for step in run_until_idle(engine))
    assert list(map(output_of, generations)) == [greedy_tokens(reference, prompt, 2) for prompt in prompts]
    assert_scores_match(engine, reference, PROMPT[30:42])


@pytest.mark.parametrize("kernels", ["cpu", "reference", "triton"])
def test_longrope_changes_factors_when_a_sequence_grows_long(tmp_path, kernels):
    write_checkpoint(
        tmp_path, "phi3", **PHI_MINI | {"original_max_position_embeddings": 10, "num_hidden_layers": 1}
    )
    reference = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    small = {"capacity": Capacity(4), "seqs": 4, "max_model_len": 20, "block_size": 4, "threads": 1}
    engine, prompts = (
        make_engine(tmp_path, kernels=kernels, **small),
        [PROMPT[:length] for length in (6, 9, 11)],
    )
    generations = [submit(engine, prompt=prompt, max_tokens=4, logprobs=0)[0] for prompt in prompts]
    deltas = [delta for results in iter(engine.steps.turn, Results()) for delta in results.deltas]
    for generation in generations:
        tokens, own = (
            generation.request.tokens,
            [each for each in deltas if each.request_id == generation.request.id],
        )
        for end, delta in zip(range(len(tokens) - 4, len(tokens)), own, strict=True):
            with torch.no_grad():  # all of it afresh, so that its factors are those of its length
                best = reference(torch.tensor([tokens[:end]])).logits[0, -1].log_softmax(-1).max(-1)
            assert (delta.token.id, delta.token.logprob) == (
                best.indices,
                pytest.approx(float(best.values), abs=2e-4),
            )


def test_yarn_lengthens_the_context(tmp_path):
    write_checkpoint(tmp_path, "qwen3", max_position_embeddings=256, rope_parameters=YARN)
    assert make_engine(tmp_path).model.max_model_len == 1024


@pytest.mark.parametrize(("name", "window"), [("mistral", 9), ("qwen2", None), ("gemma3-text", None)])
def test_blocks_behind_a_window_are_given_back_only_if_every_layer_has_one(saved, name, window):
    _, steps = generate(make_engine(saved(name)[0], block_size=4), [{"prompt": [5], "max_tokens": 80}])
    assert max(step.blocks for step in steps) == (3 if window else 20)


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
