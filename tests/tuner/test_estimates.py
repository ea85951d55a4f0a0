"""Profiles from a config.json and a GPU's figures."""

import json
from dataclasses import replace

import pytest

from setpoint_engine.core.config import Hardware
from setpoint_tuner.estimating import EstimateError, Precision
from setpoint_tuner.estimating.architecture import Architecture
from setpoint_tuner.estimating.configs import read_architecture
from setpoint_tuner.estimating.gpus import find_gpu, measured_gpus
from setpoint_tuner.estimating.prior import prior_for
from setpoint_tuner.estimating.profile import estimate, precision_of
from setpoint_tuner.estimating.shard import Shard
from setpoint_tuner.profiles import parse_profile
from setpoint_tuner.twin.cost import Shape
from setpoint_tuner.twin.fitting import Timing, fit
from setpoint_tuner.twin.prior import Prior
from testkit.scenarios.models import CONFIGS, estimated

LLAMA, H100 = Architecture.of(CONFIGS["llama3.1-8b"]), find_gpu("h100")
QWEN_MOE = CONFIGS["qwen3-32b"] | {
    "model_type": "qwen3_moe",
    "hidden_size": 2048,
    "num_hidden_layers": 48,
    "num_attention_heads": 32,
    "num_key_value_heads": 4,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 768,
}


def decode_seconds(profile, batch=1, context=1000):
    return profile.cost.seconds(0, batch, batch, 0, batch * context)


@pytest.mark.parametrize(
    ("config", "published"),
    [
        (CONFIGS["llama3.1-8b"], 16.06e9),
        (CONFIGS["qwen3-32b"], 65.5e9),
        (QWEN_MOE, 61.1e9),
        (CONFIGS["gpt-oss-120b"], 65.2e9),
    ],
)
def test_the_weights_have_the_size_of_the_published_checkpoint(config, published):
    model = Architecture.of(config)
    assert Shard(model, H100, 1, model.checkpoint_precision).weight_bytes == pytest.approx(
        published, rel=0.01
    )


@pytest.mark.parametrize("gpu", measured_gpus())
def test_no_step_beats_the_rated_figures_and_none_is_far_from_them(gpu):
    profile, rated = estimate("m", Shard(LLAMA, find_gpu(gpu))), find_gpu(gpu).rated
    reading = 15e9 / (1e9 * rated.memory_bandwidth)
    computing = 2 * 7e9 * 8192 / (1e12 * rated.teraflops[Precision.BFLOAT16])
    assert reading < decode_seconds(profile) < 2 * reading
    assert computing < profile.cost.seconds(8192, 0, 1, 0, 0) < 2 * computing
    assert parse_profile(profile.model_dump_json().encode()) == profile


def test_fewer_bytes_and_more_gpus_are_faster_and_hold_more():
    shard = Shard(LLAMA, H100)
    plain, *others = (
        estimate("m", replace(shard, **each))
        for each in ({}, {"ranks": 2}, {"weights": Precision.FP8}, {"cache": Precision.FP8})
    )
    knobs = plain.config.capacity.in_full(0.9)
    for other in others:
        assert 0.4 < decode_seconds(other, 64, 4000) / decode_seconds(plain, 64, 4000) < 0.95
        assert other.config.memory.blocks(knobs) > 1.1 * plain.config.memory.blocks(knobs)


def test_a_mixture_reads_only_the_experts_in_use_and_carries_its_own_error():
    mixture, dense = estimate("m", Shard(Architecture.of(QWEN_MOE), H100)), estimate("m", Shard(LLAMA, H100))
    assert decode_seconds(mixture, 64, 100) > 2.5 * decode_seconds(mixture, 1, 100)
    assert mixture.error.median > dense.error.median > 0


def test_windows_are_counted_by_layer():
    assert estimated("gpt-oss-120b-1xh200").config.windowed_share == 0.5
    unused = CONFIGS["qwen3-32b"] | {"sliding_window": 4096, "use_sliding_window": False}
    assert Architecture.of(unused).windowed_layers == 0


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"model_type": "deepseek_v3", "architectures": ["DeepseekV3ForCausalLM"]}, "DeepseekV3ForCausalLM"),
        ([], "no model_type"),
        (CONFIGS["qwen3-32b"] | {"hidden_size": "wide"}, "hidden_size"),
        (CONFIGS["qwen3-32b"] | {"num_hidden_layers": 10**9}, "num_hidden_layers"),
        (QWEN_MOE | {"num_experts_per_tok": None}, "num_experts_per_tok"),
        (CONFIGS["qwen3-32b"] | {"quantization_config": {"quant_method": "awq"}}, "awq"),
        (CONFIGS["qwen3-32b"] | {"num_attention_heads": 14, "num_key_value_heads": 2}, "can't be split"),
        (CONFIGS["llama3.3-70b"] | {"num_hidden_layers": 400}, "GiB on each GPU"),
    ],
)
def test_what_is_not_modelled_is_refused_by_name(config, message, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(EstimateError, match=message):
        model = read_architecture(str(tmp_path))
        estimate("m", Shard(model, H100, 4, precision_of(model, H100)))


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_config_is_read_as_people_save_it_with_the_quantization_beside_it(encoding, tmp_path):
    (tmp_path / "config.json").write_text(
        json.dumps(CONFIGS["llama3.1-8b"], indent=2), encoding, newline="\r\n"
    )
    assert read_architecture(str(tmp_path / "config.json")) == LLAMA
    (tmp_path / "hf_quant_config.json").write_text('{"quantization": {"quant_algo": "FP8"}}')
    assert read_architecture(str(tmp_path)).checkpoint_precision is Precision.FP8


def test_a_gpu_of_rated_figures_borrows_from_the_nearest(tmp_path):
    (path := tmp_path / "l4.yaml").write_text(
        "{name: l4, memoryGiB: 22, memoryGBPerSecond: 300, teraflops: {bfloat16: 121}}"
    )
    small, large = (estimate("m", Shard(LLAMA, find_gpu(each))) for each in (str(path), "L40S"))
    assert small.error.borrowed_from == "l40s"
    assert decode_seconds(small) / decode_seconds(large) == pytest.approx(864 / 300, rel=0.05)
    path.write_text("{name: l4, memoryGiB: 22, teraflops: {bfloat16: 121}}")
    with pytest.raises(EstimateError, match="memoryGBPerSecond: Field required"):
        find_gpu(str(path))
    with pytest.raises(EstimateError, match="no GPU named 'h1000'"):
        find_gpu("h1000")


def test_only_a_known_model_on_a_known_gpu_has_a_prior():
    known = Hardware("NVIDIA H100 80GB HBM3", 2, "fp8", "auto", json.dumps(CONFIGS["qwen3-32b"]))
    assert prior_for(known) == estimated("qwen3-32b-2xh100-fp8").cost
    for other in ({"device": "NVIDIA H100 PCIe"}, {"quantization": "bitsandbytes"}, {"model_config": "{}"}):
        assert prior_for(replace(known, **other)) is None


def test_a_prior_prices_the_steps_that_were_not_seen_unless_those_that_were_belie_it():
    guess = estimated("qwen3-32b-2xh100").cost
    truth, large = guess.slowed(1.2), Shape(4096, 128, 129, 4096**2 / 2, 128_000)
    shapes = [Shape(prompt, n, n, prompt**2 / 2, 100 * n) for prompt in (0, 40) for n in (1, 2)]
    seen = [Timing(each, truth.seconds(*each), 100) for each in shapes]
    with_it, without = (
        abs(fit([*seen, *Prior.beyond(seen, each).timings]).seconds(*large) / truth.seconds(*large) - 1)
        for each in (guess, None)
    )
    assert with_it < 0.1 < 0.3 < without
    assert not Prior.beyond(seen, guess.slowed(0.3)).timings


FP8_SCHEME = {"type": "float", "num_bits": 8}
COMPRESSED = {"quant_method": "compressed-tensors", "format": "naive-quantized"}


@pytest.mark.parametrize("key", ["quantization_config", "compression_config"])
def test_compressed_weights_are_known_by_their_scheme(key):
    def precision(weights):
        settings = COMPRESSED | {"config_groups": {"group_0": {"weights": weights}}}
        return Architecture.of(CONFIGS["llama3.1-8b"] | {key: settings}).checkpoint_precision

    assert precision(FP8_SCHEME) is Precision.FP8
    with pytest.raises(EstimateError, match="aren't modelled"):
        precision({"type": "int", "num_bits": 8})


@pytest.mark.parametrize("choice", [{"kv_cache_scheme": FP8_SCHEME}, {"kv_cache_quant_algo": "FP8"}])
def test_a_checkpoint_chooses_its_kv_cache_unless_the_flag_does(choice):
    model = Architecture.of(CONFIGS["llama3.1-8b"] | {"quantization_config": choice})
    assert model.cache_precision("auto") is Precision.FP8
    assert model.cache_precision("bfloat16") is LLAMA.cache_precision("auto") is Precision.BFLOAT16


@pytest.mark.parametrize(("kind", "longest"), [("llama3", 1000), ("linear", 4000), ("yarn", 2000)])
def test_only_some_kinds_of_rope_scaling_stretch_the_stated_length(kind, longest):
    rope = {"rope_type": kind, "factor": 4.0, "original_max_position_embeddings": 500}
    config = CONFIGS["llama3.1-8b"] | {"max_position_embeddings": 1000, "rope_scaling": rope}
    assert Architecture.of(config).longest_context == longest


def test_a_gemma_with_a_vision_tower_has_the_shape_that_transformers_gives_it():
    from transformers import Gemma3Config

    text = {"hidden_size": 2560, "intermediate_size": 10240, "num_hidden_layers": 34}
    ours = Architecture.of({"model_type": "gemma3", "text_config": text})
    theirs = Architecture.of(Gemma3Config(text_config=text).text_config.to_dict())
    assert estimate("g", Shard(ours, H100)) == estimate("g", Shard(theirs, H100))
