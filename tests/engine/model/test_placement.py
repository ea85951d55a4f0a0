import warnings

import pytest
import torch

from setpoint_engine.core.errors import SettingError
from setpoint_engine.model.placement import Machine, place

LAPTOP = Machine(gpus=0, has_triton=True, interprets=False)
INTERPRETING = Machine(gpus=2, has_triton=True, interprets=True)
SERVER = Machine(gpus=2, has_triton=True, interprets=False)
NO_TRITON = Machine(gpus=2, has_triton=False, interprets=False)
MIXED = Machine(gpus=2, has_triton=True, interprets=False, capabilities=((8, 0), (7, 5)))
DEFAULTS = {"device": "auto", "kernels": "auto", "ranks": 1, "quantization": None}


@pytest.mark.parametrize(
    ("machine", "asked", "on_gpu", "kernels"),
    [
        (LAPTOP, {}, False, "auto"),
        (LAPTOP, {"ranks": 4}, False, "auto"),
        (LAPTOP, {"quantization": "int8"}, False, "cpu"),
        (SERVER, {"ranks": 2}, True, "triton"),
        (SERVER, {"device": "cpu"}, False, "auto"),
        (SERVER, {"kernels": "reference"}, False, "reference"),
        (NO_TRITON, {"device": "cpu"}, False, "auto"),
        (MIXED, {}, True, "triton"),
        (INTERPRETING, {"kernels": "triton"}, False, "triton"),
    ],
)
def test_it_takes_the_best_that_is_there(machine, asked, on_gpu, kernels):
    placement = place(machine, **DEFAULTS | asked)
    assert (placement.on_gpu, placement.kernels) == (on_gpu, kernels)


@pytest.mark.parametrize(
    ("machine", "asked", "message"),
    [
        (LAPTOP, {"device": "cuda"}, "no CUDA GPU was found"),
        (LAPTOP, {"kernels": "triton"}, "no CUDA GPU was found.*set TRITON_INTERPRET=1"),
        (NO_TRITON, {"kernels": "triton"}, "Triton is not installed$"),
        (SERVER, {"device": "cuda", "kernels": "cpu"}, "--kernels cpu runs only on the CPU"),
        (SERVER, {"device": "cpu", "kernels": "triton"}, "--device is cpu"),
        (MIXED, {"device": "cuda", "ranks": 2}, "GPU 1 has compute capability 7.5, and the kernels need 8.0"),
        (NO_TRITON, {}, "there is a GPU, but Triton is not installed. .*--device cpu"),
        (MIXED, {"ranks": 2}, "there is a GPU, but GPU 1 has"),
        (SERVER, {"ranks": 4}, "needs 4 GPUs, but there are 2"),
        (SERVER, {"quantization": "int8"}, "runs only on the CPU kernels"),
    ],
)
def test_asking_for_what_is_not_there_says_why(machine, asked, message):
    with pytest.raises(SettingError, match=message):
        place(machine, **DEFAULTS | asked)


@pytest.mark.parametrize(
    ("machine", "saved_as", "runs_as"),
    [
        (SERVER, torch.float32, torch.bfloat16),
        (SERVER, torch.float16, torch.float16),
        (LAPTOP, torch.float32, torch.float32),
    ],
)
def test_dtype_auto_is_16_bits_on_a_gpu(machine, saved_as, runs_as):
    assert place(machine, **DEFAULTS).dtype_for(saved_as) == runs_as


@pytest.mark.parametrize(
    ("complaint", "cause"),
    [
        (
            "The NVIDIA driver on your system is too old (found version 12080). Please update",
            "driver is too old: it supports CUDA 12.8, .* for CUDA 13.0, needs driver 580 or later",
        ),
        ("Error 803: unsupported display driver (Triggered internally at x)", r"display driver\)$"),
    ],
)
def test_when_cuda_does_not_start_the_cause_is_named(monkeypatch, complaint, cause):
    def is_available():
        warnings.warn(f"CUDA initialization: {complaint}", stacklevel=1)
        return False

    monkeypatch.setattr(torch.cuda, "is_available", is_available)
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    machine = Machine.detect("auto")
    with pytest.raises(SettingError, match=cause):
        place(machine, **DEFAULTS | {"device": "cuda"})
    with pytest.raises(SettingError, match="there is a GPU, but"):
        place(machine, **DEFAULTS)
    assert not place(machine, **DEFAULTS | {"device": "cpu"}).on_gpu
