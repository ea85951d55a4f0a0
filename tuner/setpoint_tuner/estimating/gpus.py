"""GPUs: their rated figures, and what vLLM's kernels make of those."""

import math
import re
from functools import cache
from pathlib import Path
from typing import Annotated

import yaml
from pydantic import BaseModel, Field, TypeAdapter, ValidationError
from pydantic.alias_generators import to_camel

from setpoint_tuner.estimating import EstimateError, Precision
from setpoint_tuner.estimating.kernels import Efficiency

FITTED = Path(__file__).with_name("gpus.json")
_MOST_BYTES = 1 << 16
# As drivers name the kinds that were measured. PCIe and NVL cards, and MIG slices, have other figures.
_DEVICE_NAMES = {
    "a100": r"NVIDIA A100-SXM4-80GB",
    "l40s": r"NVIDIA L40S",
    "h100": r"NVIDIA H100 80GB HBM3",
    "h200": r"NVIDIA H200",
    "b200": r"NVIDIA B200",
}


class Rated(BaseModel, frozen=True, extra="forbid", alias_generator=to_camel, allow_inf_nan=False):
    """From a data sheet."""

    name: Annotated[str, Field(pattern="^[A-Za-z0-9][-A-Za-z0-9_.]*$", max_length=40)]
    memory_gib: float = Field(ge=1, le=4096, alias="memoryGiB")
    memory_bandwidth: float = Field(ge=10, le=100_000, alias="memoryGBPerSecond")
    # Dense, and only for the precisions that it has arithmetic in.
    teraflops: dict[Precision, Annotated[float, Field(ge=1, le=100_000)]]
    link_bandwidth: float = Field(32, ge=1, le=100_000, alias="linkGBPerSecond")  # each way, to a peer
    product: str | None = None  # its nodes' label nvidia.com/gpu.product


class Kernels(BaseModel, frozen=True):
    matmul: dict[Precision, Efficiency]
    experts: dict[Precision, Efficiency]
    decode_attention: dict[Precision, Efficiency]  # by the KV cache's precision
    prefill_attention: dict[Precision, Efficiency]
    all_reduce: dict[int, Efficiency]  # by the number of ranks


class Gpu(BaseModel, frozen=True):
    rated: Rated
    kernels: Kernels
    like: str | None = None  # whose kernels' efficiencies it borrows, if it wasn't measured


@cache
def measured_gpus() -> dict[str, Gpu]:
    return TypeAdapter(dict[str, Gpu]).validate_json(FITTED.read_bytes())


def gpu_of_device(device: str) -> Gpu | None:
    names = (name for name, pattern in _DEVICE_NAMES.items() if re.fullmatch(pattern, device))
    return measured_gpus().get(next(names, ""))


def find_gpu(name_or_path: str) -> Gpu:
    if known := measured_gpus().get(name_or_path.lower()):
        return known
    try:
        with Path(name_or_path).open("rb") as file:
            content = file.read(_MOST_BYTES + 1)
    except (OSError, ValueError):
        raise EstimateError(
            f"there is no GPU named {name_or_path[:200]!r}. Give {', '.join(measured_gpus())}, or a YAML file"
            " with name, memoryGiB, memoryGBPerSecond and teraflops: {bfloat16: N}"
        ) from None
    if len(content) > _MOST_BYTES:
        raise EstimateError(f"{name_or_path}: a GPU's figures must be at most {_MOST_BYTES >> 10} KiB")
    try:
        return described(Rated.model_validate(yaml.safe_load(content)))
    except (yaml.YAMLError, RecursionError) as error:
        raise EstimateError(f"{name_or_path} isn't YAML: {error}") from None
    except ValidationError as error:
        problem = error.errors()[0]
        raise EstimateError(": ".join(map(str, [name_or_path, *problem["loc"], problem["msg"]]))) from None


def described(rated: Rated) -> Gpu:
    """It borrows from the measured GPU whose memory and links are nearest in speed."""
    if Precision.BFLOAT16 not in rated.teraflops:
        raise EstimateError(f"GPU {rated.name}: teraflops must have bfloat16")

    def distance(other: Gpu) -> float:
        return math.hypot(
            math.log(other.rated.memory_bandwidth / rated.memory_bandwidth),
            math.log(other.rated.link_bandwidth / rated.link_bandwidth),
        )

    nearest = min(measured_gpus().values(), key=distance)
    return Gpu(rated=rated, kernels=nearest.kernels, like=nearest.rated.name)
