"""What `setpoint usage` prints."""

import csv
import re
import sys
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

from rich.console import Console
from rich.table import Column, Table

_NAMES = ("day", "tenant", "model")
_COUNTS = {
    "requests": "Requests",
    "promptTokens": "Prompt",
    "cachedTokens": "Cached",
    "outputTokens": "Output",
}
_LIKE_A_VALUE = re.compile(
    r"(?i)true|false|(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*[-./ ]?\d[-\d./ ]*"
)
Rows = Sequence[Mapping[str, Any]]


def show_csv(rows: Rows) -> None:
    writer = csv.writer(sys.stdout, lineterminator="\n")
    writer.writerow([*_NAMES, *_COUNTS, "cost"])
    for row in rows:
        names = (_as_text(row["tenant"]), _as_text(row["model"]))
        writer.writerow([row["day"], *names, *(row[name] for name in (*_COUNTS, "cost"))])


def _as_text(name: str) -> str:
    """A spreadsheet would take =1+1 for a formula, 007 for a number, and mar-1 or true for something else."""
    is_plain = name[:1].isalpha() and not _LIKE_A_VALUE.fullmatch(name)
    return name if is_plain or not name else f"'{name}"


def show_table(rows: Rows) -> None:
    if not rows:
        print("No usage is recorded for those days.")
        return
    by_tenant = defaultdict[str, Counter[str]](Counter)
    for row in rows:
        by_tenant[row["tenant"]].update({name: row[name] or 0 for name in (*_COUNTS, "cost")})
    in_all = sum(each["cost"] for each in by_tenant.values())
    figures = [*_COUNTS.values(), *["Cost"] * bool(in_all)]

    def cells(row: Mapping[str, Any]) -> list[str]:
        cost = "-" if row["cost"] is None else f"{row['cost']:,.2f}"
        return [*(f"{row[name]:,}" for name in _COUNTS), cost][: len(figures)]

    days = _table(["Day (UTC)", "Tenant", "Model"], figures)
    for row in rows:
        days.add_row(*(row[name] or "-" for name in _NAMES), *cells(row))
    totals = _table(["Tenant, in all"], [*figures, *["Share"] * bool(in_all)])
    for tenant, row in sorted(by_tenant.items()):
        totals.add_row(tenant or "-", *cells(row), *([f"{row['cost'] / in_all:.1%}"] if in_all else []))
    Console(markup=False, highlight=False, emoji=False, width=500).print(days, "", totals)


def _table(names: Sequence[str], figures: Sequence[str]) -> Table:
    return Table(*names, *(Column(each, justify="right") for each in figures), box=None, pad_edge=False)
