"""Checkpoints that each format's own library wrote, against what that library computes with them.

scripts/write_quantized_fixtures.py makes them.
"""

import json
import logging
import shutil

import pytest
import torch

from setpoint_engine.core.errors import SettingError
from setpoint_engine.core.knobs import Capacity
from setpoint_engine.kernels.ranks import Ranks
from setpoint_engine.kernels.weights import Quantized, widened
from setpoint_engine.model.families import read_architecture
from setpoint_engine.model.loading.checkpoint import Checkpoint
from testkit.engines.checkpoints import edit_config, editing_tensors
from testkit.engines.serving import make_engine, output_of, run_until_idle, submit
from testkit.processes import ROOT

FIXTURES = ROOT / "tests/fixtures/quantized"
NAMES = sorted(folder.name for folder in FIXTURES.iterdir())
QUERY = "model.layers.0.self_attn.q_proj"


@pytest.fixture
def saved(tiny_model, tmp_path):
    """A fixture's files over the tiny model's, for its tokenizer."""
    folder = shutil.copytree(tiny_model, tmp_path / "model")
    return lambda name: shutil.copytree(FIXTURES / name, folder, dirs_exist_ok=True)


def assert_computes_what_its_library_does(folder, count=8, **settings):
    expected = json.loads((folder / "expected.json").read_text())
    engine = make_engine(folder, dtype="float32", threads=1, **settings)
    (generation,) = submit(engine, prompt=expected["prompt"], max_tokens=count, echo=True, logprobs=0)
    run_until_idle(engine)
    scores = [token.logprob for token in generation.sampler.prompt_scores[1:]]
    assert scores == pytest.approx(expected["logprobs"], abs=2e-4)
    assert output_of(generation) == expected["tokens"][:count]


@pytest.mark.parametrize("name", NAMES)
def test_on_the_cpu_kernels_it_stays_quantized(saved, name, caplog):
    caplog.set_level(logging.INFO)
    assert_computes_what_its_library_does(saved(name), kernels="cpu", chunk=7)
    assert "stay quantized in memory" in caplog.text and "widened" not in caplog.text
    assert ("which go unused" in caplog.text) == ("fp8" in name or "unpacked" in name)


@pytest.mark.parametrize("name", NAMES)
def test_on_the_reference_it_is_widened_and_the_log_says_so(saved, name, caplog):
    assert_computes_what_its_library_does(saved(name), kernels="reference")
    assert "are widened to float32" in caplog.text


def test_so_it_is_on_triton(saved, caplog):
    small = {"capacity": Capacity(1), "seqs": 1, "max_model_len": 32}
    assert_computes_what_its_library_does(saved("awq-4-experts"), count=2, kernels="triton", **small)
    assert "are widened to float32" in caplog.text


@pytest.mark.parametrize("name", ["gptq-4-act-order", "fp8-blocks"])
def test_ranks_may_divide_a_matrix_in_the_middle_of_a_group(saved, name):
    checkpoint = Checkpoint(str(saved(name)))
    architecture = read_architecture(checkpoint.json("config.json"))

    def down(ranks):
        matrix = architecture.read(checkpoint, torch.float32, 1, ranks).projections[-1].weights[0].read()
        assert isinstance(matrix, Quantized)
        return widened(matrix, torch.float32)

    assert torch.equal(torch.cat([down(Ranks(rank, 2)) for rank in (0, 1)], dim=1), down(Ranks()))


def test_gptqs_second_version_saves_zeros_as_they_are(saved):
    with editing_tensors(folder := saved("gptq-4-fused")) as tensors:
        tensors |= {name: each + 0x11111111 for name, each in tensors.items() if name.endswith("qzeros")}
        for name in [name for name in tensors if name.endswith("g_idx")]:  # which older ones lack
            del tensors[name]
    config = {"quant_method": "gptq", "bits": 4, "group_size": 64, "checkpoint_format": "gptq_v2"}
    edit_config(folder, quantization_config=config)
    assert_computes_what_its_library_does(folder)


def test_symmetric_zeros_that_were_saved_as_they_are_under_the_first_label(saved):
    with editing_tensors(folder := saved("gptq-4-fused")) as tensors:
        tensors |= {name: each + 0x11111111 for name, each in tensors.items() if name.endswith("qzeros")}
    assert_computes_what_its_library_does(folder)


def test_compressed_tensors_that_say_they_are_frozen(saved):
    config = json.loads(((folder := saved("compressed-4")) / "config.json").read_text())[
        "quantization_config"
    ]
    edit_config(folder, quantization_config=config | {"quantization_status": "frozen"})
    assert_computes_what_its_library_does(folder)


@pytest.mark.parametrize(
    ("name", "tensor", "change", "message"),
    [
        ("gptq-4-act-order", "g_idx", lambda order: order + 1, "names a group that isn't among its 2"),
        ("gptq-4-act-order", "qweight", lambda codes: codes[:6], "doesn't pack 64 values of 4 or 8 bits"),
        ("gptq-4-act-order", "bias", lambda bias: bias + 1, "no use for: .*q_proj.bias"),
        ("awq-4-experts", "qzeros", lambda zeros: zeros[:1], r"qzeros is \[1, 8\], but .* \[2, 8\]"),
        ("compressed-4", "weight_scale", lambda scales: scales.repeat(1, 9), "has 18 groups"),
        ("fp8-blocks", "weight", lambda codes: (codes.float() * torch.nan).to(codes.dtype), "are NaN"),
        ("fp8-blocks", "weight", lambda codes: codes.to(torch.float8_e5m2), "F8_E5M2.*`runtime: vllm`"),
    ],
)
def test_a_damaged_tensor_is_named(saved, name, tensor, change, message):
    with editing_tensors(folder := saved(name)) as tensors:
        tensors[f"{QUERY}.{tensor}"] = change(tensors[f"{QUERY}.{tensor}"]).contiguous()
    with pytest.raises(SettingError, match=message):
        make_engine(folder)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"format": "nvfp4-pack-quantized"}, "format: 'nvfp4-pack-quantized' is not supported"),
        ({"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparsity_config.format"),
        ({"transform_config": {"config_groups": {"u": {"type": "hadamard"}}}}, "transform_config"),
    ],
)
def test_what_else_compressed_tensors_can_hold_is_refused(saved, changes, message):
    config = json.loads(((folder := saved("compressed-4")) / "config.json").read_text())
    edit_config(folder, quantization_config=config["quantization_config"] | changes)
    with pytest.raises(SettingError, match=f"{message}.*`runtime: vllm`"):
        make_engine(folder)
