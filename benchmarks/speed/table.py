"""What a row of the table is, and how its readings are judged."""

import statistics
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass, field

from testkit.processes import Running

HEADING = "| Row | Work | Against | Ours | Theirs | Ratio | Target | |\n" + "|---" * 8 + "|"


@dataclass(frozen=True)
class Setup:
    model: str
    small_model: str
    scale: float
    threads: int
    vllm_flags: str


@dataclass(frozen=True)
class Server:
    """Stays up through all rounds, and is frozen while others have their turn."""

    name: str
    start: Callable[[], AbstractContextManager[Running]] = field(compare=False)


@dataclass(frozen=True)
class Side:
    """`read` takes the server's URL, if there is one, and gives figures by their units.

    Rows that run together share the readings of sides with the same name.
    """

    name: str
    read: Callable[..., dict[str, float]] = field(compare=False)
    server: Server | None = None


@dataclass(frozen=True)
class Row:
    name: str
    group: str  # rows that take their rounds together, so their servers must fit in memory at once
    work: str
    against: str
    ours: Side
    theirs: tuple[Side, ...]  # a peer's settings. Only the best of the first round goes on.
    target: float  # how many times better ours must be
    unit: str = "tokens/s"
    less_is_better: bool = False
    is_exact: bool = False  # one reading is enough

    def figures(self, side, readings):
        return [each[self.unit] for each in readings[side]]

    def best_of_theirs(self, readings):
        best = min if self.less_is_better else max
        return best(self.theirs, key=lambda side: self.figures(side, readings)[0])

    def result(self, readings):
        theirs = self.best_of_theirs(readings)
        sides = {"ours": self.figures(self.ours, readings), "theirs": self.figures(theirs, readings)}
        against = theirs.name if len(self.theirs) > 1 else self.against
        return Result(self.work, against, self.target, self.unit, self.less_is_better, **sides)


@dataclass(frozen=True)
class Result:
    work: str
    against: str
    target: float
    unit: str
    less_is_better: bool
    ours: list[float]
    theirs: list[float]

    def _advantage(self, ours, theirs):
        return theirs / ours if self.less_is_better else ours / theirs

    @property
    def ratio(self):
        return self._advantage(statistics.median(self.ours), statistics.median(self.theirs))

    @property
    def is_met(self):
        return self.ratio >= self.target

    def line(self, name):
        ratios = list(map(self._advantage, self.ours, self.theirs))
        sides = [f"{statistics.median(each):.4g}{_spread(each, '.4g')}" for each in (self.ours, self.theirs)]
        cells = [f"`{name}`", f"{self.work}: {self.unit}", self.against, *sides]
        cells += [f"{self.ratio:.2f}{_spread(ratios, '.2f')}", f"{self.target:g}"]
        return f"| {' | '.join(cells)} | {'met' if self.is_met else 'MISSED'} |"


def constant(value, unit):
    return Side(f"{value:g} {unit}", lambda: {unit: value})


def _spread(values, style):
    return f" ({min(values):{style}} to {max(values):{style}})" if min(values) < max(values) else ""
