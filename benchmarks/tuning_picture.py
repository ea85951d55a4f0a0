"""Draws a tuning run as an SVG: each request's latency, the SLO, the trials, and the knobs in force."""

import math
from dataclasses import dataclass
from html import escape
from itertools import groupby

from setpoint_engine.core.knobs import Knob, Knobs

WIDTH, HEIGHT = 820, 372
LEFT, RIGHT, TOP, BOTTOM = 92, WIDTH - 22, 84, 252
BREAK = 18  # between two periods, where the backlog drained and nothing was sent
LANES = {Knob.SEQUENCES: "sequences", Knob.BUDGET: "budget", Knob.CHUNK: "chunk"}
LANE_TOP, LANE_HEIGHT = BOTTOM + 26, 21
LETTER = 7  # pixels, to tell whether a label fits

# It has a background of its own, since a page's theme need not be the one that the media query sees.
STYLE = """
text { font: 12px -apple-system, 'Segoe UI', 'Liberation Sans', Arial, sans-serif; fill: #59636e }
.card { fill: #fff; stroke: #d1d9e0 } .grid { stroke: #e6eaee } .lane { fill: #eff2f5 }
.title { font-size: 16px } .title, .strong { font-weight: 600; fill: #1f2328 }
.met { fill: #0969da } .missed { fill: #d4570f } .trial { fill: #8250df } .band { opacity: .15 }
.slo { stroke: #1f2328; stroke-dasharray: 5 4 }
@media (prefers-color-scheme: dark) {
  text { fill: #9198a1 } .card { fill: #0d1117; stroke: #3d444d } .grid { stroke: #21262d }
  .lane { fill: #1c222b } .title, .strong { fill: #f0f6fc } .slo { stroke: #f0f6fc }
  .met { fill: #4493f8 } .missed { fill: #f0883e } .trial { fill: #ab7df8 } .band { opacity: .22 }
}
"""


@dataclass(frozen=True)
class Moment:
    time: float
    knobs: Knobs  # in force
    trial: int | None


@dataclass(frozen=True)
class Period:
    """Traffic without a pause. Times are seconds since it began."""

    name: str
    seconds: float
    requests: list[tuple[float, float]]  # when sent, and the latency, which is infinite for a failure
    moments: list[Moment]

    def spans(self, key):
        """Each stretch in which `key` of the moments stays the same: its value, start and end."""
        firsts = [(value, next(group).time) for value, group in groupby(self.moments, key)]
        ends = [time for _, time in firsts[1:]] + [self.seconds]
        return [(value, start, end) for (value, start), end in zip(firsts, ends, strict=True)]


def draw(periods, *, target, results, title, caption):
    """`results` says how each trial ended, by its number."""
    slowest = max(target, *(wait for each in periods for _, wait in each.requests if math.isfinite(wait)))
    waits = ticks(slowest, most=4)

    def y(seconds):
        return BOTTOM - (BOTTOM - TOP) * min(1, seconds / waits[-1])

    parts = [
        tag("rect", "card", x=0.5, y=0.5, width=WIDTH - 1, height=HEIGHT - 1, rx=8),
        text(title, 22, 30, "title"),
        text("latency", LEFT - 10, TOP - 25, anchor="end"),
        text(caption, 22, HEIGHT - 12),
        *(tag("line", "grid", x1=LEFT, x2=RIGHT, y1=y(wait), y2=y(wait)) for wait in waits),
        *(text(f"{wait:g} s", LEFT - 10, y(wait) + 4, anchor="end") for wait in waits),
        *(text(name, LEFT - 10, lane(knob) + 14, anchor="end") for knob, name in LANES.items()),
    ]
    pace = (RIGHT - LEFT - BREAK * (len(periods) - 1)) / sum(each.seconds for each in periods)
    left = LEFT
    for period in periods:

        def x(time, left=left):
            return left + pace * time

        parts += [*trials(period, x, results), *knob_lanes(period, x)]
        parts.append(text(period.name, left, TOP - 25, "strong"))
        marks = ticks(period.seconds, most=max(1, pace * period.seconds / 60))[:-1]
        parts += (text(f"{at:g} s", x(at), BOTTOM + 17, anchor="middle" if at else "start") for at in marks)
        for sent, wait in period.requests:
            parts.append(tag("circle", "met" if wait <= target else "missed", cx=x(sent), cy=y(wait), r=2.2))
        left = x(period.seconds) + BREAK
    parts.append(tag("line", "slo", x1=LEFT, x2=RIGHT, y1=y(target), y2=y(target)))
    parts.append(text(f"SLO: p95 within {target:.1f} s", RIGHT, y(target) - 7, "strong", "end"))
    size = f'width="{WIDTH}" height="{HEIGHT}" viewBox="0 0 {WIDTH} {HEIGHT}"'
    head = f'<svg xmlns="http://www.w3.org/2000/svg" {size} role="img"><title>{escape(title)}</title>'
    return "\n".join([head, f"<style>{STYLE}</style>", *parts, "</svg>\n"])


def trials(period, x, results):
    taken = []  # where earlier labels end, a row each
    for number, start, end in period.spans(lambda moment: moment.trial):
        if number:
            label = f"trial {number}: {results.get(number, 'running')}"
            left = min(x(start) + 4, RIGHT - LETTER * len(label))
            row = next((row for row, edge in enumerate(taken) if edge < left), len(taken))
            taken[row : row + 1] = [left + LETTER * len(label)]
            yield tag(
                "rect",
                "trial band",
                x=x(start),
                y=TOP - 17,
                width=x(end) - x(start),
                height=BOTTOM - TOP + 17,
            )
            yield text(label, left, TOP - 4 + 17 * row, "trial")


def knob_lanes(period, x):
    for knob in LANES:
        for value, start, end in period.spans(lambda moment, knob=knob: moment.knobs[knob]):
            width = max(1, x(end) - x(start) - 2)
            yield tag("rect", "lane", x=x(start), y=lane(knob), width=width, height=LANE_HEIGHT - 2, rx=3)
            if width > LETTER * len(str(value)) + 6:
                yield text(str(value), x(start) + 5, lane(knob) + 14, "strong")


def lane(knob):
    return LANE_TOP + LANE_HEIGHT * list(LANES).index(knob)


def ticks(high, *, most):
    """Round numbers from zero to the first that is not below `high`, in at most `most` strides."""
    unit = 10.0 ** math.floor(math.log10(high / most))
    stride = next(unit * step for step in (1, 2, 3, 5, 10) if unit * step * most >= high)
    return [stride * index for index in range(math.ceil(high / stride) + 1)]


def text(words, x, y, style="", anchor="start"):
    return f'<text class="{style}" x="{x:.1f}" y="{y:.1f}" text-anchor="{anchor}">{escape(words)}</text>'


def tag(name, style, **numbers):
    places = " ".join(f'{key}="{round(value, 1):g}"' for key, value in numbers.items())
    return f'<{name} class="{style}" {places}/>'
