"""Reads a column of numbers. Its spelling is judged from the whole column, not one cell."""

import math
import re
from collections.abc import Sequence

from setpoint_tuner.traces.errors import TraceError

_NUMBER = re.compile(r"[-+]?[0-9.,]{1,40}(?:[eE][-+]?[0-9]{1,3})?")
# The last is what is left of a no-break space in a file that isn't Unicode.
_SPACING = str.maketrans("", "", " _'\N{RIGHT SINGLE QUOTATION MARK}\N{REPLACEMENT CHARACTER}")
_GROUPED = re.compile(r"[-+]?[1-9][0-9]{0,2}([.,])[0-9]{3}")


def is_number(cell: str) -> bool:
    return bool(_NUMBER.fullmatch(cell.translate(_SPACING)))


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
        raise TraceError(
            f"{marked[0]!r} could be a fraction or thousands; "
            "save times without grouped digits, or with a fourth decimal"
        )
    return undecided


def read_counts(cells: Sequence[str]) -> list[float | None]:
    """A count has no fraction, so 1.234 is thousands, unless every cell ends in .000."""
    endings = {cell[-4:] for cell in cells if cell[:1].isdigit()}
    return read_numbers(cells, undecided_mark=min(endings)[0] if endings in ({".000"}, {",000"}) else "")
