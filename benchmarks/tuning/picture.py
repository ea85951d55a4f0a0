"""Draws a tuning run: each request's latency, the SLO, the trials, and the knobs in force."""

import math
from dataclasses import dataclass
from itertools import groupby

from matplotlib.figure import Figure

from setpoint_engine.core.knobs import Knob, Knobs

_KNOBS = {Knob.SEQUENCES: "sequences", Knob.BUDGET: "budget", Knob.CHUNK: "chunk"}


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
    """`results` says how each trial ended, by its number. A failed request is drawn at the top."""
    top = 1.1 * max(target, *(wait for each in periods for _, wait in each.requests if math.isfinite(wait)))
    figure = Figure(figsize=(9, 4.5), layout="constrained")
    sizes = {"width_ratios": [each.seconds for each in periods], "height_ratios": [3, 1]}
    latencies, knobs = figure.subplots(2, len(periods), sharex="col", sharey="row", squeeze=False, **sizes)
    for period, above, below in zip(periods, latencies, knobs, strict=True):
        _draw_latencies(above, period, target, top, results)
        times = [*(each.time for each in period.moments), period.seconds]
        for knob, name in _KNOBS.items():
            below.stairs([each.knobs[knob] for each in period.moments], times, baseline=None, label=name)
        below.set(xlabel="seconds", yscale="log")
    latencies[0].set_ylabel("latency, in seconds")
    for axes in (latencies[-1], knobs[-1]):
        axes.legend(loc="center left", bbox_to_anchor=(1, 0.5), frameon=False)
    figure.suptitle(title, parse_math=False)
    figure.supxlabel(caption, fontsize="small", parse_math=False)
    return figure


def _draw_latencies(axes, period, target, top, results):
    axes.set_title(period.name, loc="left", fontsize="medium")
    for label, is_met in (("met", True), ("missed", False)):
        dots = [(sent, min(wait, top)) for sent, wait in period.requests if (wait <= target) == is_met]
        axes.scatter([sent for sent, _ in dots], [wait for _, wait in dots], s=8, label=label)
    axes.axhline(target, color="black", linestyle="--", linewidth=1, label=f"SLO: {target:.1f} s")
    for number, start, end in period.spans(lambda moment: moment.trial):
        if number:
            axes.axvspan(start, end, color="tab:purple", alpha=0.15)
            axes.text(start, top, f"trial {number}: {results.get(number, 'running')}", rotation=90, va="top")
