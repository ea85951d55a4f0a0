"""Reads a column of numbers or of times. Its spelling is judged from the whole column, not one cell."""

import math
import re
import statistics
import warnings
from collections.abc import Sequence
from datetime import UTC, datetime
from itertools import pairwise

from dateutil import parser as dates

from setpoint_tuner.traces.columns import SECONDS_IN
from setpoint_tuner.traces.errors import TraceError

_NUMBER = re.compile(r"[-+]?[0-9.,]{1,40}(?:[eE][-+]?[0-9]{1,3})?")
_SPACING = str.maketrans("", "", " _'\N{RIGHT SINGLE QUOTATION MARK}")
_GROUPED = re.compile(r"[-+]?[1-9][0-9]{0,2}([.,])[0-9]{3}")
_DAY_AND_MONTH = re.compile(r"([0-9]{1,2})([/.-])([0-9]{1,2})\2([0-9]{4}|[0-9]{2})(?![0-9])")
_MINUTES_ONLY = re.compile(r"[0-9]{1,2}:[0-9]{2}[.,][0-9]+")
_TIME_OF_DAY = re.compile(r"[0-9]{1,2}:")
_COMPACT_DATE = re.compile(r"20[0-9]{2}[01][0-9][0-3][0-9][0-2][0-9]([0-5][0-9]){2}(\.[0-9]+)?")
_LONGEST_TIME, _LATEST, _DAY = 64, 1e11, 86400
_EPOCH_SECONDS = (5e8, 5e9)  # 1985 to 2128
_SPREADSHEET_DAYS = (36526, 73051)  # 2000 to 2100


def read_numbers(cells: Sequence[str], *, undecided_mark: str | None) -> list[float | None]:
    """`undecided_mark` is the decimal mark if the column doesn't show one. None makes that an error."""
    texts = [text if _NUMBER.fullmatch(text := cell.translate(_SPACING)) else "" for cell in cells]
    mark = _decimal_mark([text for text in texts if "," in text or "." in text], undecided_mark)
    table = str.maketrans({",": None, ".": None} | ({mark: "."} if mark else {}))

    def number(text: str) -> float | None:
        try:
            value = float(text.translate(table))
        except ValueError:
            return None
        return value if math.isfinite(value) else None

    return [number(text) for text in texts]


def _decimal_mark(marked: Sequence[str], undecided: str | None) -> str:
    """Empty if marks only group thousands."""
    votes = {
        text[max(text.rfind(","), text.rfind("."))]
        for text in marked
        if not _GROUPED.fullmatch(text) and 1 in (text.count(","), text.count("."))
    }
    if len(votes) > 1:
        raise TraceError("a column has both decimal points and decimal commas; use one of them")
    if votes:
        return votes.pop()
    if not marked or not all(map(_GROUPED.fullmatch, marked)):
        return ""
    if undecided is None:
        raise TraceError(f"{marked[0]!r} could be a fraction or thousands; save times without grouped digits")
    return undecided


def read_counts(cells: Sequence[str]) -> list[float | None]:
    """A count has no fraction, so 1.234 is thousands, unless every cell ends in .000."""
    endings = {cell[-4:] for cell in cells if cell[:1].isdigit()}
    return read_numbers(cells, undecided_mark=min(endings)[0] if endings in ({".000"}, {",000"}) else "")


def read_times(
    cells: Sequence[str],
    *,
    unit: str | None,
    named_unit: str | None,
    separator: str | None,
    is_mooncake: bool,
) -> tuple[list[float | None], str | None]:
    """In seconds, and the unit that was assumed, if one had to be."""
    if all(_COMPACT_DATE.fullmatch(cell) for cell in cells if cell):
        cells = [cell and f"{cell[:8]}T{cell[8:]}" for cell in cells]
    if sum(bool(_NUMBER.fullmatch(cell.translate(_SPACING))) for cell in cells) <= sum(map(bool, cells)) / 2:
        return _read_dates(cells), None
    numbers = read_numbers(
        cells, undecided_mark=None if separator in (";", "\t", "|") and _has_comma(cells) else "."
    )
    known = [number for number in numbers if number is not None] or [0]
    middle, span = statistics.median(known), max(known) - min(known)
    since_epoch = [name for name, size in SECONDS_IN.items() if _within(middle * size, _EPOCH_SECONDS)]
    told = unit or next(iter(since_epoch), named_unit)
    if not told and _within(middle, _SPREADSHEET_DAYS) and 0 < span < len(known) / 50:
        return [number and round(number * 86400, 3) for number in numbers], "a spreadsheet's days"
    in_ms = not told and is_mooncake and all(number % 1 == 0 for number in known)
    size = SECONDS_IN[told or ("ms" if in_ms else "s")]
    times = [None if number is None or abs(number * size) > _LATEST else number * size for number in numbers]
    return times, None if told else "milliseconds, as in Mooncake's traces" if in_ms else "seconds"


def _has_comma(cells: Sequence[str]) -> bool:
    return any("," in cell for cell in cells)


def _within(value: float, ends: tuple[float, float]) -> bool:
    return ends[0] <= value <= ends[1]


def _read_dates(cells: Sequence[str]) -> list[float | None]:
    if cut := next((cell for cell in cells if _MINUTES_ONLY.fullmatch(cell)), None):
        raise TraceError(
            f"times such as {cut!r} have lost their date and hour, as in a spreadsheet's default format; "
            "save them in full"
        )
    day_first = _is_day_first({match[0]: match for cell in cells if (match := _DAY_AND_MONTH.match(cell))})
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", dates.UnknownTimezoneWarning)  # only differences in time matter
        parsed = {cell: _read_date(cell, day_first) for cell in set(cells)}
    times = [parsed[cell] for cell in cells]
    return (
        _across_midnight(times) if all(_TIME_OF_DAY.match(cell) for cell in cells if parsed[cell]) else times
    )


def _across_midnight(times: list[float | None]) -> list[float | None]:
    """Times of day with no date start after their longest pause, wherever on the clock that is."""
    known = sorted(time for time in times if time is not None) or [0]
    _, start = max((later - earlier, later) for earlier, later in pairwise([known[-1] - _DAY, *known]))
    return [time + _DAY if time is not None and time < start else time for time in times]


def _is_day_first(days: dict[str, re.Match[str]]) -> bool:
    if any(int(match[1]) > 12 or match[2] == "." for match in days.values()):
        return True
    if len(days) > 1 and not any(int(match[3]) > 12 for match in days.values()):
        raise TraceError(
            f"in {min(days)!r} the day could be first or the month; save dates as year-month-day"
        )
    return False


def _read_date(cell: str, day_first: bool) -> float | None:
    if not 0 < len(cell) <= _LONGEST_TIME:
        return None
    try:
        try:
            moment = datetime.fromisoformat(cell)
        except ValueError:
            if ":" not in cell:  # dateutil would make a date of almost anything
                return None
            is_day_first = day_first and bool(_DAY_AND_MONTH.match(cell))
            moment = dates.parse(cell, dayfirst=is_day_first, default=datetime(2000, 1, 1))
        return (moment if moment.tzinfo else moment.replace(tzinfo=UTC)).timestamp()
    except (ValueError, OverflowError, ArithmeticError):
        return None
