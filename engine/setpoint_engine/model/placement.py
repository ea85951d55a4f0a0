"""Decides where a model runs and on which kernels, from what was asked for and what the machine has."""

import re
import warnings
from dataclasses import dataclass
from importlib import import_module
from importlib.util import find_spec
from typing import Self

import torch

from setpoint_engine.core.errors import SettingError

_LOWEST_CAPABILITY = (8, 0)
_OLDEST_DRIVER = {"12": 525, "13": 580}  # for each major version of CUDA


@dataclass(frozen=True)
class Machine:
    gpus: int
    has_triton: bool
    interprets: bool  # TRITON_INTERPRET is set
    capabilities: tuple[tuple[int, int], ...] = ()  # each GPU's compute capability
    cuda_failure: str | None = None  # why CUDA didn't start, though there is a driver

    @classmethod
    def detect(cls, kernels: str) -> Self:
        # Torch tells why CUDA didn't start only in a warning, and only when it is first asked.
        with warnings.catch_warnings(record=True, action="always") as complaints:
            gpus = torch.cuda.device_count() if torch.cuda.is_available() else 0
        failure = _explain(str(complaints[0].message)) if complaints and not gpus else None
        has_triton = find_spec("triton") is not None
        # Importing Triton takes time and memory that the CPU kernels have no use for.
        matters = has_triton and (gpus > 0 or kernels == "triton")
        interprets = matters and import_module("triton").knobs.runtime.interpret
        capabilities = tuple(map(torch.cuda.get_device_capability, range(gpus)))
        return cls(gpus, has_triton, interprets, capabilities, failure)


@dataclass(frozen=True)
class Placement:
    on_gpu: bool
    kernels: str  # "auto" is left only on the CPU, where it means the native ones if they load
    ranks: int = 1
    quantization: str | None = None

    def dtype_for(self, saved_as: torch.dtype) -> torch.dtype:
        """What `--dtype auto` means. As in vLLM, a GPU runs a float32 checkpoint in 16 bits."""
        return torch.bfloat16 if self.on_gpu and saved_as == torch.float32 else saved_as


def place(machine: Machine, *, device: str, kernels: str, ranks: int, quantization: str | None) -> Placement:
    obstacle = _what_rules_out_gpus(machine, kernels, ranks)
    if device == "cuda" and obstacle:
        raise SettingError(f"--device cuda can't be used: {obstacle}")
    on_gpu = device != "cpu" and not obstacle
    if kernels == "triton" and not on_gpu and not machine.interprets:
        interpreter = "; to run them slowly on the CPU, set TRITON_INTERPRET=1" if machine.has_triton else ""
        raise SettingError(f"--kernels triton needs a GPU, but {obstacle or '--device is cpu'}{interpreter}")
    if obstacle and (machine.gpus or machine.cuda_failure) and device == kernels == "auto":
        raise SettingError(f"there is a GPU, but {obstacle}. To serve from the CPU, give --device cpu")
    if on_gpu and ranks > machine.gpus:
        raise SettingError(f"--tensor-parallel-size {ranks} needs {ranks} GPUs, but there are {machine.gpus}")
    if quantization and (on_gpu or kernels not in ("auto", "cpu")):
        raise SettingError(f"--quantization {quantization} runs only on the CPU kernels: add --kernels cpu")
    return Placement(on_gpu, "triton" if on_gpu else "cpu" if quantization else kernels, ranks, quantization)


def _what_rules_out_gpus(machine: Machine, kernels: str, ranks: int) -> str | None:
    if not machine.gpus:
        build = "" if torch.version.cuda else ", and this build of torch has no CUDA"
        return machine.cuda_failure or f"no CUDA GPU was found{build}"
    if kernels not in ("auto", "triton"):
        return f"--kernels {kernels} runs only on the CPU"
    for index, (major, minor) in enumerate(machine.capabilities[:ranks]):
        if (major, minor) < _LOWEST_CAPABILITY:
            return f"GPU {index} has compute capability {major}.{minor}, and the kernels need 8.0 or later"
    if not machine.has_triton:
        return "Triton is not installed"
    return "TRITON_INTERPRET is set" if machine.interprets else None


def _explain(complaint: str) -> str:
    if not (found := re.search(r"too old \(found version (\d+)\)", complaint)):
        return f"CUDA didn't start ({complaint.partition(' (Triggered')[0]})"
    version, built_for = int(found[1]), str(torch.version.cuda)
    oldest = _OLDEST_DRIVER.get(built_for.partition(".")[0])
    needed = f"driver {oldest} or later" if oldest else "a newer driver"
    return (
        f"the NVIDIA driver is too old: it supports CUDA {version // 1000}.{version % 1000 // 10}, "
        f"and this build of torch, for CUDA {built_for}, needs {needed}"
    )
