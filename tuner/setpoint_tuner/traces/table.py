"""From a file's bytes to a header and rows of text, however it was saved."""

import csv
import gzip
import io
import json
import re
import unicodedata
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

from setpoint_tuner.traces.columns import count_needed
from setpoint_tuner.traces.errors import TraceError

MOST_BYTES, MOST_ROWS = 64 << 20, 1_000_000
_SEPARATORS = ",;\t| "
_HEADER_WITHIN_LINES, _LONGEST_HEADER = 50, 10_000
_MOST_KEYS = 256
_OTHER_FORMATS = {
    b"PK\x03\x04": "a workbook or a ZIP archive",
    b"\xd0\xcf\x11\xe0": "a workbook",
    b"PAR1": "Parquet",
}


@dataclass(frozen=True)
class Table:
    header: list[str]
    rows: list[tuple[int, list[str]]]  # a line's number, and its cells; a damaged line has none
    separator: str | None  # None for JSON


def read_table(path: Path) -> Table:
    text = _decode(_read(path))
    if not text.strip():
        raise TraceError("it is empty")
    if text.count("\n") > 2 * MOST_ROWS:
        raise TraceError(_TOO_MANY_ROWS)
    is_json = re.match(r'(?:.*\n){0,5}?\s*(?:\[\s*)?\{\s*"', text[:_LONGEST_HEADER])
    table = _from_json(text) if is_json else _from_csv(text)
    if len(table.rows) > MOST_ROWS:
        raise TraceError(_TOO_MANY_ROWS)
    return table


_TOO_MANY_ROWS = f"a trace must have at most {MOST_ROWS:,} rows; a busy hour is enough"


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


def _decode(content: bytes) -> str:
    try:
        text = content.decode(json.detect_encoding(content))  # knows UTF-16 and 32, with a BOM or without
    except UnicodeDecodeError:
        text = content.decode("cp1252", errors="replace")
    if not text.isascii():
        text = re.sub("[\ufeff\u200b-\u200f]", "", unicodedata.normalize("NFKC", text))
    return text.replace("\r\n", "\n").replace("\r", "\n").rstrip("\0\x1a")


def _from_csv(text: str) -> Table:
    lines = io.StringIO(text)
    start = [line[:_LONGEST_HEADER] for line in islice(lines, _HEADER_WITHIN_LINES)]
    try:
        guesses = (
            (
                count_needed(_cells(next(csv.reader([line], delimiter=separator, skipinitialspace=True)))),
                number,
                separator,
            )
            for number, line in enumerate(start)
            for separator in _SEPARATORS
        )
        _, skipped, separator = max(guesses, key=lambda guess: guess[0])
        lines.seek(0)
        reader = csv.reader(islice(lines, skipped, None), delimiter=separator, skipinitialspace=True)
        header, rows = _cells(next(reader)), []
        overlong: list[int] = []  # the first and the last such line
        for row in islice(reader, 2 * MOST_ROWS):
            cells = _cells(row)
            if any(cells) and cells != header and not _is_remark(cells):  # joined files repeat a header
                if any(cells[len(header) :]):
                    cells, overlong = [], [*overlong[:1], skipped + reader.line_num]
                if separator.join(row).count("\n") > 1 and any(cell.count(separator) > 50 for cell in row):
                    raise TraceError(
                        f"a quote that is never closed runs on to line {skipped + reader.line_num}"
                    )
                rows.append((skipped + reader.line_num, cells))
    except csv.Error as error:
        raise TraceError(f"it isn't valid CSV; look for a quote that is never closed ({error})") from None
    if sum(not cells for _, cells in rows) > len(rows) / 10:  # more than a damaged line here and there
        raise TraceError(
            f"line {overlong[0]} has more cells than the header; "
            f"put quotes around values that hold {separator!r}"
        )
    return Table(header, rows, separator)


def _is_remark(cells: list[str]) -> bool:
    """A comment, a Markdown fence, or a spreadsheet's row of totals. #REF! and its like are damaged cells."""
    return bool(re.match(r"(?i)#(?![a-z/0]+[!?]$|n/a$)|```|(grand )?(totals?|sum|average|mean):?$", cells[0]))


def _cells(row: list[str]) -> list[str]:
    """Spreadsheets mark a value as text with an apostrophe, or as ="value"."""
    return [cell.strip().removeprefix("=").strip("\"'").strip() for cell in row]


def _from_json(text: str) -> Table:
    records = [(number, dict(_flattened(record))) for number, record in islice(_records(text), MOST_ROWS + 1)]
    header = list(dict.fromkeys(key for _, record in records for key in record))
    if len(header) > _MOST_KEYS:
        raise TraceError(f"its records must have at most {_MOST_KEYS} different fields")
    return Table(header, [(n, [record.get(key, "") for key in header]) for n, record in records], None)


def _records(text: str) -> Iterator[tuple[int, Any]]:
    """One on each line, or spread over lines, or in an array, which may be an object's `requests`."""
    decoder, start = json.JSONDecoder(parse_float=str, parse_int=str), re.compile(r"[\[{]")
    position, line = 0, 1
    while opening := start.search(text, position):
        line += text.count("\n", position, opening.start())
        line_end = text.find("\n", opening.start()) + 1 or len(text)
        try:
            # The line alone is tried first: an error in the whole text costs a pass over all of it.
            piece = text[opening.start() : line_end]
            is_whole = not piece.rstrip().endswith(("[", "{"))
            value, end = decoder.raw_decode(piece) if is_whole else decoder.raw_decode(text, opening.start())
            position = end + opening.start() * is_whole
        except (ValueError, RecursionError):
            if text[opening.start()] == "[":  # read its objects one by one
                position = opening.end()
                continue
            if not is_whole:
                raise TraceError(f"the JSON object that starts on line {line} is damaged") from None
            value, position = _without_trailing_commas(decoder, piece), line_end
        if isinstance(value, dict) and isinstance(value.get("requests"), list):
            value = value["requests"]
        yield from ((line, each) for each in (value if isinstance(value, list) else [value]))
        line += text.count("\n", opening.start(), position)


def _without_trailing_commas(decoder: json.JSONDecoder, line: str) -> Any:
    try:
        return decoder.raw_decode(re.sub(r",\s*(?=[]}])", "", line))[0]
    except (ValueError, RecursionError):
        return {}  # to be counted as skipped


def _flattened(record: Any) -> Iterator[tuple[str, str]]:
    for key, value in record.items() if isinstance(record, dict) else ():
        if key.lower() in ("usage", "prompt_tokens_details"):
            yield from _flattened(value)
        elif isinstance(value, str | list):
            yield key.strip().lower(), str(value).strip()
