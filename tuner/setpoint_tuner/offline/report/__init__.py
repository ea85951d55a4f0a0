"""One self-contained page on what the tuner has tried and found. It has no scripts, and loads nothing."""

import time
from collections.abc import Callable, Iterator, Sequence

from setpoint_engine.core.knobs import Knob
from setpoint_tuner.forecast import Explanation, Figures
from setpoint_tuner.offline.report.charts import Axis, Chart, Point, Series, lay_out
from setpoint_tuner.offline.report.templates import render
from setpoint_tuner.policy import Policy
from setpoint_tuner.probing.state import Measurement
from setpoint_tuner.slo import Target, format_seconds
from setpoint_tuner.state import FinishedTrial, Result, TunerState
from setpoint_tuner.stored import format_timestamp

_TIME = Axis("UTC", lambda moment: format_timestamp(moment)[11:19], "time")
_DAYS = Axis("UTC", lambda moment: format_timestamp(moment)[5:16].replace("T", " "), "time")
_LOAD = Axis("Output tokens/s on one replica")


def render_report(name: str, model: str, policy: Policy, state: TunerState) -> str:
    explanation = _explanation(state)
    targets, measurement = (
        list(policy.slo.targets) or [Target.LATENCY],
        state.probes and state.probes.measurement,
    )
    return render(
        "page.html",
        title=f"{name}: tuning report",
        name=name,
        now=time.time(),
        model=model,
        slo=policy.slo,
        start=policy.start,
        is_attached=policy.is_attached,
        state=state,
        forecast=state.forecast,
        knob_names=list(state.knobs),
        latencies=list(filter(None, (_over_time(each, policy, state) for each in targets))),
        measurement=measurement,
        curves=list(filter(None, (_measured(each, policy, measurement) for each in targets if measurement))),
        trade_offs=list(filter(None, (_trade_off(each, policy, state) for each in targets))),
        histories=[_history(knob, state) for knob in state.knobs] if state.trials else [],
        explanation=explanation,
        effects=sorted(explanation.effects.items(), key=lambda effect: -effect[1]) if explanation else [],
        agreement=_agreement(policy, state),
    )


def _explanation(state: TunerState) -> Explanation | None:
    """Only a trusted twin's, and of the knobs that the page shows."""
    explanation = state.forecast.explanation if state.forecast and state.forecast.trusted else None
    return explanation if explanation and explanation.knobs == (state.recommendation or state.knobs) else None


def _trials(state: TunerState, points_of: Callable[[FinishedTrial], list[Point]]) -> Iterator[Series]:
    for name, style, promoted in (("Promoted trial", "good", True), ("Other trial", "bad", False)):
        chosen = (trial for trial in state.trials if (trial.result is Result.PROMOTED) == promoted)
        yield Series(name, style, [point for trial in chosen for point in points_of(trial)], "dots")


def _against_the_slo(target: Target, policy: Policy, across: Axis, series: Sequence[Series]) -> Chart | None:
    limit = policy.slo.targets.get(target)
    up = Axis(f"p{policy.slo.percentile:g}", format_seconds, "log")
    return lay_out(target, across, up, series, [(limit, f"SLO {format_seconds(limit)}")] if limit else [])


def _by_load(target: Target, figures: Sequence[Figures | None] | None, label: str) -> list[Point]:
    known = (each for each in figures or () if each and target in each.seconds)
    return [Point(each.tokens_per_second, each.seconds[target], label) for each in known]


def _over_time(target: Target, policy: Policy, state: TunerState) -> Chart | None:
    history = state.history or []
    timed = [
        Point(each.time, each.seconds[target], f"{each.tokens_per_second:g} tokens/s on each replica")
        for each in history
        if target in each.seconds
    ]
    top = 1.5 * max([point.y for point in timed] + [policy.slo.targets.get(target, 1)])
    lost = [Point(each.time, top, "Lost") for each in history if each.lost and target not in each.seconds]
    series = [Series("Observed", "main", timed), Series("Too many failed or were shed", "bad", lost, "dots")]
    is_long = history and history[-1].time - history[0].time > 86400
    return _against_the_slo(target, policy, _DAYS if is_long else _TIME, series)


def _measured(target: Target, policy: Policy, measurement: Measurement) -> Chart | None:
    series = [
        Series(each.name, f"hue{index}", _by_load(target, each.curve, each.name))
        for index, each in enumerate(measurement.results)
    ]
    return _against_the_slo(target, policy, _LOAD, series)


def _trade_off(target: Target, policy: Policy, state: TunerState) -> Chart | None:
    series = list(_trials(state, lambda trial: _by_load(target, [trial.measured], f"Trial {trial.number}")))
    if explanation := _explanation(state):
        series[:0] = [
            Series("Starting knobs", "faint", _by_load(target, explanation.start_curve, "Starting knobs")),
            Series("Best knobs", "main", _by_load(target, explanation.curve, "Best knobs")),
        ]
    return _against_the_slo(target, policy, _LOAD, series)


def _history(knob: Knob, state: TunerState) -> Chart | None:
    def in_force() -> Iterator[Point]:
        for trial in state.trials:
            yield from (Point(moment, trial.against[knob]) for moment in (trial.started, trial.ended))
            if trial.result is Result.PROMOTED:
                yield Point(trial.ended, trial.knobs[knob])
        last = state.trials[-1].ended
        if (fallback := state.fallback) and fallback.time >= last:
            last = fallback.time
            yield from (Point(last, each[knob]) for each in (fallback.knobs, state.knobs))
        yield Point(max(last + 1, state.forecast.time if state.forecast else last), state.knobs[knob])

    tried = _trials(state, lambda trial: [Point(trial.started, trial.knobs[knob], f"Trial {trial.number}")])
    series = [Series("In force", "main", list(in_force()), "line"), *tried]
    return lay_out(knob, _TIME, Axis("", kind="log" if knob.whole and knob.least else "linear"), series)


def _agreement(policy: Policy, state: TunerState) -> Chart | None:
    def of_trial(trial: FinishedTrial) -> list[Point]:
        predicted = trial.prediction.at_this_load.seconds if trial.prediction else {}
        measured = trial.measured.seconds if trial.measured else {}
        both = (target for target in measured if target in predicted)
        return [
            Point(measured[target], predicted[target], f"Trial {trial.number}: {target}") for target in both
        ]

    checks = state.forecast.checks if state.forecast else []
    windows = [Point(each.measured, each.predicted, each.target) for each in checks if each.predicted]
    series = [Series("Live window", "main", windows, "dots"), *_trials(state, of_trial)]
    values = [value for each in series for point in each.points for value in (point.x, point.y)]
    diagonal = [Point(end, end) for end in (min(values) / 1.2, max(values) * 1.2)] if values else []
    across, up = (
        Axis(f"{kind} p{policy.slo.percentile:g}", format_seconds, "log")
        for kind in ("Observed", "Predicted")
    )
    return lay_out(
        "Predicted against observed",
        across,
        up,
        [Series("Exact agreement", "faint", diagonal, "line"), *series],
    )
