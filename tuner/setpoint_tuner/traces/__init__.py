"""Reads a trace: CSV or JSON Lines, with a time and two lengths for each request."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import groupby, pairwise
from pathlib import Path
from statistics import median_low
from typing import NamedTuple

from setpoint_tuner.traces.columns import find_columns, is_mooncakes, unit_in
from setpoint_tuner.traces.errors import TraceError
from setpoint_tuner.traces.numbers import read_counts
from setpoint_tuner.traces.prefixes import USUAL_SPAN, span_of
from setpoint_tuner.traces.table import Table, read_tables
from setpoint_tuner.traces.times import LONGEST_TRACE, read_times
from setpoint_tuner.workload import Arrival

__all__ = ["Trace", "TraceError", "read_trace"]

_MOST_TOKENS = 1 << 24
_TIED_SHARE = 0.1  # with more rows than this sharing their time, the clock is taken to be coarse


@dataclass(frozen=True)
class Trace:
    requests: list[Arrival]  # in order, from time 0
    skipped: Counter[str]  # rows, by why they can't be served
    notes: list[str]  # what was assumed
    skipped_tokens: int = 0
    is_steady: bool = False  # it was drawn at one rate, so its busiest minutes are only chance

    def within(self, longest: int) -> "Trace":
        fitting = [each for each in self.requests if each.prompt_tokens + each.output_tokens <= longest]
        too_long = Counter({f"longer than {longest:,} tokens": len(self.requests) - len(fitting)})
        skipped_tokens = self.skipped_tokens + _tokens_in(self.requests) - _tokens_in(fitting)
        return replace(
            self, requests=fitting, skipped=self.skipped + too_long, skipped_tokens=skipped_tokens
        )._usable()

    @property
    def cautions(self) -> list[str]:
        """Its notes, and how much is missing where a count of rows would hide that."""
        share = self.skipped_tokens / (self.skipped_tokens + _tokens_in(self.requests))
        missing = f"The skipped rows hold {share:.0%} of the trace's tokens, which no figure here counts."
        return [*self.notes, *[missing] * (share >= 0.005)]

    def describe_skipped(self) -> str:
        return ", ".join(f"{count:,} {why}" for why, count in sorted(self.skipped.items()))

    def _usable(self) -> "Trace":
        if not self.requests:
            raise TraceError(f"no row can be served: {self.describe_skipped() or 'it has only a header'}")
        return self


def _tokens_in(requests: Sequence[Arrival]) -> int:
    return sum(each.prompt_tokens + each.output_tokens for each in requests)


class _Row(NamedTuple):
    """Cells by their role."""

    time: str
    prompt: str
    output: str
    cached: str
    prefix: str
    span: str
    date: str
    unit: str


class _Layout(NamedTuple):
    """Rows that have this in common were written alike, so their spelling is judged together."""

    time_name: str
    unit: str | None
    separator: str | None
    is_mooncake: bool


def read_trace(path: Path, time_unit: str | None = None) -> Trace:
    try:
        parts = defaultdict[_Layout, list[_Row]](list)
        for table in read_tables(Path(path)):
            for layout, row in _rows_of(table):
                parts[layout].append(row)
        return _from_parts(parts, time_unit)
    except TraceError as error:
        raise TraceError(f"trace {path}: {error}") from None


def _rows_of(table: Table) -> Iterator[tuple[_Layout, _Row]]:
    columns = find_columns(table.header)
    positions = [columns.get(role) for role in _Row._fields]
    name = table.header[columns["time"]] if "time" in columns else ""
    layout = _Layout(name, unit_in(name), table.separator, is_mooncakes(table.header))
    for number, cells in enumerate(table.rows):
        row = _Row(*(cells[at] if at is not None and at < len(cells) else "" for at in positions))
        if table.separator and not number and cells and not re.search("[0-9]", "".join(cells)):
            layout = layout._replace(unit=unit_in(row.time) or layout.unit)  # a row of units
        elif not row.unit:
            yield layout, row
        elif unit := unit_in(row.unit):
            yield layout._replace(unit=unit), row
        else:
            raise TraceError(f"the time unit {row.unit[:40]!r} isn't one such as s, ms, us or ns")


def _from_parts(parts: dict[_Layout, list[_Row]], time_unit: str | None) -> Trace:
    requests, skipped, notes, names = list[Arrival](), Counter[str](), list[str](), dict[str, int]()
    all_tokens = 0
    for layout, rows in parts.items():
        times, assumed = read_times(
            [
                f"{row.date} {row.time}".strip() if re.match("[0-9]{1,2}:", row.time) else row.time
                for row in rows
            ],
            unit=time_unit or layout.unit,
            separator=layout.separator,
            is_mooncake=layout.is_mooncake,
        )
        notes += [f"Times are read as {assumed}; --time-unit changes that."] * bool(assumed)
        counts = (
            read_counts([getattr(row, role) for row in rows])
            for role in ("prompt", "output", "cached", "span")
        )
        for row, time, prompt, output, cached, span in zip(rows, times, *counts, strict=True):
            all_tokens += int(sum(each for each in (prompt, output) if each and 0 < each <= _MOST_TOKENS))
            if time is None:
                skipped["without a readable time"] += 1
            elif prompt is None or output is None or prompt % 1 or output % 1:
                skipped["without two whole lengths"] += 1
            elif not (0 < prompt <= _MOST_TOKENS and 0 < output <= _MOST_TOKENS):
                skipped[f"with a length outside 1 to {_MOST_TOKENS:,}"] += 1
            else:
                prefix = tuple(names.setdefault(each, len(names)) for each in _ids_in(row.prefix))
                hit = int(min(max(0, cached or 0), prompt - 1))
                stated = int(min(max(0, span or 0), _MOST_TOKENS))
                requests.append(Arrival(time, int(prompt), int(output), prefix, stated, hit))

    middle = median_low([each.arrival for each in requests] or [0])
    if strays := sum(abs(each.arrival - middle) > LONGEST_TRACE for each in requests):  # such as 0, for none
        skipped["with a time that is years from the rest"] = strays
        requests = [each for each in requests if abs(each.arrival - middle) <= LONGEST_TRACE]
    unstated = [each for each in requests if each.prefix and not each.prefix_span]
    if (counted := span_of(unstated) if unstated else USUAL_SPAN) != USUAL_SPAN:
        notes.append(f"By their counts, each of the hash_ids stands for {counted:,} tokens.")
    requests, tick = _in_order(Trace(requests, skipped, notes)._usable().requests)
    if tick:
        notes.append(f"Times fall on ticks of {tick:g} s, so requests are spread evenly within each tick.")
    requests = [replace(each, prefix_span=each.prefix_span or counted) for each in requests]
    return Trace(requests, skipped, list(dict.fromkeys(notes)), all_tokens - _tokens_in(requests))


def _ids_in(cell: str) -> list[str]:
    if cell.lower() in ("nan", "none", "null", "n/a", "na", "-"):
        return []
    return [each.removesuffix(".0") for each in re.findall(r"[^][\s,;|(){}'\"]+", cell)]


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
