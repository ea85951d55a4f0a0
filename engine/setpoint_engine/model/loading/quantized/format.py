"""What a quantized format has to say, and the pieces that the formats have in common."""

from abc import abstractmethod
from collections.abc import Callable, Iterable

import torch
from pydantic import BaseModel
from torch import Tensor

from setpoint_engine.kernels.weights import Codes, Quantized
from setpoint_engine.model.loading.tensors import Tensors

Unpack = Callable[[], Quantized]
WORDS = ("I32",)
INTEGERS = {4: Codes.INT4, 8: Codes.INT8}


class QuantizedFormat(BaseModel):
    """A config's `quantization_config`. Which matrices are quantized, and how finely, the tensors tell."""

    quant_method: str

    @property
    def quantizes_activations(self) -> bool:
        return False

    @abstractmethod
    def holds(self, tensors: Tensors, module: str) -> bool:
        """False for a matrix that was left as floats."""

    @abstractmethod
    def claim(self, tensors: Tensors, module: str, shape: tuple[int, int]) -> Unpack:
        """Checks the headers of a matrix of [outputs, inputs], and returns what reads it."""


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def unpack_words(words: Tensor, bits: int) -> Tensor:
    """[..., words] of int32 to [..., values] of uint8, from each word's low bits up."""
    octets = words.contiguous().view(torch.uint8)
    return octets if bits == 8 else torch.stack([octets & 15, octets >> 4], dim=-1).flatten(-2)


def packed_bits(tensors: Tensors, name: str, axis: int, values: int) -> int:
    """The width of the codes, given how many lie along this axis of the words."""
    shape = tensors.shape(name)
    for bits in INTEGERS:
        if shape[axis : axis + 1] == [ceil_div(values * bits, 32)]:
            return bits
    raise tensors.error(name, f"is {shape}, which doesn't pack {values} values of 4 or 8 bits")


def runs_of(tensors: Tensors, name: str, length: int, groups: int, sizes: Iterable[int | None]) -> Tensor:
    """The group of each of `length` places, for the first of these sizes that makes that many groups."""
    for size in (*sizes, length // max(1, groups)):
        if size and size > 0 and ceil_div(length, size) == groups:
            return torch.arange(length) // size
    raise tensors.error(name, f"has {groups} groups, which no size in config.json makes of {length}")


def claim_order(tensors: Tensors, name: str, inputs: int, groups: int) -> Tensor:
    """The group of each input, for a matrix that was quantized in order of its activations' size."""
    tensors.claim(name, (inputs,), ("I32", "I64"))
    group_of = tensors.read(name).to(torch.int64, copy=True)
    if group_of.min() < 0 or group_of.max() >= groups:
        raise tensors.error(name, f"names a group that isn't among its {groups}")
    return group_of


def skip_zero_bias(tensors: Tensors, module: str) -> None:
    """Some quantizers save a bias of zeros for a matrix that has none."""
    if (name := f"{module}.bias") in tensors and not tensors.read(name).any():
        tensors.skip(name)


def skip_activation_scales(tensors: Tensors, module: str) -> None:
    parent = module.rpartition(".")[0]
    for kind in ("scale", "zero_point"):
        for name in (f"{module}.input", f"{module}.output", *(f"{parent}.{of}" for of in "qkv")):
            tensors.skip(f"{name}_{kind}")
    for name in ("activation_scale", "k_scale", "v_scale"):
        tensors.skip(f"{module}.{name}")
    tensors.skip(f"{parent}.kv_scale")
