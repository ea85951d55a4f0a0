"""`setpoint status --watch` on a terminal: the status, and how its figures have moved meanwhile."""

import math
import time
from collections import deque
from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass

from rich.console import Console, Group
from rich.live import Live
from rich.table import Table
from rich.text import Text

from setpoint_cli.clients.resources import Resource
from setpoint_cli.views.status import TRIALS_SHOWN, plain_console, view
from setpoint_operator.spec.units import seconds
from setpoint_operator.status import Status
from setpoint_tuner.slo import Verdict

COLUMN_SECONDS = 5
_MOST_COLUMNS = 180
_LABELS_WIDTH = 42
_BARS = "▁▂▃▄▅▆▇█"
_STYLES = {Verdict.MET: "green", Verdict.MISSED: "red", Verdict.UNKNOWN: "dim"}


@dataclass(frozen=True)
class Figure:
    shown: str
    value: float  # infinite where the percentile falls on lost requests
    style: str
    limit: float = 0


class Trends:
    def __init__(self) -> None:
        self._columns = deque[dict[str, Figure]](maxlen=_MOST_COLUMNS)
        self._newest: int | None = None

    def add(self, status: Status | None, now: float) -> None:
        """None, and time with no reading, leave a gap."""
        column = int(now // COLUMN_SECONDS)
        missing = 1 if self._newest is None else min(column - self._newest, _MOST_COLUMNS)
        self._columns.extend({} for _ in range(missing))
        self._columns[-1], self._newest = dict(_figures(status)) if status else {}, column

    def table(self, width: int) -> Table:
        columns = list(self._columns)[-max(1, width - _LABELS_WIDTH) :]
        span = len(columns) * COLUMN_SECONDS
        table = Table("", "Now", f"The last {span // 60}:{span % 60:02}", box=None, pad_edge=False)
        table.columns[1].min_width = 16
        for name in dict.fromkeys(name for column in reversed(columns) for name in column):
            figures = [column.get(name) for column in columns]
            now = Text(figures[-1].shown, figures[-1].style) if figures[-1] else ""
            table.add_row(Text(name, "bold"), now, _bars(figures))
        return table


async def show_live(readings: AsyncIterator[tuple[Resource, str | None]]) -> None:
    console, trends, live = plain_console(), Trends(), None
    with ExitStack() as stack:
        async for resource, problem in readings:
            trends.add(
                None if problem else Status.model_validate(resource.get("status", {})), time.monotonic()
            )
            live = live or stack.enter_context(Live(console=console, auto_refresh=False, screen=True))
            live.update(screen(console, resource, trends, problem), refresh=True)


def screen(console: Console, resource: Resource, trends: Trends, problem: str | None) -> Group:
    """With as many of the newest trials as fit."""
    note = Text(f"Out of date: {problem}", "red") if problem else Text("Ctrl-C stops watching.", "dim")
    head = Text.assemble((time.strftime("%H:%M:%S  "), "dim"), note)
    table = trends.table(console.width)
    for trials in range(TRIALS_SHOWN, -1, -1):
        whole = Group(head, view(resource, table if table.rows else None, trials))
        if len(console.render_lines(whole, pad=False)) <= console.height:
            break
    return whole


def _figures(status: Status) -> Iterator[tuple[str, Figure]]:
    for name, each in status.slo.targets.items() if status.slo else ():
        if each.measured:
            value = math.inf if each.measured == "lost" else seconds(each.measured)
            shown = f"{each.measured} of {each.target}"
            yield name, Figure(shown, value, _STYLES[each.verdict], seconds(each.target))
    if (rate := status.tokens_per_second) is not None:
        yield "Tokens/s", Figure(f"{rate:g}", rate, "cyan")
    if status.autoscaling or status.replicas > 1:
        yield "Engines", Figure(f"{status.ready_replicas} ready", status.ready_replicas, "cyan")
    if status.tuning and (trial := status.tuning.trial):
        yield "Trial", Figure(f"number {trial.number}", 0, "magenta")


def _bars(figures: Sequence[Figure | None]) -> Text:
    """The tallest bar is the target or the worst figure, so that a met SLO with room to spare looks low."""
    heights = (height for each in figures if each for height in (each.value, each.limit))
    top = max(filter(math.isfinite, heights), default=0) or 1
    bars = Text(no_wrap=True)
    for each in figures:
        level = round(min(1, each.value / top) * (len(_BARS) - 1)) if each else 0
        bars.append(_BARS[level] if each else " ", each.style if each else None)
    return bars
