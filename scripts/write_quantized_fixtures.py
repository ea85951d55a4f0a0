"""Has each quantized format's own library write a tiny checkpoint, and say what it computes.

python -m scripts.write_quantized_fixtures rewrites tests/fixtures/quantized. The libraries are installed
apart, in .tools/quantizers, and nothing of Setpoint's engine takes part.
"""

import json
import re
import shutil
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path
from types import ModuleType, SimpleNamespace
from unittest.mock import patch

import torch
import transformers
from safetensors.torch import load_file, save_file

from testkit.engines.checkpoints import edit_config, editing_tensors, greedy_tokens, write_checkpoint

ROOT = Path(__file__).parents[1]
LIBRARIES, FIXTURES = ROOT / ".tools/quantizers", ROOT / "tests/fixtures/quantized"
PINS = ["autoawq==0.2.9", "auto-gptq==0.7.1", "compressed-tensors==0.20.0", "loguru==0.7.3"]
SHAPE = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 1, "tie_word_embeddings": True}
EXPERTS = {"num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
PROMPT, NEW_TOKENS = list(range(3, 120, 5)), 8


def install():
    pip = [
        sys.executable,
        "-m",
        "pip",
        "install",
        "--quiet",
        "--no-deps",
        "--no-build-isolation",
        "--upgrade",
    ]
    subprocess.check_call([*pip, "--target", LIBRARIES, *PINS])
    sys.path.append(str(LIBRARIES))
    # These import models that Transformers no longer has. Their quantizers and layers need none of those.
    for package in ("awq", "auto_gptq", "auto_gptq.nn_modules"):
        sys.modules[package] = ModuleType(package)
        sys.modules[package].__path__ = [str(LIBRARIES / package.replace(".", "/"))]


def as_linear(weight):
    layer = torch.nn.Linear(weight.shape[1], len(weight), bias=False)
    layer.weight.data = weight.clone()
    return layer


def auto_gptq(weight, *, bits, group_size, desc_act, sym):
    """Returns the tensors that stand for a matrix, and the matrix that the library makes of them."""
    from auto_gptq.nn_modules.qlinear.qlinear_cuda import QuantLinear
    from auto_gptq.quantization import GPTQ

    layer, (outputs, inputs) = as_linear(weight.float()), weight.shape
    solver = GPTQ(layer)
    solver.quantizer.configure(bits, perchannel=True, sym=sym)
    solver.add_batch(torch.randn(1, 256, inputs, generator=torch.Generator().manual_seed(0)), None)
    with patch("torch.cuda.synchronize"):
        scales, zeros, order = solver.fasterquant(group_size=group_size, actorder=desc_act)
    packed = QuantLinear(bits, group_size, inputs, outputs, bias=True)  # as it always did before 0.7
    packed.pack(layer.half(), scales, zeros, order)
    tensors = {name: tensor.clone() for name, tensor in packed.state_dict().items()}
    return tensors, packed.float()(torch.eye(inputs)).T


def auto_awq(weight, *, bits, group_size, **_):
    from awq.modules.linear.gemm import WQLinear_GEMM
    from awq.utils.packing_utils import dequantize_gemm

    with patch.dict(sys.modules, {"awq.utils.calib_data": SimpleNamespace(get_calib_dataset=None)}):
        from awq.quantize.quantizer import AwqQuantizer
    settings = SimpleNamespace(w_bit=bits, group_size=group_size, zero_point=True)
    rounded, scales, zeros = AwqQuantizer.pseudo_quantize_tensor(settings, weight)
    packed = WQLinear_GEMM.from_linear(
        as_linear(rounded), bits, group_size, scales=scales.T.contiguous(), zeros=zeros.T.contiguous()
    )
    matrix = dequantize_gemm(packed.qweight, packed.qzeros, packed.scales.float(), bits, group_size)
    return packed.state_dict(), matrix.T


def transformers_fp8(weight, **config):
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize, Fp8Quantize

    quantizer = SimpleNamespace(quantization_config=transformers.FineGrainedFP8Config(**config))
    tensors = Fp8Quantize(quantizer).convert({"its.weight": weight})
    matrix = Fp8Dequantize(quantizer)._dequantize_one(*tensors.values(), torch.float32)
    return {name.removeprefix("its."): tensor for name, tensor in tensors.items()}, matrix


def matrix_by_matrix(quantize, quant_method, folder, **config):
    """Quantizes the checkpoint in place, and returns Transformers' model of what the library reads back."""
    with tempfile.TemporaryDirectory() as parent:
        twin, read_back = (
            shutil.copytree(folder, Path(parent, "twin")),
            load_file(folder / "model.safetensors"),
        )
        with editing_tensors(folder) as tensors:
            for name in [name for name in tensors if re.search(r"_proj\.weight$", name)]:
                packed, read_back[name] = quantize(tensors.pop(name), **config)
                module = name.removesuffix(".weight")
                tensors |= {f"{module}.{part}": each.contiguous() for part, each in packed.items()}
        edit_config(folder, quantization_config={"quant_method": quant_method} | config)
        save_file(
            {name: each.float().contiguous() for name, each in read_back.items()}, twin / "model.safetensors"
        )
        return transformers.AutoModelForCausalLM.from_pretrained(twin, dtype=torch.float32)


def compressed_tensors(folder, *, preset, **changes):
    from compressed_tensors.compressors import ModelCompressor
    from compressed_tensors.quantization import (
        QuantizationArgs,
        QuantizationConfig,
        apply_quantization_config,
    )
    from compressed_tensors.quantization.quant_scheme import preset_name_to_scheme
    from compressed_tensors.quantization.utils import calculate_qparams

    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    scheme = preset_name_to_scheme(preset, ["Linear"])
    scheme.weights = QuantizationArgs(**scheme.weights.model_dump() | changes)
    apply_quantization_config(
        model, QuantizationConfig(config_groups={"group_0": scheme}, ignore=["lm_head"])
    )
    for layer in model.modules():
        if hasattr(layer, "weight_scale"):
            rows, groups = [*layer.weight_scale.shape, 1][:2]
            blocks = layer.weight.unflatten(0, (rows, -1)).unflatten(2, (groups, -1))
            found = calculate_qparams(blocks.amin((1, 3)), blocks.amax((1, 3)), scheme.weights)
            for name, value in zip(("weight_scale", "weight_zero_point"), found, strict=True):
                getattr(layer, name).copy_(value.view_as(getattr(layer, name)))
            for name in ("input_scale", "input_zero_point"):
                getattr(layer, name, torch.empty(0)).fill_(name == "input_scale")
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(folder)
    compressor.update_config(folder)

    # The library reads it back, for weights only. Scales are widened, or it would round to their dtype.
    with tempfile.TemporaryDirectory() as parent:
        with editing_tensors(twin := shutil.copytree(folder, Path(parent, "twin"))) as tensors:
            tensors |= {name: each.float() for name, each in tensors.items() if each.dtype == torch.float16}
        edit_config(twin, dtype="float32")
        dense = transformers.CompressedTensorsConfig(dequantize=True)
        model = transformers.AutoModelForCausalLM.from_pretrained(twin, quantization_config=dense)
    for layer in model.modules():
        layer.quantization_enabled = False
    return model


gptq, awq = partial(matrix_by_matrix, auto_gptq, "gptq"), partial(matrix_by_matrix, auto_awq, "awq")
CASES = {
    "gptq-4-act-order": ("llama", partial(gptq, bits=4, group_size=32, desc_act=True, sym=False)),
    "gptq-8-channels": ("qwen3", partial(gptq, bits=8, group_size=-1, desc_act=False, sym=True)),
    "gptq-4-fused": ("phi3", partial(gptq, bits=4, group_size=64, desc_act=False, sym=True)),
    "awq-4-experts": ("qwen3_moe", partial(awq, bits=4, group_size=32, zero_point=True, version="gemm")),
    "fp8-blocks": ("qwen2", partial(matrix_by_matrix, transformers_fp8, "fp8", weight_block_size=(16, 32))),
    "compressed-4": ("llama", partial(compressed_tensors, preset="W4A16", group_size=32)),
    "compressed-4-zeros": ("qwen2", partial(compressed_tensors, preset="W4A16_ASYM", group_size=32)),
    "compressed-8": (
        "llama",
        partial(compressed_tensors, preset="W8A16", strategy="channel", group_size=None),
    ),
    "compressed-8-unpacked": ("llama", partial(compressed_tensors, preset="W8A8")),
    "compressed-fp8-tensor": ("llama", partial(compressed_tensors, preset="FP8")),
    "compressed-fp8-channels": ("llama", partial(compressed_tensors, preset="FP8_DYNAMIC")),
}
EXTRAS = {"qwen3_moe": EXPERTS | {"head_dim": 16}, "qwen3": {"head_dim": 16}, "phi3": {"pad_token_id": 0}}


@torch.no_grad()
def write(name, family, quantize):
    with tempfile.TemporaryDirectory() as path:
        folder = write_checkpoint(Path(path), family, **SHAPE | EXTRAS.get(family, {}))
        with editing_tensors(folder) as tensors:
            # A smaller embedding, or the tied head would only repeat each token.
            tensors["model.embed_tokens.weight"] /= 4
            tensors |= {key: tensor.half() for key, tensor in tensors.items()}
        edit_config(folder, dtype="float16")
        model, ids = quantize(folder), torch.tensor([PROMPT])
        scores = model(ids).logits[0, :-1].log_softmax(-1).gather(1, ids[0, 1:, None])[:, 0]
        expected = {
            "prompt": PROMPT,
            "logprobs": scores.tolist(),
            "tokens": greedy_tokens(model, PROMPT, NEW_TOKENS),
        }
        (FIXTURES / name).mkdir(parents=True, exist_ok=True)
        (FIXTURES / name / "expected.json").write_text(json.dumps(expected) + "\n")
        for file in ("config.json", "model.safetensors"):
            shutil.copy(folder / file, FIXTURES / name)


if __name__ == "__main__":
    install()
    for name, case in CASES.items():
        write(name, *case)
