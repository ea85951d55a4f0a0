"""What we can't compute as Transformers does is refused at start, by name."""

import math
import shutil
import subprocess
import sys

import pytest
import torch

from setpoint_engine.core.errors import SettingError
from setpoint_engine.model.loading.checkpoint import Checkpoint
from setpoint_engine.model.loading.description import describe
from setpoint_engine.model.loading.model import check_model
from testkit.engines.checkpoints import edit_config, edit_json, editing_tensors
from testkit.engines.serving import make_engine
from testkit.processes import SETPOINT

ROPE = {"rope_type": "default", "rope_theta": 10000.0}


@pytest.fixture
def folder(tiny_model, tmp_path):
    return shutil.copytree(tiny_model, tmp_path / "model")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "gpt2"}, "'gpt2' is not supported; these are: gemma3, .*llama, .*`runtime: vllm`"),
        ({"hidden_size": 64}, r"is \[272, 48\], but config.json implies \[272, 64\]"),
        ({"hidden_size": "wide"}, "can't read config.json: .*hidden_size"),
        ({"num_hidden_layers": 3}, "has no tensor model.layers.2"),
        ({"num_hidden_layers": 1}, r"no use for: model.layers.1\..* and 8 more.*num_hidden_layers \(1\)"),
        ({"attention_bias": True}, "has no tensor model.layers.0.self_attn.q_proj.bias"),
        (
            {"rope_scaling": {"type": "dynamic", "factor": 2.0}},
            "'dynamic' is not .*'default', 'linear', 'llama3' or 'yarn'.*`runtime: vllm`",
        ),
        ({"rope_scaling": {"type": "linear"}}, "can't read config.json: .*factor"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor: 0.5 is not supported"),
        ({"model_type": "qwen3", "rope_parameters": {"full_attention": ROPE}}, "rope_parameters"),
        (
            {"quantization_config": {"quant_method": "bitsandbytes"}},
            "'bitsandbytes' is not .*`runtime: vllm`",
        ),
        ({"quantization_config": {"quant_method": "gptq", "bits": 3}}, "bits: 3 is not supported"),
        ({"quantization_config": {"quant_method": "awq", "version": "gemv"}}, "version: 'gemv' is not"),
        ({"model_type": "mixtral", "num_experts_per_tok": 9}, "must be at most the 8 experts"),
        (
            {"model_type": "mixtral", "sliding_window": 8, "layer_types": ["full_attention"] * 2},
            "on every layer",
        ),
        (
            {"model_type": "gemma3_text", "rope_parameters": None, "final_logit_softcapping": 30.0},
            "softcapping",
        ),
        ({"hidden_act": "gelu"}, "hidden_act: 'gelu' is not supported"),
        ({"mlp_bias": True}, "mlp_bias: True is not supported"),
        ({"is_causal": False}, "is_causal: False is not supported"),
        ({"attention_chunk_size": 8}, "attention_chunk_size: 8 is not supported"),
        ({"per_layer_config": {"1": {"rms_norm_eps": 0.1}}}, "per_layer_config"),
        ({"layer_types": ["full_attention", "linear_attention"]}, "layer_types.1: 'linear_attention'"),
        ({"layer_types": ["full_attention", "sliding_attention"]}, "sliding_window is unset"),
        ({"sliding_window": 8}, "a Llama has no sliding_window.* at most 8"),
        ({"transformers_weights": "other.safetensors"}, "transformers_weights is not supported"),
    ],
)
def test_a_wrong_config_names_its_field(folder, changes, message):
    edit_config(folder, **changes)
    with pytest.raises(SettingError, match=message):
        make_engine(folder)


@pytest.mark.parametrize(
    ("name", "tensor", "message"),
    [
        ("model.layers.0.self_attn.q_proj.bias", torch.ones(48), "no use for: .*q_proj.bias"),
        ("model.layers.0.self_attn.o_proj.bias", torch.ones(48), "no use for: .*o_proj.bias"),
        ("model.layers.0.self_attn.q_norm.weight", torch.ones(12), "no use for: .*q_norm.weight"),
        ("model.layers.0.mlp.up_proj.lora_A.weight", torch.ones(2, 48), "no use for: .*lora_A"),
        ("lm_head.bias", torch.ones(272), "no use for: lm_head.bias"),
        ("lm_head.weight", torch.ones(272, 48, dtype=torch.int8), "lm_head.weight is I8"),
    ],
)
def test_a_tensor_that_would_go_unused_or_misread_is_named(folder, name, tensor, message):
    with editing_tensors(folder) as tensors:
        tensors[name] = tensor
    with pytest.raises(SettingError, match=message):
        make_engine(folder)


def leave_only_an_index(folder):
    (folder / "model.safetensors").unlink()
    edit_json(folder / "model.safetensors.index.json", weight_map=[])


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda f: (f / "config.json").write_text("{"), "config.json is not valid JSON"),
        (lambda f: edit_json(f / "adapter_config.json", peft_type="LORA"), "adapter_config.json.*merge it"),
        (lambda f: (f / "tokenizer.json").unlink(), "has no tokenizer.json"),
        (lambda f: edit_json(f / "tokenizer.json", model=3), "can't read its tokenizer"),
        (lambda f: edit_json(f / "tokenizer_config.json", bos_token={}), "tokenizer_config.json.*bos_token"),
        (lambda f: edit_json(f / "tokenizer_config.json", sanitize_control_tokens=True), "sanitize_control"),
        (lambda f: edit_json(f / "tokenizer_config.json", tokenizer_class="ByT5Tokenizer"), "ByT5Tokenizer"),
        (lambda f: (f / "model.safetensors").rename(f / "pytorch_model.bin"), "pickled weights aren't read"),
        (lambda f: (f / "model.safetensors").write_bytes(b"version https://git-lfs"), "is damaged"),
        (lambda f: edit_json(f / "generation_config.json", top_k="all"), "generation_config.json: top_k"),
        (lambda f: (f / "chat_template.jinja").write_bytes(b"caf\xe9"), "must be saved as UTF-8"),
        (lambda f: (f / "chat_template.jinja").write_text("{% if %}"), "chat template is broken"),
        (leave_only_an_index, "must be a JSON object"),
        (shutil.rmtree, "is not a folder"),
    ],
)
def test_a_wrong_file_is_named(folder, damage, message):
    damage(folder)
    with pytest.raises(SettingError, match=message):
        make_engine(folder)


def test_what_is_left_to_the_request_or_never_run_gets_a_warning(folder, caplog):
    edit_json(folder / "generation_config.json", suppress_tokens=[5], num_beams=1, min_length=0)
    edit_config(folder, auto_map={"AutoConfig": "theirs.Config"})
    (folder / "theirs.py").write_text("raise SystemExit")
    make_engine(folder)
    assert "generation_config.json sets suppress_tokens, which" in caplog.text
    assert "config.json has an auto_map" in caplog.text


@pytest.mark.parametrize(
    "settings",
    [{"kernels": "cpu"}, {"kernels": "reference"}, {"quantization": "int8"}, {"quantization": "int4"}],
)
@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("model.layers.0.mlp.down_proj.weight", math.inf),
        ("model.layers.1.self_attn.k_proj.weight", math.nan),
        ("lm_head.weight", math.nan),
    ],
)
def test_one_weight_that_is_not_finite_stops_the_start(folder, name, value, settings):
    with editing_tensors(folder) as tensors:
        tensors[name].view(-1)[7] = value
    with pytest.raises(SettingError, match="NaN or infinite"):
        make_engine(folder, **settings)


def test_weights_that_overflow_float16_are_told_what_to_use(folder):
    with editing_tensors(folder) as tensors:
        tensors["model.norm.weight"] *= 1e6
    with pytest.raises(SettingError, match="try --dtype bfloat16"):
        make_engine(folder, dtype="float16")
    make_engine(folder, dtype="bfloat16")


def test_serve_exits_on_nan_weights_with_one_message(folder):
    with editing_tensors(folder) as tensors:
        tensors["model.norm.weight"].fill_(math.nan)
    result = subprocess.run([*SETPOINT, "serve", folder, "--port", "0"], capture_output=True, text=True)
    assert result.returncode == 2
    assert "NaN or infinite" in result.stderr.splitlines()[-1] and "Traceback" not in result.stderr


def test_a_child_reads_the_same_and_keeps_transformers_out_of_the_engine(folder, monkeypatch):
    expected = describe(Checkpoint(str(folder)))
    monkeypatch.delitem(sys.modules, "transformers")
    assert describe(Checkpoint(str(folder))) == expected
    assert "transformers" not in sys.modules


def test_a_model_can_be_checked_without_being_loaded(folder):
    check_model(Checkpoint(str(folder)), max_model_len=None, ranks=2)
    with pytest.raises(SettingError, match="must be one of 1, 2, 4"):
        check_model(Checkpoint(str(folder)), max_model_len=None, ranks=3)
    edit_config(folder, num_hidden_layers=3)
    with pytest.raises(SettingError, match="has no tensor"):
        check_model(Checkpoint(str(folder)), max_model_len=None, ranks=1)
    (folder / "model.safetensors").unlink()
    with pytest.raises(SettingError, match="pickled weights aren't read"):
        check_model(Checkpoint(str(folder)), max_model_len=None, ranks=1)
