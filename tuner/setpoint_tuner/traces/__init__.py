"""Reads a trace: CSV or JSON Lines, with a time and two lengths for each request."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import groupby, pairwise
from pathlib import Path
from statistics import median_low

from setpoint_tuner.traces.columns import find_columns, unit_named
from setpoint_tuner.traces.errors import TraceError
from setpoint_tuner.traces.table import Table, read_table
from setpoint_tuner.traces.values import read_counts, read_times
from setpoint_tuner.workload import Arrival

__all__ = ["Trace", "TraceError", "read_trace"]

_MOST_TOKENS = 1 << 24
_TIED_SHARE = 0.1  # with more rows than this sharing their time, the clock is taken to be coarse


@dataclass(frozen=True)
class Trace:
    requests: list[Arrival]  # in order, from time 0
    skipped: Counter[str]  # rows, by why they can't be served
    notes: list[str]  # what was assumed

    def within(self, longest: int) -> "Trace":
        fitting = [each for each in self.requests if each.prompt_tokens + each.output_tokens <= longest]
        too_long = Counter({f"longer than {longest:,} tokens": len(self.requests) - len(fitting)})
        return Trace(fitting, self.skipped + too_long, self.notes)._usable()

    def describe_skipped(self) -> str:
        return ", ".join(f"{count:,} {why}" for why, count in sorted(self.skipped.items()))

    def _usable(self) -> "Trace":
        if not self.requests:
            raise TraceError(f"no row can be served: {self.describe_skipped() or 'it has only a header'}")
        return self


def read_trace(path: Path, time_unit: str | None = None) -> Trace:
    try:
        return _from_table(read_table(Path(path)), time_unit)
    except TraceError as error:
        raise TraceError(f"trace {path}: {error}") from None


def _from_table(table: Table, time_unit: str | None) -> Trace:
    columns = find_columns(table.header)
    if table.separator and table.rows and not re.search("[0-9]", "".join(units := table.rows[0][1])):
        table = replace(table, rows=table.rows[1:])  # a row of units, under the header
        named = unit_named("".join(units[columns.time : columns.time + 1]))
        columns = replace(columns, time_unit=named or columns.time_unit)

    def cells(index: int | None) -> list[str]:
        return [row[index] if index is not None and index < len(row) else "" for _, row in table.rows]

    moments = cells(columns.time)
    if columns.date is not None and all(re.match(r"[0-9]{1,2}:|$", each) for each in moments):
        moments = [f"{day} {time}" for day, time in zip(cells(columns.date), moments, strict=True)]
    times, assumed = read_times(
        moments,
        unit=time_unit,
        named_unit=columns.time_unit,
        separator=table.separator,
        is_mooncake=columns.is_mooncake,
    )
    counts = (read_counts(cells(index)) for index in (columns.prompt, columns.output, columns.cached))

    requests, skipped, names = [], Counter[str](), dict[str, int]()
    for time, prompt, output, cached, spans in zip(times, *counts, cells(columns.prefix), strict=True):
        if time is None:
            skipped["without a readable time"] += 1
        elif prompt is None or output is None or prompt % 1 or output % 1:
            skipped["without two whole lengths"] += 1
        elif not (0 < prompt <= _MOST_TOKENS and 0 < output <= _MOST_TOKENS):
            skipped[f"with a length outside 1 to {_MOST_TOKENS:,}"] += 1
        else:
            prefix = tuple(
                names.setdefault(name, len(names)) for name in re.findall(r"(?<![\w.])-?\w+", spans)
            )
            hit = int(min(max(0, cached or 0), prompt - 1))
            requests.append(Arrival(time, int(prompt), int(output), prefix, cached_tokens=hit))

    notes = [f"Times are read as {assumed}; --time-unit changes that."] if assumed else []
    requests, tick = _in_order(Trace(requests, skipped, notes)._usable().requests)
    if tick:
        notes.append(f"Times fall on ticks of {tick:g} s, so requests are spread evenly within each tick.")
    return Trace(requests, skipped, notes)


def _in_order(requests: Sequence[Arrival]) -> tuple[list[Arrival], float | None]:
    """The file's order never matters. Ties are broken by a hash, so as not to put short requests first."""
    start = min(each.arrival for each in requests)
    ordered = sorted(
        (replace(each, arrival=round(each.arrival - start, 5)) for each in requests),
        key=lambda each: (each.arrival, hash((each.prompt_tokens, each.output_tokens)), len(each.prefix)),
    )
    ticks = sorted({each.arrival for each in ordered})
    if len(ticks) >= (1 - _TIED_SHARE) * len(ordered):
        return ordered, None
    intervals = sorted(later - earlier for earlier, later in pairwise(ticks)) or [1.0]
    tick = round(median_low(intervals[: len(intervals) // 2 + 1]), 3) or intervals[0]
    return sorted(_spread(ordered, tick), key=lambda each: each.arrival), tick


def _spread(requests: Sequence[Arrival], tick: float) -> Iterator[Arrival]:
    for time, group in groupby(requests, key=lambda each: each.arrival):
        tied = list(group)
        yield from (replace(each, arrival=time + tick * index / len(tied)) for index, each in enumerate(tied))
