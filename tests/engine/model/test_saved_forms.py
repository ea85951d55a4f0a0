"""However a checkpoint was saved, we read it as Transformers does: the same ids, logits and tokens."""

import json
import random

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from setpoint_engine.kernels.interface import FlatBatch, Span
from testkit.engines.checkpoints import (
    TEMPLATE,
    edit_config,
    edit_json,
    editing_tensors,
    llama2_tokenizer,
    write_checkpoint,
)
from testkit.engines.serving import generate, make_engine

FAMILIES = ["llama", "mistral", "qwen2", "qwen3"]
PROMPT = list(range(3, 120, 3))
TEXTS = ["</s>\n", "ab a", " a  b\n", "<s>a</s> ab<end>", "e\u0301 12345 it's 東京", "a <extra> b<pad>", ""]
CHAT = [{"role": "user", "content": "ab </s>"}, {"role": "assistant", "content": " a"}]
EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"
MIXED_LAYERS = ["full_attention", "sliding_attention"]


def assert_agrees_with_transformers(folder, kernels="cpu"):
    engine = make_engine(folder, dtype="float32", kernels=kernels, max_model_len=128)
    model = engine.model

    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    for text in TEXTS:
        for special in (False, True):
            ids = tokenizer.encode(text, add_special_tokens=special)
            assert model.tokenizer.encode(text, add_special_tokens=special) == ids, text
            assert model.tokenizer.decode(ids, skip_special_tokens=special) == tokenizer.decode(ids, special)
    chat = model.chat_template.render(CHAT, {"add_generation_prompt": True})
    expected_chat = tokenizer.apply_chat_template(CHAT, add_generation_prompt=True)["input_ids"]
    assert model.tokenizer.encode(chat, add_special_tokens=False) == expected_chat

    reference = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    prompt, cache = torch.tensor([PROMPT]), torch.zeros(2, *model.shape.block_shape(len(PROMPT)))
    logits = model.decoder.logits(model.decoder.forward(FlatBatch.of([Span(PROMPT, 0, [0])]), cache))
    with torch.no_grad():
        torch.testing.assert_close(logits, reference(prompt).logits[0], atol=5e-4, rtol=0)

    ends = [tokenizer.eos_token_id, *torch.tensor(reference.generation_config.eos_token_id).view(-1).tolist()]
    assert model.eos_token_ids == set(ends)
    tokens = reference.generate(prompt, max_new_tokens=6, do_sample=False, eos_token_id=ends)[0].tolist()
    (ours,), _ = generate(engine, [{"prompt": PROMPT, "max_tokens": 6, "ignore_eos": False}])
    assert PROMPT + ours == tokens


def draw_architecture(draw, family):
    options = {
        "num_key_value_heads": draw.choice([1, 2, 4]),
        "tie_word_embeddings": draw.choice([False, True]),
        "rms_norm_eps": draw.choice([1e-6, 1e-2]),
        "head_dim": draw.choice([12, 16]),
    }
    if family in ("llama", "qwen3"):
        options["attention_bias"] = draw.choice([False, True])
    return options


def vary_config(draw, family, folder):
    llama3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
    ropes = [
        {},
        {"rope_parameters": None},
        {"rope_parameters": None, "rope_theta": 500},
        {"rope_theta": 500.0},
        {"rope_scaling": {"type": "linear", "factor": 2.0}},
        {"rope_parameters": llama3 | {"original_max_position_embeddings": 32}, "rope_theta": 900.0},
        {"rope_parameters": None, "rope_scaling": llama3, "max_position_embeddings": 128},
        {
            "rope_parameters": llama3 | {"original_max_position_embeddings": 256},
            "original_max_position_embeddings": 16,
        },
    ]
    qwen = {"use_sliding_window": True, "sliding_window": 7}
    windows = {
        "llama": [{}, {"sliding_window": 128}],
        "mistral": [{}, {"sliding_window": 7}, {"sliding_window": 7, "layer_types": MIXED_LAYERS[::-1]}],
    }.get(
        family,
        [
            {"sliding_window": 7, "max_window_layers": 0, "layer_types": None},
            qwen | {"max_window_layers": 1, "layer_types": None},
            qwen | {"max_window_layers": 0, "layer_types": MIXED_LAYERS[::-1]},
        ],
    )
    left_out = draw.sample(["rms_norm_eps", "hidden_act", "architectures", "dtype", "bos_token_id"], 2)
    edit_config(folder, **draw.choice(ropes) | draw.choice(windows) | dict.fromkeys(left_out))

    match draw.choice(["as saved", "another EOS", "in config.json"]):
        case "another EOS":
            edit_json(folder / "generation_config.json", eos_token_id=9, repetition_penalty=1.5)
        case "in config.json":
            (folder / "generation_config.json").unlink()
            edit_config(folder, eos_token_id=[8, 9], repetition_penalty=1.5)


def vary_tensors(draw, folder):
    with editing_tensors(folder) as tensors:
        match draw.choice(["as saved", "called tied", "both saved", "only the head"]):
            case "called tied":
                edit_config(folder, tie_word_embeddings=True)
            case "both saved":
                tensors[HEAD] = tensors[EMBEDDING].clone()
            case "only the head":
                tensors[HEAD] = tensors.pop(EMBEDDING)
                edit_config(folder, tie_word_embeddings=True)
        if draw.random() < 0.3:
            tensors["model.layers.0.self_attn.rotary_emb.inv_freq"] = torch.ones(6)
        if draw.random() < 0.3:
            tensors.pop("model.layers.1.self_attn.o_proj.bias", None)
        dtypes = draw.sample([torch.float32, torch.bfloat16, torch.float16, torch.float64], 2)
        tensors |= {name: tensors[name].to(draw.choice(dtypes)) for name in sorted(tensors)}

    single = folder / "model.safetensors"
    match draw.choice(["one file", "shards", "stale shards"]):
        case "shards":
            write_shards(folder, load_file(single))
            single.unlink()
        case "stale shards":
            write_shards(folder, {name: -tensor for name, tensor in load_file(single).items()})


def write_shards(folder, tensors):
    file_of = {name: f"model-{index % 2}.safetensors" for index, name in enumerate(sorted(tensors))}
    for file in set(file_of.values()):
        save_file({name: tensors[name] for name in tensors if file_of[name] == file}, folder / file)
    edit_json(folder / "model.safetensors.index.json", metadata={}, weight_map=file_of)


def vary_tokenizer(draw, family, folder):
    config = folder / "tokenizer_config.json"
    if family in ("llama", "mistral") and draw.random() < 0.6:
        llama2_tokenizer().save(str(folder / "tokenizer.json"))
        edit_json(
            config,
            tokenizer_class=draw.choice(["LlamaTokenizer", "LlamaTokenizerFast", "PreTrainedTokenizerFast"]),
            legacy=draw.choice([False, True, None]),
            add_prefix_space=draw.choice([False, True, None]),
        )
    else:
        classes = ["PreTrainedTokenizerFast", "GPT2Tokenizer", "Qwen2Tokenizer", None]
        edit_json(config, tokenizer_class=draw.choice(classes), add_prefix_space=draw.choice([True, None]))

    extra = {"content": "<extra>", "lstrip": True, "rstrip": True, "special": False}
    edits = [
        (config, {"add_bos_token": False, "add_eos_token": True}),
        (config, {"split_special_tokens": True}),
        (config, {"additional_special_tokens": ["<extra>"], "pad_token": "<pad>"}),
        (config, {"added_tokens_decoder": {"264": extra}}),
        (config, {"eos_token": {"__type": "AddedToken", "content": "<end>"}}),
        (folder / "special_tokens_map.json", {"bos_token": {"content": "<end>"}}),
        (folder / "added_tokens.json", {"<extra>": 264}),
        (folder / "tokenizer.json", {"post_processor": None}),
    ]
    for file, changes in draw.sample(edits, 3):
        edit_json(file, **changes)

    named = [{"name": "tool_use", "template": "no"}, {"name": "default", "template": "b" + TEMPLATE}]
    edit_json(config, chat_template=draw.choice([named, "{{ documents is none }}{{ unk_token }}" + TEMPLATE]))
    if draw.random() < 0.6:
        (folder / "chat_template.jinja").unlink()


@pytest.mark.parametrize("seed", range(32))
def test_any_way_of_saving_gives_transformers_ids_and_logits(seed, tmp_path):
    draw, family = random.Random(seed), FAMILIES[seed % len(FAMILIES)]
    write_checkpoint(tmp_path, family, **draw_architecture(draw, family))
    vary_config(draw, family, tmp_path)
    vary_tensors(draw, tmp_path)
    vary_tokenizer(draw, family, tmp_path)
    assert_agrees_with_transformers(tmp_path, draw.choice(["cpu", "reference"]))


def test_a_saved_head_is_used_though_the_config_calls_it_tied(tmp_path):
    edit_config(write_checkpoint(tmp_path, "qwen2"), tie_word_embeddings=True)
    assert_agrees_with_transformers(tmp_path)


@pytest.mark.parametrize("model_type", ["mistral", "ministral"])
def test_a_mistral_may_mix_full_and_sliding_layers(tmp_path, model_type):
    write_checkpoint(tmp_path, "mistral", sliding_window=7)
    edit_config(tmp_path, model_type=model_type, layer_types=MIXED_LAYERS)
    assert_agrees_with_transformers(tmp_path)


def test_a_llama_2_tokenizer_that_is_not_legacy_adds_no_space_after_a_special_token(tmp_path):
    llama2_tokenizer().save(str(write_checkpoint(tmp_path) / "tokenizer.json"))
    edit_json(tmp_path / "tokenizer_config.json", tokenizer_class="LlamaTokenizer", legacy=False)
    vocabulary = json.loads((tmp_path / "tokenizer.json").read_text())["model"]["vocab"]
    ids = make_engine(tmp_path).model.tokenizer.encode("</s>\n", add_special_tokens=False)
    assert ids == [vocabulary["</s>"], vocabulary["<0x0A>"]]


@pytest.mark.parametrize(("stated", "expected"), [("float16", torch.float16), (None, torch.bfloat16)])
def test_dtype_auto_is_the_configs_or_else_the_tensors(tmp_path, stated, expected):
    with editing_tensors(write_checkpoint(tmp_path)) as tensors:
        tensors |= {name: tensor.bfloat16() for name, tensor in tensors.items()}
    edit_config(tmp_path, dtype=None, torch_dtype=stated)
    assert make_engine(tmp_path).model.dtype == expected
