"""Requests as their clients saw them: one by one, and as a table that a pass can read quickly."""

import math
import struct
from array import array
from bisect import bisect_right
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import Self
from zlib import crc32

import numpy as np
from numpy.typing import NDArray

from setpoint_tuner.evidence import Floats, Mask

_COLUMNS = np.dtype(
    [(name, "<f8") for name in ("arrival", "dispatch", "first_token", "last_token", "end", "sent")]
    + [(name, "<i8") for name in ("engine", "prompt", "output", "cached", "choices", "gaps")]
    + [(name, "?") for name in ("is_ok", "is_failed", "is_lost", "is_rejected", "is_judged")]
)
_ROW = struct.Struct("<6d6q5?")
_STREAMS_LEFT_OPEN = 0.02  # of the requests in a cohort, or one endless answer would hold up every decision


@dataclass(frozen=True, slots=True)
class Outcome:
    """One request, as its client saw it."""

    arrival: float
    end: float | None = None  # None while it is open
    ending: str | None = None  # ok, failed, shed, rejected or abandoned
    engine: str | None = None  # the URL that it went to
    first_token: float | None = None
    last_token: float | None = None
    gaps_ms: Sequence[float] = ()  # kept shortest first
    dispatch: float | None = None  # when it left the gateway's queue
    counted: bool = True  # False for batch work, and for what a tenant sent beyond its share
    # From its engine's records, so 0 until it has ended there. With several choices, these are their means.
    prompt_tokens: int = 0
    output_tokens: int = 0
    cached_tokens: int = 0
    choices: int = 1
    diverted: bool = False  # it was a canary's, which had no room for it
    prefixes: bytes = b""  # its record's hashes
    row: bytes = field(init=False, repr=False, compare=False)

    def __post_init__(self) -> None:
        times = (self.arrival, self.dispatch, self.first_token, self.last_token, self.end, self.arrival)
        lengths = (self.prompt_tokens, self.output_tokens, self.cached_tokens)
        ending = self.ending
        flags = (ending == "ok", ending == "failed", self.was_lost, ending == "rejected", self.is_judged)
        moments = [math.inf if each is None else each for each in times]
        row = _ROW.pack(*moments, _number_of(self.engine), *lengths, self.choices, len(self.gaps_ms), *flags)
        object.__setattr__(self, "row", row)
        object.__setattr__(self, "gaps_ms", array("f", sorted(self.gaps_ms)))

    @property
    def is_judged(self) -> bool:
        return self.counted and self.ending != "rejected"

    @property
    def was_lost(self) -> bool:
        return self.ending in ("failed", "shed")


class Requests:
    """Outcomes as columns, in order of arrival. The time of what hasn't happened is infinite."""

    def __init__(self, rows: NDArray[np.void], outcomes: NDArray[np.object_]) -> None:
        self._rows, self._outcomes = rows, outcomes
        self.engine: NDArray[np.int64] = rows["engine"]  # a number for its URL
        self.arrival: Floats = rows["arrival"]
        self.sent: Floats = rows["sent"]  # its arrival at the gateway, which `in_engine` keeps
        self.dispatch: Floats = rows["dispatch"]
        self.first_token: Floats = rows["first_token"]
        self.last_token: Floats = rows["last_token"]
        self.end: Floats = rows["end"]
        self.prompt: NDArray[np.int64] = rows["prompt"]
        self.output: NDArray[np.int64] = rows["output"]
        self.cached: NDArray[np.int64] = rows["cached"]
        self.choices: NDArray[np.int64] = rows["choices"]
        self.gaps: NDArray[np.int64] = rows["gaps"]
        self.is_ok: Mask = rows["is_ok"]
        self.is_lost: Mask = rows["is_lost"]
        self.is_judged: Mask = rows["is_judged"]
        self.is_failed: Mask = rows["is_failed"]
        self.is_rejected: Mask = rows["is_rejected"]

    @classmethod
    def of(cls, outcomes: "Sequence[Outcome] | Requests") -> "Requests":
        if isinstance(outcomes, Requests):
            return outcomes
        rows = np.frombuffer(b"".join([each.row for each in outcomes]), _COLUMNS)
        return cls(rows, np.fromiter(outcomes, object, len(outcomes)))[rows["arrival"].argsort(kind="stable")]

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, chosen: Mask | NDArray[np.intp] | slice) -> Self:
        rows = self._rows.view(f"V{_COLUMNS.itemsize}")[chosen]  # whole rows copy far faster than fields
        return type(self)(rows.view(_COLUMNS), self._outcomes[chosen])

    @property
    def is_open(self) -> Mask:
        return np.isinf(self.end)

    @property
    def is_queued(self) -> Mask:
        return self.is_open & np.isinf(self.dispatch)

    @property
    def is_shed(self) -> Mask:
        return self.is_lost & ~self.is_failed

    @property
    def is_load(self) -> Mask:
        """An engine ran it, or should have."""
        return self.is_judged | ~(self.is_rejected | self.is_lost)

    @property
    def has_lengths(self) -> Mask:
        return (self.prompt > 0) & (self.output > 0)

    def went_to(self, urls: Collection[str | None]) -> Mask:
        """None stands for those that never left the gateway."""
        return np.isin(self.engine, [_number_of(url) for url in urls])

    def gaps_over(self, seconds: float) -> Floats:
        limit = 1000 * seconds
        return np.array([len(each) - bisect_right(each, limit) for each in self._gaps_ms()], float)

    def all_gaps(self) -> Floats:
        return np.divide(np.frombuffer(b"".join(self._gaps_ms()), np.float32), 1000, dtype=np.float64)

    def _gaps_ms(self) -> "list[array[float]]":
        return [each.gaps_ms for each in self._outcomes.tolist()]

    def prefixes(self) -> list[bytes]:
        return [each.prefixes for each in self._outcomes.tolist()]

    def whole(self) -> Self:
        """Those before the first that is still open. Slow ones end last, so later ones would flatter."""
        is_unanswered = np.logical_or.accumulate(self.is_open & np.isinf(self.first_token))
        is_few = self.is_open.cumsum() <= _STREAMS_LEFT_OPEN * np.arange(1, len(self) + 1)
        return self[: np.flatnonzero(is_few & ~is_unanswered).max(initial=-1) + 1]

    def in_engine(self) -> Self:
        """As if each had arrived when it left the gateway's queue."""
        rows = self._rows.copy()
        rows["arrival"] = np.where(np.isfinite(self.dispatch), self.dispatch, self.arrival)
        return type(self)(rows, self._outcomes)[rows["arrival"].argsort(kind="stable")]

    def mean_open(self, starts: Floats, since: float, now: float) -> float:
        """How many had started and not yet ended, on average."""
        seconds = np.minimum(self.end, now) - np.maximum(starts, since)
        return float(seconds[seconds > 0].sum()) / max(now - since, 1e-9)


def _number_of(url: str | None) -> int:
    return crc32((url or "").encode(errors="replace"))
