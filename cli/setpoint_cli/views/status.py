"""Lays a resource's status out for a terminal."""

import time
from collections.abc import Iterator

from rich.console import Console, Group, RenderableType
from rich.table import Table
from rich.text import Text

from setpoint_cli.clients.resources import Resource
from setpoint_cli.views.measurement import measurement_view
from setpoint_engine.core.knobs import Knob
from setpoint_operator.status import Condition, Status, TunerStatus
from setpoint_operator.status.salvage import status_of
from setpoint_tuner.forecast import Forecast
from setpoint_tuner.state import FinishedTrial, Result, TunerState
from setpoint_tuner.stored import format_age

TRIALS_SHOWN, _INCIDENTS_SHOWN = 8, 3
_RESULT_STYLES = {Result.PROMOTED: "green", Result.ROLLED_BACK: "yellow", Result.CRASHED: "red"}
_LOST = ' "lost" means that too many requests failed or were shed.'


def plain_console() -> Console:
    return Console(markup=False, emoji=False, highlight=False)  # names and messages are the user's text


def show(resource: Resource, *after: str) -> None:
    plain_console().print(view(resource), *after)


def view(resource: Resource, trends: Table | None = None, trials: int = TRIALS_SHOWN) -> Group:
    status, _ = status_of(resource)
    facts = Table.grid(padding=(0, 2))
    facts.add_column(style="bold")
    facts.add_column(overflow="fold")
    for label, value in _facts(resource, status):
        if not (trends and label == "Tokens/s"):
            facts.add_row(label, value)
    parts: list[RenderableType] = [facts, "", trends] if trends else [facts]
    if status.tuning and status.tuning.trials and trials:
        parts += ["", _trials(status.tuning.trials[-trials:])]
    if status.tuning and status.tuning.probes and status.tuning.probes.measurement and trials:
        parts += ["", measurement_view(status.tuning.probes.measurement)]
    if status.tuning and status.tuning.patch:
        if isinstance(status, TunerStatus):
            aim = (
                "apply the recommendation" if status.tuning.recommendation else "keep these without the tuner"
            )
            how = f"To {aim}, give vLLM these flags:"
        elif status.tuning.recommendation:
            how = "To apply the recommendation, merge this into the manifest:"
        else:
            how = "To keep these in Git, `setpoint save` or merge this into the manifest:"
        parts += ["", how, status.tuning.patch.rstrip()]
    return Group(*parts)


def _facts(resource: Resource, status: Status) -> list[tuple[str, str | Text]]:
    found = status.engines if isinstance(status, TunerStatus) else None
    rows = [
        ("Name", resource["metadata"]["name"]),
        ("Model", found.model if found else resource["spec"].get("model", "")),
    ]
    if status.model_commit:
        rows.append(("Commit", status.model_commit))
    if status.url:
        rows.append(("URL", f"{status.url}/v1"))
    for label, kind in (("State", "Ready"), ("SLO", "SLOMet"), ("Tuning", "Tuning")):
        condition = status.condition(kind)
        rows.append((label, _condition(condition, status) if condition else "Not reported yet."))
    for label, kind in (
        ("Tenants", "TenantsReady"),
        ("Store", "StoreReady"),
        ("Adapters", "AdaptersReady"),
        ("Gateway", "Joined"),
        ("Route", "RouteAccepted"),
    ):
        if condition := status.condition(kind):
            rows.append((label, Text(condition.message, "red" if condition.status == "False" else "")))
    if isinstance(status, TunerStatus):
        rows += _for_their_fleet(status)
    elif status.autoscaling:
        rows.append(("Scaling", f"{status.autoscaling.replicas} wanted. {status.autoscaling.reason}"))
    if status.tokens_per_second is not None:
        rows.append(("Tokens/s", f"{status.tokens_per_second:g}, observed"))
    rows += _troubles(status)
    return [*rows, *_tuning(status.tuning, status)] if status.tuning else [*rows]


def _for_their_fleet(status: TunerStatus) -> Iterator[tuple[str, str]]:
    for pod, why in list((status.unattached_pods or {}).items())[3:]:  # the first are in its state
        yield "Unattached", f"{pod}: {why}."
    if status.wanted_replicas and status.autoscaling:
        yield "Replicas", f"{status.wanted_replicas} wanted. {status.autoscaling.reason}"
    if status.concurrency_per_replica:
        yield (
            "Concurrency",
            f"A replica can keep {status.concurrency_per_replica} requests open, as predicted.",
        )


def _tuning(state: TunerState, status: Status) -> Iterator[tuple[str, str]]:
    yield "Knobs", str(state.knobs)
    if gain := state.gain:
        yield "Gained", f"{gain}. Predicted {format_age(time.time() - gain.time)} ago."
    if fallback := state.fallback:
        yield "Fallback", f"{fallback} That was {format_age(time.time() - fallback.time)} ago."
    if state.forecast:
        yield from _forecast(state.forecast, status)
    if state.probes and state.probes.news:
        yield "Probe", state.probes.news


def _troubles(status: Status) -> Iterator[tuple[str, str]]:
    if (queue := status.queue) and (queue.waiting or queue.shed_in_last_minute):
        shed = f"Shed in the last minute: {queue.shed_in_last_minute}."
        yield "Queue", f"Waiting for a first token: {queue.waiting}. {shed}"
    if status.engine_restarts:
        yield "Restarts", str(status.engine_restarts)
    for each in (status.incidents or [])[-_INCIDENTS_SHOWN:]:
        yield "Incident", f"{format_age(time.time() - each.time)} ago, {each.member}: {each.cause}"


def _condition(condition: Condition, status: Status) -> Text:
    style = {"True": "green", "False": "red", "Unknown": "yellow"}[condition.status]
    if condition.type == "Tuning":
        style = "magenta" if condition.reason == "Trial" else ""
    elif condition.reason in ("Progressing", "Checking", "Canary", "Replacing"):
        style = "yellow"
    targets = status.slo.targets.values() if status.slo and condition.type == "SLOMet" else ()
    hint = _LOST if any(each.measured == "lost" for each in targets) else ""
    word = "Unknown" if condition.type == "SLOMet" and condition.status == "Unknown" else condition.reason
    rest = (
        condition.message[len(word) :]
        if condition.message.startswith(f"{word} ")
        else f". {condition.message}"
    )
    return Text.assemble((word, style), rest + hint)


def _forecast(forecast: Forecast, status: Status) -> list[tuple[str, str]]:
    if forecast.latency_error is None:
        rows = [("Simulator", "Not yet checked against real requests, so it predicts nothing.")]
    else:
        errors = (
            f"Off by {forecast.latency_error:.0%} on latency, and {forecast.step_error:.0%} on step times."
        )
        rows = [("Simulator", errors + " Not trusted yet." * (not forecast.trusted))]
    if forecast.trusted and forecast.capacity is not None:
        gives = f"A replica gives {forecast.capacity_range or forecast.capacity} tokens/s within the SLO."
        kind = f"Predicted {format_age(time.time() - forecast.time)} ago"
        rows.append(
            ("Capacity", f"{gives} {kind}{', and corrected by a probe' * bool(forecast.correction)}.")
        )
    if (headroom := status.headroom) is not None:
        room = f"{headroom:.0%} more load fits" if headroom >= 0 else f"The load must fall by {-headroom:.0%}"
        rows.append(
            ("Headroom", f"{room}, as predicted. A replica is asked for {forecast.offered:g} tokens/s.")
        )
    if (cost := status.cost_per_million_tokens) is not None:
        at_capacity = (
            f", and {forecast.cost_at_capacity:g} at the predicted capacity"
            if forecast.cost_at_capacity
            else ""
        )
        rows.append(("Cost", f"{cost:g} for a million output tokens{at_capacity}."))
    return rows


def _trials(trials: list[FinishedTrial]) -> Group:
    """A reason is too long for a column of a terminal, so those come below."""
    columns = [knob for knob in Knob if any(knob in trial.knobs for trial in trials)]
    table = Table(
        "Trial",
        *(knob.label for knob in columns),
        "Predicted",
        "Revised",
        "Result",
        box=None,
        pad_edge=False,
    )
    for trial in trials:
        knobs = (str(trial.knobs[knob]) for knob in columns)
        is_ratio = not (trial.prediction and trial.prediction.from_none)
        gains = (trial.prediction.gain if trial.prediction else None, trial.gain)
        shown = (f"{gain:.2f}x" if gain and is_ratio else "" for gain in gains)
        table.add_row(
            str(trial.number),
            *knobs,
            *shown,
            Text(trial.result, _RESULT_STYLES.get(trial.result, "")),
        )
    reasons = (Text(f"Trial {each.number}: {each.reason}{_observed_costs(each)}.") for each in trials)
    return Group(
        table, Text("Gains are in capacity: predicted before a trial, and revised after it.", "dim"), *reasons
    )


def _observed_costs(trial: FinishedTrial) -> str:
    costs = trial.measured.slower_than(trial.before) if trial.measured and trial.before else []
    return f". Observed to take {' and '.join(map(str, costs))}" if costs else ""
