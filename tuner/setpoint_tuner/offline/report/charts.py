"""Lays a chart out in pixels. The template draws it."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Literal

WIDTH, HEIGHT = 480, 280
LEFT, RIGHT, TOP, BOTTOM = 62, WIDTH - 24, 14, HEIGHT - 46
Marks = Sequence[tuple[float, str]]


@dataclass(frozen=True)
class Point:
    x: float
    y: float
    label: str = ""


@dataclass(frozen=True)
class Series:
    name: str
    style: str  # a CSS class
    points: Sequence[Point]
    shape: Literal["line", "dots", "both"] = "both"


@dataclass(frozen=True)
class Axis:
    title: str
    show: Callable[[float], str] = "{:,g}".format
    kind: Literal["linear", "log", "time"] = "linear"


@dataclass(frozen=True)
class Chart:
    title: str
    x_title: str
    y_title: str
    series: Sequence[Series]
    x_ticks: Marks
    y_ticks: Marks
    rules: Marks


class _Scale:
    def __init__(self, axis: Axis, values: Sequence[float], start: float, end: float) -> None:
        low, high = min(values), max(values)
        self._bend: Callable[[float], float] = math.log if axis.kind == "log" else float
        if axis.kind == "log":
            low, high = low / 1.6, high * 1.6
            steps = (1, 2, 5) if high / low < 300 else (1,)
            powers = range(math.floor(math.log10(low)), math.ceil(math.log10(high)) + 1)
            marks = [step * 10.0**power for power in powers for step in steps]
        elif axis.kind == "time":
            low, high = low - 0.03 * (high - low) - 1, high + 0.03 * (high - low) + 1
            marks = [low + (high - low) * share for share in (0.1, 0.37, 0.63, 0.9)]
        else:
            low, high = 0, high * 1.1 or 1
            unit = 10.0 ** math.floor(math.log10(high / 4))
            stride = next(unit * step for step in (1, 2, 5, 10) if high / (unit * step) <= 6)
            marks = [stride * index for index in range(7)]
        self._low, self._start = self._bend(low), start
        self._stretch = (end - start) / (self._bend(high) - self._low)
        self.ticks = [(self(mark), axis.show(mark)) for mark in marks if low <= mark <= high]

    def __call__(self, value: float) -> float:
        return round(self._start + self._stretch * (self._bend(value) - self._low), 1)


def lay_out(title: str, x: Axis, y: Axis, series: Sequence[Series], rules: Marks = ()) -> Chart | None:
    """None if there is nothing to draw. `rules` are labelled horizontal lines."""
    if not (points := [point for each in series for point in each.points]):
        return None
    across = _Scale(x, [point.x for point in points], LEFT, RIGHT)
    up = _Scale(y, [point.y for point in points] + [value for value, _ in rules], BOTTOM, TOP)
    placed = [
        replace(each, points=[Point(across(p.x), up(p.y), p.label) for p in each.points])
        for each in series
        if each.points
    ]
    return Chart(
        title, x.title, y.title, placed, across.ticks, up.ticks, [(up(value), name) for value, name in rules]
    )
