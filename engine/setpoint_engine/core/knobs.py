"""The four settings that move while the engine serves, and the capacity that they move within."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from enum import StrEnum
from typing import Any, Self

from setpoint_engine.core.errors import SettingError


class Knob(StrEnum):
    """By the names that manifests and `/admin/knobs` use."""

    SEQUENCES = "maxNumSeqs"
    BUDGET = "maxNumBatchedTokens"
    CHUNK = "chunkSize"
    MEMORY = "gpuMemoryUtilization"

    @property
    def attribute(self) -> str:
        return "".join(f"_{letter.lower()}" if letter.isupper() else letter for letter in self.value)


@dataclass(frozen=True)
class Knobs:
    max_num_seqs: int = 64
    max_num_batched_tokens: int = 2048
    chunk_size: int = 512
    gpu_memory_utilization: float = 0.9

    def __post_init__(self) -> None:
        for knob in Knob:
            _check_value(knob, self[knob])
        for knob in (Knob.SEQUENCES, Knob.CHUNK):
            if self[knob] > self.max_num_batched_tokens:
                raise SettingError(
                    f"{knob} ({self[knob]}) must be at most {Knob.BUDGET} ({self.max_num_batched_tokens})"
                )

    def __getitem__(self, knob: Knob) -> float:
        value: float = getattr(self, knob.attribute)
        return value

    def __str__(self) -> str:
        return " ".join(f"{knob}={self[knob]}" for knob in Knob)

    @classmethod
    def starting(cls, given: Mapping[Knob, float | None]) -> Self:
        """The given values, with defaults for the rest that give way to them."""
        default = cls()
        values = {knob: value for knob, value in given.items() if value is not None}
        for knob, value in values.items():
            _check_value(knob, value)
        floor = max(values.get(Knob.SEQUENCES, 1), values.get(Knob.CHUNK, 1))
        budget = values.setdefault(Knob.BUDGET, max(default.max_num_batched_tokens, floor))
        for knob in (Knob.SEQUENCES, Knob.CHUNK):
            values.setdefault(knob, min(default[knob], budget))
        return default.updated(values)

    def updated(self, changes: Mapping[Any, Any]) -> Self:
        if unknown := [name for name in changes if name not in list(Knob)]:
            raise SettingError(f"{str(unknown[0])[:64]!r} is not a knob; the knobs are {', '.join(Knob)}")
        return replace(self, **{Knob(name).attribute: value for name, value in changes.items()})

    def by_name(self) -> dict[str, float]:
        return {knob.value: self[knob] for knob in Knob}


def _check_value(knob: Knob, value: object) -> None:
    if knob is Knob.MEMORY:
        if isinstance(value, bool) or not isinstance(value, int | float) or not 0 < value <= 1:
            raise SettingError(f"{knob} must be a number above 0 and at most 1, not {value!r:.64}")
    elif isinstance(value, bool) or not isinstance(value, int) or value < 1:
        raise SettingError(f"{knob} must be a whole number of at least 1, not {value!r:.64}")


@dataclass(frozen=True)
class Capacity:
    """Fixed when the engine starts."""

    max_num_seqs: int = 1024
    max_num_batched_tokens: int = 32768

    def ceiling(self, knob: Knob) -> float:
        if knob is Knob.MEMORY:
            return 1.0
        return self.max_num_seqs if knob is Knob.SEQUENCES else self.max_num_batched_tokens

    def in_full(self, share: float) -> Knobs:
        budget = self.max_num_batched_tokens
        return Knobs(min(self.max_num_seqs, budget), budget, budget, share)

    def check(self, knobs: Knobs) -> None:
        for knob in Knob:
            if knobs[knob] > self.ceiling(knob):
                raise SettingError(
                    f"{knob} must be from 1 to {self.ceiling(knob)}, the engine's capacity, not {knobs[knob]}"
                )
