"""LoRA adapters that PEFT wrote, against what PEFT makes of them."""

import math
import shutil

import pytest
import torch
import transformers
from peft import PeftModel
from safetensors.torch import load_file, save_file

from setpoint_engine.core.config import Preemption
from setpoint_engine.core.errors import SettingError
from setpoint_engine.core.knobs import Capacity
from setpoint_engine.model.loading.adapters import read_adapter
from testkit.engines.checkpoints import edit_json, greedy_tokens, write_adapter, write_checkpoint
from testkit.engines.serving import make_engine, output_of, run_until_idle, submit

PROMPT = list(range(3, 80, 3))
SETTINGS = [
    {},
    {"r": 16, "lora_alpha": 12, "use_rslora": True, "target_modules": ["q_proj", "v_proj"]},
    {
        "target_modules": ["k_proj", "up_proj", "down_proj"],
        "layers_to_transform": [1],
        "rank_pattern": {"k_proj": 7},
        "alpha_pattern": {r"1\.mlp\.(up|down)_proj": 20},
    },
]
QUERY_A = "base_model.model.model.layers.0.self_attn.q_proj.lora_A.weight"


@pytest.fixture(scope="module")
def adapters(tiny_model, tmp_path_factory):
    """By folder, PEFT's model."""
    folders = [tmp_path_factory.mktemp("adapter") for _ in SETTINGS]
    return {
        str(folder): write_adapter(folder, tiny_model, seed=seed, **SETTINGS[seed])
        for seed, folder in enumerate(folders)
    }


def attach(engine, folder):
    adapter = read_adapter(engine.model, str(folder))
    engine.steps.runner.attach(adapter)
    return adapter.id


def run(engine, adapter_ids, prompt=PROMPT, count=10):
    generations = [submit(engine, prompt=prompt, max_tokens=count)[0] for _ in adapter_ids]
    for generation, adapter_id in zip(generations, adapter_ids, strict=True):
        generation.request.adapter = adapter_id
    return generations, run_until_idle(engine)


@pytest.mark.parametrize(
    "settings",
    [
        {"kernels": "cpu"},
        {"kernels": "cpu", "chunk": 5, "block_size": 2, "max_blocks": 56, "preemption": Preemption.SWAP},
        {"kernels": "reference", "threads": 1},
        {"kernels": "triton", "capacity": Capacity(4), "seqs": 4, "max_model_len": 32},
    ],
    ids=["cpu", "chunked-and-preempted", "reference", "triton"],
)
def test_three_in_one_batch_beside_the_base_model_give_pefts_tokens(tiny_model, adapters, settings):
    engine, count = make_engine(tiny_model, **settings), 2 if settings["kernels"] == "triton" else 10
    allowed = engine.steps.scheduler.kv.pool.limit
    engine.steps.runner.resize(10_000)  # room for adapters, beside a pool that may be made tiny
    generations, steps = run(engine, [0, *(attach(engine, each) for each in adapters)], count=count)
    references = [transformers.AutoModelForCausalLM.from_pretrained(tiny_model), *adapters.values()]
    expected = [greedy_tokens(each, PROMPT, count) for each in references]
    assert list(map(output_of, generations)) == expected and len(set(map(tuple, expected))) == 4
    assert max(step.decodes for step in steps) == 4
    assert any(step.preemptions for step in steps) == (allowed == 56)


@pytest.mark.parametrize(
    ("family", "overrides", "targets"),
    [
        ("phi3", {"pad_token_id": 0}, "all-linear"),
        ("gemma3", {"head_dim": 16, "num_hidden_layers": 6}, ["q_proj", "gate_proj"]),
        ("granitemoe", {}, ["q_proj", "o_proj"]),
    ],
)
def test_other_families_take_them_too(tmp_path, family, overrides, targets):
    base = write_checkpoint(tmp_path / "base", family, **overrides)
    reference, engine = write_adapter(tmp_path / "adapter", base, target_modules=targets), make_engine(base)
    (plain, adapted), _ = run(engine, [0, attach(engine, tmp_path / "adapter")])
    assert output_of(plain) != output_of(adapted) == greedy_tokens(reference, PROMPT, 10)


def test_a_prefix_is_shared_only_within_one_reading_of_one_adapter(tiny_model, adapters):
    engine, (first, second, _) = make_engine(tiny_model, block_size=4), adapters
    one, other, again = (attach(engine, folder) for folder in (first, second, first))
    hits = [run(engine, [each])[0][0].request.cached_tokens for each in (0, one, other, again, one, 0)]
    assert hits == [0, 0, 0, 0, 24, 24]


def test_they_come_and_go_between_steps_and_take_their_memory_from_the_pool(tiny_model, adapters):
    engine, (first, second, _) = make_engine(tiny_model, max_blocks=60), adapters
    runner, kept = engine.steps.runner, attach(engine, second)
    with_one = runner.resize(60)
    (generation,) = submit(engine, prompt=PROMPT, max_tokens=10)
    generation.request.adapter = kept
    engine.steps.turn()
    passing = attach(engine, first)
    assert runner.resize(60) < with_one < 60
    with pytest.raises(SettingError, match="only half of the KV cache's"):
        for _ in range(10):
            attach(engine, first)
    full = runner.resize(60)
    engine.steps.turn()
    runner.detach(passing)
    assert runner.resize(60) > full >= 30
    run_until_idle(engine)
    assert output_of(generation) == greedy_tokens(adapters[second], PROMPT, 10)


@pytest.mark.parametrize(
    "changes",
    [
        {"target_modules": ["q_proj", "down_proj"]},
        {"target_modules": r".*\.1\..*_proj"},
        {"target_modules": ["q_proj", "up_proj"], "layers_to_transform": 0},
        {"exclude_modules": ["v_proj", "up_proj"]},
    ],
    ids=str,
)
@pytest.mark.filterwarnings("ignore:.*unexpected adapter keys")
def test_only_the_modules_that_its_config_targets_are_applied(tiny_model, adapters, tmp_path, changes):
    (source, whole), engine = next(iter(adapters.items())), make_engine(tiny_model)
    edit_json((folder := shutil.copytree(source, tmp_path / "adapter")) / "adapter_config.json", **changes)
    reference = PeftModel.from_pretrained(
        transformers.AutoModelForCausalLM.from_pretrained(tiny_model), folder
    )
    (generation,), _ = run(engine, [attach(engine, folder)])
    assert output_of(generation) == greedy_tokens(reference, PROMPT, 10) != greedy_tokens(whole, PROMPT, 10)


def test_embeddings_that_were_saved_unchanged_are_passed_over(tiny_model, adapters, tmp_path):
    reference, engine = next(iter(adapters.values())), make_engine(tiny_model)
    reference.save_pretrained(tmp_path, save_embedding_layers=True)
    saved = load_file(tmp_path / "adapter_model.safetensors")
    name = next(each for each in saved if "embed_tokens" in each)
    (generation,), _ = run(engine, [attach(engine, tmp_path)])
    assert output_of(generation) == greedy_tokens(reference, PROMPT, 10)
    with_tensor(name, saved[name] + 0.01)(tmp_path)
    with pytest.raises(SettingError, match=r"embed_tokens\.weight, but only"):
        attach(engine, tmp_path)


def configured(**changes):
    return lambda folder: edit_json(folder / "adapter_config.json", **changes)


def with_tensor(name, tensor):
    def damage(folder):
        file = folder / "adapter_model.safetensors"
        tensors = {key: each.clone() for key, each in load_file(file).items()} | {name: tensor}
        save_file({key: each for key, each in tensors.items() if each is not None}, file)

    return damage


@pytest.fixture(scope="module")
def model(tiny_model):
    return make_engine(tiny_model).model


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (shutil.rmtree, "is not a folder"),
        (lambda f: (f / "adapter_config.json").unlink(), "has no adapter_config.json"),
        (lambda f: (f / "adapter_config.json").write_text("{"), "is not valid JSON"),
        (lambda f: (f / "adapter_model.safetensors").write_text("pointer"), "is damaged"),
        (lambda f: (f / "adapter_model.safetensors").rename(f / "adapter_model.bin"), "pickled"),
        (lambda f: save_file({}, f / "adapter_model.safetensors"), "has no LoRA weights"),
        (configured(peft_type="IA3"), "peft_type: 'IA3' is not supported"),
        (configured(use_dora=True), "use_dora: True is not supported"),
        (configured(init_lora_weights="pissa"), "'pissa' is not supported"),
        (configured(alora_invocation_tokens=[3]), "alora_invocation_tokens"),
        (configured(r=0), "r: Input should be greater than 0"),
        (configured(r=8), r"rank 8 need floats of \[8, 100\]"),
        (configured(rank_pattern={"(": 2}), "can't be read"),
        (with_tensor(QUERY_A, None), "has no lora_A for model.layers.0.self_attn.q_proj"),
        (with_tensor(QUERY_A, torch.ones(4, 64)), "trained on another model"),
        (with_tensor(QUERY_A, torch.full((4, 48), math.nan)), "NaN or infinite"),
        (with_tensor(QUERY_A.replace(".0.", ".2."), torch.ones(4, 48)), "layers.2.*this model's 2 layers"),
        (with_tensor("base_model.model.lm_head.weight", torch.ones(1)), "lm_head.weight, but only"),
    ],
)
def test_a_bad_one_is_refused_with_its_cause(model, adapters, tmp_path, damage, message):
    damage(folder := shutil.copytree(next(iter(adapters)), tmp_path / "adapter"))
    with pytest.raises(SettingError, match=f"adapter '{folder}'.*{message}"):
        read_adapter(model, str(folder))
