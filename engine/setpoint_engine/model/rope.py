"""Rotary position embeddings, and the ways that checkpoints stretch them."""

import math
from typing import Literal, Self, assert_never

import torch
from pydantic import BaseModel, Field, PositiveFloat, PositiveInt, model_validator
from torch import Tensor


class Rope(BaseModel, frozen=True):
    """Transformers has already checked that a type has the parameters that it needs."""

    rope_type: Literal["default", "linear", "llama3", "yarn"]
    rope_theta: PositiveFloat
    partial_rotary_factor: Literal[1] | None = None
    factor: PositiveFloat | None = None
    original_max_position_embeddings: PositiveInt = 8192
    # Llama 3's
    low_freq_factor: PositiveFloat = 1.0
    high_freq_factor: PositiveFloat = 4.0
    # YaRN's
    attention_factor: PositiveFloat | None = None
    beta_fast: PositiveFloat | None = None
    beta_slow: PositiveFloat | None = None
    mscale: float | None = None
    mscale_all_dim: float | None = None
    truncate: bool = True

    @model_validator(mode="after")
    def _check_bands(self) -> Self:
        if self.rope_type == "llama3" and self.high_freq_factor < self.low_freq_factor:
            raise ValueError("high_freq_factor must be at least low_freq_factor")
        return self

    @property
    def long_after(self) -> int | None:
        """A longer sequence takes other rows of the table, which begin at this one."""
        return None

    def reach(self, stated: int) -> int:
        """The longest context, given the config's max_position_embeddings."""
        if self.rope_type == "yarn":
            return max(stated, int(self.original_max_position_embeddings * self._factor(stated)))
        return int(stated * self._factor(stated)) if self.rope_type == "linear" else stated

    def rotated_dims(self, head_dim: int) -> int:
        return int(head_dim * (self.partial_rotary_factor or 1))

    def rotations(self, *, head_dim: int, positions: int, stated: int) -> Tensor:
        """[rows, rotated dims]: cosines, then sines."""
        dims = self.rotated_dims(head_dim)
        plain = 1.0 / self.rope_theta ** (torch.arange(0, dims, 2, dtype=torch.float32) / dims)
        frequencies, gain = self._stretch(plain, self._factor(stated))
        angles = self._angles(frequencies, positions)
        return torch.cat([angles.cos(), angles.sin()], dim=-1).mul_(gain)

    def _angles(self, frequencies: Tensor, positions: int) -> Tensor:
        return torch.outer(torch.arange(positions, dtype=torch.float32), frequencies)

    def _factor(self, stated: int) -> float:
        return self.factor or stated / self.original_max_position_embeddings

    def _stretch(self, plain: Tensor, factor: float) -> tuple[Tensor, float]:
        """The frequencies, and what queries and keys are multiplied by."""
        match self.rope_type:
            case "default":
                return plain, 1
            case "linear":
                return plain / factor, 1
            # These two keep the fast frequencies, slow the slow ones, and blend those between.
            case "llama3":
                turns = self.original_max_position_embeddings * plain / (2 * math.pi)
                kept = (turns - self.low_freq_factor) / (self.high_freq_factor - self.low_freq_factor)
                return torch.lerp(plain / factor, plain, kept.clamp(0, 1)), 1
            case "yarn":
                return torch.lerp(plain, plain / factor, self._yarn_ramp(len(plain))), self._yarn_gain(factor)
            case _:
                assert_never(self.rope_type)

    def _yarn_ramp(self, pairs: int) -> Tensor:
        def pair_that_makes(turns: float) -> float:
            return pairs * math.log(
                self.original_max_position_embeddings / (2 * math.pi * turns), self.rope_theta
            )

        fast, slow = pair_that_makes(self.beta_fast or 32), pair_that_makes(self.beta_slow or 1)
        if self.truncate:
            fast, slow = math.floor(fast), math.ceil(slow)
        fast, slow = max(fast, 0), min(slow, 2 * pairs - 1)
        return ((torch.arange(pairs) - fast) / (slow - fast or 0.001)).clamp(0, 1)

    def _yarn_gain(self, factor: float) -> float:
        growth = 0.1 * math.log(max(1, factor))
        if self.mscale and self.mscale_all_dim:
            return self.attention_factor or (1 + self.mscale * growth) / (1 + self.mscale_all_dim * growth)
        return self.attention_factor or 1 + growth


class PhiRope(Rope, frozen=True):
    """It may turn only the first dims of a head. LongRoPE slows each frequency by a factor of its own."""

    rope_type: Literal["default", "longrope"]  # type: ignore[assignment]
    partial_rotary_factor: float = Field(1, gt=0, le=1)  # type: ignore[assignment]
    short_factor: tuple[PositiveFloat, ...] = ()
    long_factor: tuple[PositiveFloat, ...] = ()

    @property
    def long_after(self) -> int | None:
        return self.original_max_position_embeddings if self.rope_type == "longrope" else None

    def _stretch(self, plain: Tensor, factor: float) -> tuple[Tensor, float]:
        if not self.long_after:
            return plain, 1
        return plain, self.attention_factor or math.sqrt(1 + math.log(max(1, factor), self.long_after))

    def _angles(self, frequencies: Tensor, positions: int) -> Tensor:
        if not self.long_after:
            return super()._angles(frequencies, positions)
        short = super()._angles(frequencies / torch.tensor(self.short_factor), self.long_after)
        return torch.cat([short, super()._angles(frequencies / torch.tensor(self.long_factor), positions)])


class RotationTables:
    """Layers with the same RoPE share one table."""

    def __init__(self, *, head_dim: int, positions: int, stated: int) -> None:
        self._sizes = {"head_dim": head_dim, "positions": positions, "stated": stated}
        self._tables: dict[Rope, Tensor] = {}

    def of(self, rope: Rope) -> Tensor:
        if rope not in self._tables:
            self._tables[rope] = rope.rotations(**self._sizes)
        return self._tables[rope]
