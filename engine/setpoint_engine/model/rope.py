"""Rotary position embeddings, and the ways that checkpoints stretch them."""

import math
from typing import Literal, Self

import torch
from pydantic import BaseModel, PositiveFloat, model_validator
from torch import Tensor


class Rope(BaseModel):
    """Transformers has already checked that a type has the parameters that it needs."""

    rope_type: Literal["default", "linear", "llama3"]
    rope_theta: PositiveFloat
    partial_rotary_factor: Literal[1] | None = None
    factor: PositiveFloat = 1.0
    low_freq_factor: PositiveFloat = 1.0
    high_freq_factor: PositiveFloat = 4.0
    original_max_position_embeddings: int = 8192

    @model_validator(mode="after")
    def _check_bands(self) -> Self:
        if self.rope_type == "llama3" and self.high_freq_factor < self.low_freq_factor:
            raise ValueError("high_freq_factor must be at least low_freq_factor")
        return self

    def rotations(self, *, head_dim: int, positions: int) -> Tensor:
        """[positions, head_dim]: cosines, then sines."""
        exponents = torch.arange(0, head_dim, 2, dtype=torch.float32) / head_dim
        frequencies = self._stretch(1.0 / self.rope_theta**exponents)
        angles = torch.outer(torch.arange(positions, dtype=torch.float32), frequencies)
        return torch.cat([angles.cos(), angles.sin()], dim=-1)

    def _stretch(self, frequencies: Tensor) -> Tensor:
        if self.rope_type == "default":
            return frequencies
        if self.rope_type == "linear":
            return frequencies / self.factor
        # Llama 3 keeps the fast frequencies, slows the slow ones, and blends those between.
        turns = self.original_max_position_embeddings * frequencies / (2 * math.pi)
        kept = ((turns - self.low_freq_factor) / (self.high_freq_factor - self.low_freq_factor)).clamp(0, 1)
        return torch.lerp(frequencies / self.factor, frequencies, kept)
