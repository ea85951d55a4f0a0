"""The four settings that move while the engine serves, and the capacity that they move within."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from enum import StrEnum
from functools import cached_property
from typing import Any, Self

from setpoint_engine.core.errors import SettingError


class Knob(StrEnum):
    """The table of knobs, by the names that manifests and `/admin/knobs` use."""

    label: str
    meaning: str
    whole: bool  # a count from 1, which is searched by ratio; otherwise a share, above 0 and at most 1
    _at_most: str | None

    SEQUENCES = "maxNumSeqs", "Sequences", "Most requests running at once", True, "maxNumBatchedTokens"
    BUDGET = "maxNumBatchedTokens", "Budget", "Most tokens in one step", True
    CHUNK = "chunkSize", "Chunk", "Most prompt tokens of one request in one step", True, "maxNumBatchedTokens"
    MEMORY = "gpuMemoryUtilization", "Memory", "Share of the memory for weights, a step and the KV cache"

    def __new__(
        cls, name: str, label: str = "", meaning: str = "", whole: bool = False, at_most: str | None = None
    ) -> Self:
        knob = str.__new__(cls, name)
        knob._value_, knob.label, knob.meaning, knob.whole, knob._at_most = (
            name,
            label,
            meaning,
            whole,
            at_most,
        )
        return knob

    @property
    def at_most(self) -> "Knob | None":
        """The knob that this one may not pass."""
        return Knob(self._at_most) if self._at_most else None

    @property
    def at_least(self) -> "list[Knob]":
        """The knobs that may not pass this one."""
        return [knob for knob in Knob if knob.at_most is self]

    @cached_property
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
        for knob in Knob:
            if (limit := knob.at_most) and self[knob] > self[limit]:
                raise SettingError(f"{knob} ({self[knob]}) must be at most {limit} ({self[limit]})")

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
        for limit in (knob for knob in Knob if knob.at_least):
            values.setdefault(limit, max(default[limit], *(values.get(knob, 1) for knob in limit.at_least)))
            for knob in limit.at_least:
                values.setdefault(knob, min(default[knob], values[limit]))
        return default.updated(values)

    def updated(self, changes: Mapping[Any, Any]) -> Self:
        if unknown := [name for name in changes if name not in list(Knob)]:
            raise SettingError(f"{str(unknown[0])[:64]!r} is not a knob; the knobs are {', '.join(Knob)}")
        return replace(self, **{Knob(name).attribute: value for name, value in changes.items()})

    def by_name(self) -> dict[str, float]:
        return {knob.value: self[knob] for knob in Knob}


def _check_value(knob: Knob, value: object) -> None:
    if not knob.whole:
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
        if not knob.whole:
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
