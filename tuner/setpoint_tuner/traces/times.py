"""Reads a column of times, as seconds. What the file states comes first, and doubt is an error."""

import re
from collections.abc import Sequence
from datetime import datetime, tzinfo
from functools import cache
from itertools import pairwise
from statistics import median_low

from dateutil import parser, tz

from setpoint_tuner.traces.columns import SECONDS_IN
from setpoint_tuner.traces.errors import TraceError
from setpoint_tuner.traces.numbers import is_number, read_numbers

Times = list[float | None]

_HOUR, _DAY, _LATEST = SECONDS_IN["h"], SECONDS_IN["d"], 1e11
_EPOCH_SECONDS = (9.4e8, 5e9)  # 2000 to 2128
_SPREADSHEET_DAYS = (36526, 73051)  # 2000 to 2100
LONGEST_TRACE = 1e8  # three years
_SHORTEST_PAUSE = 1e-4  # that one server's requests typically have between them
_COMPACT_DATE = re.compile(r"20[0-9]{2}[01][0-9][0-3][0-9][0-2][0-9]([0-5][0-9]){2}(\.[0-9]+)?")
_DAY_AND_MONTH = re.compile(r"([0-9]{1,2})([/.-])([0-9]{1,2})\2([0-9]{4}|[0-9]{2})(?![0-9])")
_DATE_OR_TIME = re.compile("[0-9]:[0-9]|[0-9]{4}-?[0-9]{2}-?[0-9]{2}")  # dateutil takes almost anything
_FRACTION = re.compile(r"(?:(?<=:[0-9]{2}:[0-9]{2})|(?<=[0-9]{6}))[.,]([0-9]{1,6})[0-9]*")


def read_times(
    cells: Sequence[str], *, unit: str | None, separator: str | None, is_mooncake: bool
) -> tuple[Times, str | None]:
    """With the unit that was assumed, if one had to be."""
    filled, assumed = set(cells) - {""}, None
    if sum(is_number(cell) and not _COMPACT_DATE.fullmatch(cell) for cell in filled) <= len(filled) / 2:
        times = _read_dates(cells)
    else:
        # Spreadsheets that group digits with points also save with semicolons.
        in_doubt = separator == ";" or (separator in ("\t", "|") and any("." not in cell for cell in filled))
        numbers = read_numbers(cells, undecided_mark=None if in_doubt else ".")
        if not unit:
            unit, assumed = _unstated_unit(
                sorted({each for each in numbers if each is not None}), is_mooncake
            )
        times = [_as_seconds(number, unit) for number in numbers]
    # A few are damage, to be skipped. More are a spelling, and the rest would be only part of the traffic.
    unread = {cell: None for cell, time in zip(cells, times, strict=True) if cell and time is None}
    if unread and (len(unread) == len(filled) or len(unread) > max(2, len(filled) / 10)):
        raise TraceError(
            f"times such as {next(iter(unread))[:80]!r} can't be read; "
            "save them all as seconds, or all as dates such as 2024-03-14T09:30:00.250Z"
        )
    return times, assumed


def _as_seconds(number: float | None, unit: str) -> float | None:
    if number is None or abs(seconds := number * SECONDS_IN[unit]) > _LATEST:
        return None
    return round(seconds, 3) if unit == "d" else seconds  # a spreadsheet's clock is no finer


def _unstated_unit(numbers: Sequence[float], is_mooncake: bool) -> tuple[str, str | None]:
    """From distinct numbers in order. With what to tell the user, unless they count from the epoch."""
    middle, is_whole = median_low(numbers or [0]), all(number % 1 == 0 for number in numbers)
    pause = median_low([later - earlier for earlier, later in pairwise(numbers)] or [0])
    epoch_units = {
        unit
        for unit in ("s", "ms", "us", "ns")
        if any(_EPOCH_SECONDS[0] <= number * SECONDS_IN[unit] <= _EPOCH_SECONDS[1] for number in numbers)
    }
    if not is_whole and _SPREADSHEET_DAYS[0] <= middle <= _SPREADSHEET_DAYS[1] and pause * _DAY <= _HOUR:
        if pause < _SHORTEST_PAUSE:
            return "d", "a spreadsheet's days"
        raise TraceError(
            f"times such as {middle} could be seconds or a spreadsheet's days; give --time-unit s or d"
        )
    if len(epoch_units) > 1 and pause < _HOUR:
        raise TraceError(f"its times run from {numbers[0]:.0f} to {numbers[-1]:.0f}; save all in one unit")
    if middle > LONGEST_TRACE:
        unit, assumed = min(epoch_units, default=None), None
    elif is_mooncake and is_whole:
        unit, assumed = "ms", "milliseconds, as in Mooncake's traces"
    else:
        unit, assumed = "s", "seconds"
    if not unit or len(epoch_units) > 1 or (is_whole and pause * SECONDS_IN[unit] > _HOUR):
        raise TraceError(f"times such as {middle:.0f}, {pause:g} apart, have no clear unit; give --time-unit")
    return unit, assumed


def _read_dates(cells: Sequence[str]) -> Times:
    if cut := next((cell for cell in cells if re.fullmatch("[0-9]+:[0-9]{2}([.,][0-9]+)?", cell)), None):
        raise TraceError(
            f"times such as {cut[:80]!r} have lost their date and hour, as in a spreadsheet's default "
            "format, or their seconds; save them in full"
        )
    day_first = _is_day_first({match[0]: match for cell in cells if (match := _DAY_AND_MONTH.match(cell))})
    zones = dict[str, int | None]()

    def zone(name: str | None, offset: int | None) -> tzinfo:
        if name:
            zones[name] = offset
        return tz.tzoffset(name, offset or 0)  # only differences in time matter

    @cache  # dateutil is slow, and many requests share a second
    def whole_second(text: str) -> float:
        is_day_first = day_first and bool(_DAY_AND_MONTH.match(text))
        text = re.sub("(GMT|UTC)(?=[-+])", "", text)  # dateutil would take GMT+1 to be west of Greenwich
        return parser.parse(
            text, dayfirst=is_day_first, default=datetime(2000, 1, 1), tzinfos=zone
        ).timestamp()

    def read(cell: str) -> float | None:
        if len(cell) > 80 or not _DATE_OR_TIME.search(cell):
            return None
        fraction = _FRACTION.search(cell)
        try:
            return whole_second(_FRACTION.sub("", cell)) + (float(f".{fraction[1]}") if fraction else 0)
        except (ValueError, ArithmeticError):
            return None

    times = list(map(read, cells))
    if len(zones) > 1 and None in zones.values():
        raise TraceError(f"its times are in {' and '.join(sorted(zones))}; save them with offsets, or in UTC")
    has_dates = any(
        time and not re.match("[0-9]{1,2}:", cell) for cell, time in zip(cells, times, strict=True)
    )
    return times if has_dates else _across_midnight(times)


def _is_day_first(days: dict[str, re.Match[str]]) -> bool:
    if any(int(match[1]) > 12 or match[2] == "." for match in days.values()):
        return True
    if len(days) > 1 and not any(int(match[3]) > 12 for match in days.values()):
        raise TraceError(
            f"in {min(days)!r} the day could be first or the month; save dates as year-month-day"
        )
    return False


def _across_midnight(times: Times) -> Times:
    """Times of day with no date start after their longest pause, wherever on the clock that is."""
    known = sorted(time for time in times if time is not None) or [0]
    _, start = max((later - earlier, later) for earlier, later in pairwise([known[-1] - _DAY, *known]))
    return [time + _DAY if time is not None and time < start else time for time in times]
