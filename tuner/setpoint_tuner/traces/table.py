"""From a file's bytes to headers, each with its rows of text, however the file was saved."""

import csv
import gzip
import io
import json
import re
import unicodedata
import zlib
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

from setpoint_tuner.traces.columns import count_needed, require_columns, roles_of
from setpoint_tuner.traces.errors import TraceError

MOST_BYTES, MOST_ROWS = 64 << 20, 1_000_000
_TOO_MANY_ROWS = f"a trace must have at most {MOST_ROWS:,} rows; a busy hour is enough"
_SEPARATORS = ",;\t| "
_HEADER_WITHIN_LINES, _LONGEST_HEADER = 50, 10_000
_MOST_LAYOUTS = 1000
_JSON_OPENING = re.compile(r"(\[\s*)?\{")
_OTHER_FORMATS = {
    b"PK\x03\x04": "a workbook or a ZIP archive",
    b"\xd0\xcf\x11\xe0": "a workbook",
    b"PAR1": "Parquet",
}


@dataclass(frozen=True)
class Table:
    header: list[str]
    rows: list[list[str]]  # a damaged line has no cells
    separator: str | None  # None for JSON


def read_tables(path: Path) -> list[Table]:
    """Files that were joined have a header each, and JSON records have one for each set of fields."""
    content = _read(path)
    # Only names and numbers are read, so what other cells hold needn't survive.
    text = unicodedata.normalize("NFKC", content.decode(json.detect_encoding(content), errors="replace"))
    text = re.sub("\r\n?", "\n", re.sub("[\ufeff\u200b-\u200f]", "", text)).rstrip("\0\x1a")
    if not text.strip():
        raise TraceError("it is empty")
    if text.count("\n") > 2 * MOST_ROWS:
        raise TraceError(_TOO_MANY_ROWS)
    is_json = re.match(r'(?:.*\n){0,5}?\s*(?:\[\s*)?\{\s*"', text[:_LONGEST_HEADER])
    tables = _from_json(text) if is_json else _from_csv(text)
    if sum(len(table.rows) for table in tables) > MOST_ROWS:
        raise TraceError(_TOO_MANY_ROWS)
    return tables


def _read(path: Path) -> bytes:
    try:
        with path.open("rb") as file:
            content = file.read(MOST_BYTES + 1)
        if content.startswith(b"\x1f\x8b") and len(content) <= MOST_BYTES:
            content = gzip.GzipFile(fileobj=io.BytesIO(content)).read(MOST_BYTES + 1)
    except (OSError, EOFError, zlib.error) as error:
        raise TraceError(getattr(error, "strerror", None) or str(error)) from None
    if len(content) > MOST_BYTES:
        raise TraceError(f"a trace must be at most {MOST_BYTES >> 20} MiB; a busy hour is enough")
    if kind := _OTHER_FORMATS.get(content[:4]):
        raise TraceError(f"it is {kind}; save it as CSV or JSON Lines")
    return content


def _from_csv(text: str) -> list[Table]:
    lines = text.split("\n")
    starts = [_headed(line, _SEPARATORS) for line in lines[:_HEADER_WITHIN_LINES]]
    tables = [max(starts, key=lambda each: count_needed(each.header))]
    unread = islice(enumerate(lines, 1), starts.index(tables[0]) + 1, None)
    try:
        while following := _fill(tables[-1], unread):
            tables.append(following)
    except csv.Error as error:
        raise TraceError(f"it isn't valid CSV; look for a quote that is never closed ({error})") from None
    tables = [table for table in tables if table.rows] or tables[-1:]  # a title can look like a header
    for table in tables:
        require_columns(table.header)
    return tables


def _headed(line: str, separators: str) -> Table:
    """With the separator that makes most of a header of the line."""
    line = line[:_LONGEST_HEADER].replace("\n", " ")
    readings = (
        Table(_cells(next(csv.reader([line], delimiter=each, skipinitialspace=True))), [], each)
        for each in separators
    )
    return max(readings, key=lambda each: count_needed(each.header))


def _fill(table: Table, lines: Iterator[tuple[int, str]]) -> Table | None:
    """Adds the rows up to the next header, and returns that header's table."""
    separator, width, number, overlong, following = str(table.separator), len(table.header), 0, [], None
    texts = (f"{line}\n" for at, line in lines if (number := at))
    for row in csv.reader(texts, delimiter=separator, skipinitialspace=True):
        cells, line = _cells(row), separator.join(row)
        if line.count("\n") > 1 and any(cell.count(separator) > 50 for cell in row):
            raise TraceError(f"a quote that is never closed runs on to line {number}")
        if not any(cells) or cells == table.header:
            continue
        if following := _next_header(cells, line, separator):
            break
        if any(extra := cells[width:]):
            if count_needed(extra) > 1 and extra != table.header[1:]:
                raise TraceError(f"line {number} runs into another header; put a line break before it")
            overlong.append(number)
        if not _is_remark(cells):
            table.rows.append([] if any(extra) else cells)
    if sum(not cells for cells in table.rows) > len(table.rows) / 10:  # more than a damaged line or two
        raise TraceError(
            f"line {overlong[0]} has more cells than the header; "
            f"put quotes around values that hold {separator!r}"
        )
    return following


def _next_header(cells: list[str], line: str, separator: str) -> Table | None:
    """Even one with names that we don't know, since the columns may have moved."""
    if any(re.fullmatch("[0-9][0-9.,]*", cell) for cell in cells):
        return None
    table = _headed(line, separator + _SEPARATORS.strip(" "))
    return table if count_needed(table.header) and sum(map(bool, table.header)) > 2 else None


def _is_remark(cells: list[str]) -> bool:
    """A comment, or a spreadsheet's row of totals. #REF! and its like are damaged cells."""
    return bool(re.match(r"(?i)#(?![a-z/0]+[!?]$|n/a$)|(grand )?(totals?|sum|average|mean):?$", cells[0]))


def _cells(row: list[str]) -> list[str]:
    """Spreadsheets mark a value as text with an apostrophe, or as ="value"."""
    return [cell.strip().removeprefix("=").strip("\"'").strip() for cell in row]


def _from_json(text: str) -> list[Table]:
    try:
        records = list(islice(_records(text), MOST_ROWS + 1))
    except (ValueError, RecursionError) as error:
        # With a record on each line, one that is damaged leaves the others sound.
        is_lines = re.search(r"(?m)^\{.*\},? *$", text)
        records = [each for line in text.split("\n") for each in _records_or_blank(line)] if is_lines else []
        if not any(records):
            raise TraceError(f"its JSON is damaged or cut short: {error}") from None
    layouts = defaultdict[tuple[str, ...], list[list[str]]](list)
    for record in records:
        layouts[tuple(record)].append(list(record.values()))
    if len(layouts) > _MOST_LAYOUTS:
        raise TraceError(f"its records must have at most {_MOST_LAYOUTS:,} different sets of fields")
    require_columns(max(layouts, key=count_needed, default=()))
    return [Table(list(header), rows, None) for header, rows in layouts.items()]


def _records_or_blank(line: str) -> list[dict[str, str]]:
    try:
        return list(_records(line))
    except (ValueError, RecursionError):
        return [{}]  # to be counted as skipped


_DECODER = json.JSONDecoder(parse_float=str, parse_int=str)


def _records(text: str) -> Iterator[dict[str, str]]:
    """One after another or in an array. Each may be a batch, whose `requests` share its time."""
    position = 0
    while opening := _JSON_OPENING.search(text, position):
        value, position = _DECODER.raw_decode(text, opening.start())
        for each in value if isinstance(value, list) else [value]:
            if isinstance(each, dict) and isinstance(each.get("requests"), list):
                batch = dict(_flattened(each | {"requests": None}))
                yield from (_inheriting(dict(_flattened(request)), batch) for request in each["requests"])
            else:
                yield dict(_flattened(each))


def _inheriting(request: dict[str, str], batch: dict[str, str]) -> dict[str, str]:
    """Not a batch's lengths, which would be totals."""
    lacking = {"time", "unit", "span"}.difference(*map(roles_of, request))
    return {name: value for name, value in batch.items() if lacking & roles_of(name).keys()} | request


def _flattened(record: Any) -> Iterator[tuple[str, str]]:
    for key, value in record.items() if isinstance(record, dict) else ():
        if key.lower() in ("usage", "prompt_tokens_details"):
            yield from _flattened(value)
        else:
            yield key.strip().lower(), str(value).strip() if isinstance(value, str | list) else ""
