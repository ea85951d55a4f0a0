"""The settings that move while the engine serves, and the capacity that they move within."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from enum import StrEnum
from functools import cached_property
from typing import Any, NamedTuple, Self

from setpoint_engine.core.errors import SettingError


class _Row(NamedTuple):
    label: str
    meaning: str
    default: float
    least: int = 1  # of a count
    most: float | str = 1.0  # a number, or the knob whose capacity it is held to
    at_most: str | None = None
    needs: str | None = None


_BUDGET = "maxNumBatchedTokens"


class Knob(StrEnum):
    """The table of knobs, by the names that manifests and `/admin/knobs` use.

    The resource's fields and rules, the flags, status and the search are all made from it.
    """

    label: str
    meaning: str
    default: Any
    whole: bool  # a count; otherwise a share, above 0 and at most 1
    least: int
    most: float | str
    needs: str | None  # the setting without which an engine doesn't have this knob
    _at_most: str | None

    SEQUENCES = (
        "maxNumSeqs",
        _Row("Sequences", "Most requests running at once", 64, most="maxNumSeqs", at_most=_BUDGET),
    )
    BUDGET = _BUDGET, _Row("Budget", "Most tokens in one step", 2048, most=_BUDGET)
    CHUNK = (
        "chunkSize",
        _Row("Chunk", "Most prompt tokens of one request in one step", 512, most=_BUDGET, at_most=_BUDGET),
    )
    MEMORY = (
        "gpuMemoryUtilization",
        _Row("Memory", "Share of the memory for weights, a step and the KV cache", 0.9),
    )
    SPECULATION = (
        "numSpeculativeTokens",
        _Row(
            "Draft",
            "Most tokens drafted for one request in one step",
            4,
            least=0,
            most=16,
            needs="speculative",
        ),
    )

    def __new__(cls, name: str, row: _Row | None = None) -> Self:
        assert row
        knob = str.__new__(cls, name)
        knob._value_, knob.whole = name, isinstance(row.default, int)
        knob.label, knob.meaning, knob.default, knob.least, knob.most, knob._at_most, knob.needs = row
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
    """Iterating gives the knobs that this engine has."""

    max_num_seqs: int = Knob.SEQUENCES.default
    max_num_batched_tokens: int = Knob.BUDGET.default
    chunk_size: int = Knob.CHUNK.default
    gpu_memory_utilization: float = Knob.MEMORY.default
    num_speculative_tokens: int | None = None

    def __post_init__(self) -> None:
        for knob in self:
            _check_value(knob, getattr(self, knob.attribute))
        for knob in self:
            if (limit := knob.at_most) and self[knob] > self[limit]:
                raise SettingError(f"{knob} ({self[knob]}) must be at most {limit} ({self[limit]})")

    def __iter__(self) -> Iterator[Knob]:
        return (knob for knob in Knob if not knob.needs or getattr(self, knob.attribute) is not None)

    def __getitem__(self, knob: Knob) -> float:
        return getattr(self, knob.attribute) or 0

    def __str__(self) -> str:
        return " ".join(f"{knob}={self[knob]}" for knob in self)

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
            raise SettingError(f"{str(unknown[0])[:64]!r} is not a knob; the knobs are {', '.join(self)}")
        for name, value in changes.items():
            _check_value(Knob(name), value)
        return replace(self, **{Knob(name).attribute: value for name, value in changes.items()})

    def by_name(self) -> dict[str, float]:
        return {knob.value: self[knob] for knob in self}

    def as_for(self, engine: "Knobs") -> Self:
        """With just the knobs that an engine has, which in a rollout may be more or fewer than these."""
        ours = self.by_name()
        values = {knob.attribute: ours.get(knob, engine[knob]) if knob in engine else None for knob in Knob}
        return replace(self, **values)  # type: ignore[arg-type]


def _check_value(knob: Knob, value: object) -> None:
    if not knob.whole:
        if isinstance(value, bool) or not isinstance(value, int | float) or not 0 < value <= 1:
            raise SettingError(f"{knob} must be a number above 0 and at most 1, not {value!r:.64}")
    elif isinstance(value, bool) or not isinstance(value, int) or value < knob.least:
        raise SettingError(f"{knob} must be a whole number of at least {knob.least}, not {value!r:.64}")


@dataclass(frozen=True)
class Capacity:
    """Fixed when the engine starts."""

    max_num_seqs: int = 1024
    max_num_batched_tokens: int = 32768

    def ceiling(self, knob: Knob) -> float:
        most: float = getattr(self, Knob(knob.most).attribute) if isinstance(knob.most, str) else knob.most
        return most

    def in_full(self, share: float) -> Knobs:
        budget = self.max_num_batched_tokens
        return Knobs(min(self.max_num_seqs, budget), budget, budget, share)

    def check(self, knobs: Knobs) -> None:
        for knob in knobs:
            if knobs[knob] > (most := self.ceiling(knob)):
                raise SettingError(
                    f"{knob} must be from {knob.least} to {most}, the engine's capacity, not {knobs[knob]}"
                )
