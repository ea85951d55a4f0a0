"""Lays a resource's status out for a terminal."""

from collections.abc import Iterable
from typing import Any

from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.table import Table

from setpoint_engine.core.knobs import Knob
from setpoint_operator.status import Status
from setpoint_tuner.forecast import Forecast
from setpoint_tuner.state import FinishedTrial

_TRIALS_SHOWN = 8


def show(resources: Iterable[dict[str, Any]], *, is_live: bool) -> None:
    """On a terminal, each live view replaces the last. Elsewhere, it follows it."""
    console = Console(markup=False, emoji=False, highlight=False)  # names and messages are the user's text
    if is_live and console.is_terminal:
        with Live(console=console, auto_refresh=False) as live:
            for resource in resources:
                live.update(_view(resource), refresh=True)
    else:
        for resource in resources:
            console.print(_view(resource), *[""] * is_live)


def _view(resource: dict[str, Any]) -> Group:
    status = Status.model_validate(resource.get("status", {}))
    facts = Table.grid(padding=(0, 2))
    facts.add_column(style="bold")
    facts.add_column(overflow="fold")
    for row in _facts(resource, status):
        facts.add_row(*row)
    parts: list[RenderableType] = [facts]
    if status.tuning and status.tuning.trials:
        parts += ["", _trials(status.tuning.trials[-_TRIALS_SHOWN:])]
    if status.tuning and status.tuning.patch:
        parts += [
            "",
            "To apply the recommendation, merge this into the manifest:",
            status.tuning.patch.rstrip(),
        ]
    return Group(*parts)


def _facts(resource: dict[str, Any], status: Status) -> list[tuple[str, str]]:
    rows = [("Name", resource["metadata"]["name"]), ("Model", resource["spec"].get("model", ""))]
    if status.url:
        rows.append(("URL", f"{status.url}/v1"))
    for label, kind in (("State", "Ready"), ("SLO", "SLOMet"), ("Tuning", "Tuning")):
        condition = status.condition(kind)
        rows.append((label, f"{condition.reason}. {condition.message}" if condition else "Not reported yet."))
    if tenants := status.condition("TenantsReady"):
        rows.append(("Tenants", tenants.message))
    if status.autoscaling:
        rows.append(("Scaling", f"{status.autoscaling.replicas} wanted. {status.autoscaling.reason}"))
    if status.tokens_per_second is not None:
        rows.append(("Tokens/s", f"{status.tokens_per_second:g}"))
    if status.tuning:
        rows.append(("Knobs", str(status.tuning.knobs)))
    if status.tuning and status.tuning.forecast:
        rows += _forecast(status.tuning.forecast, status)
    return rows


def _forecast(forecast: Forecast, status: Status) -> list[tuple[str, str]]:
    errors = f"Off by {forecast.step_error:.0%} on steps"
    if forecast.latency_error is not None:
        errors += f", and {forecast.latency_error:.0%} on latency"
    rows = [("Twin", f"{errors}.{'' if forecast.trusted else ' Not trusted.'}")]
    if (headroom := status.headroom) is not None:
        room = f"{headroom:.0%} more load fits" if headroom >= 0 else f"The load must fall by {-headroom:.0%}"
        rows.append(("Headroom", f"{room}. A replica gives {forecast.capacity:g} tokens/s within the SLO."))
    if (cost := status.cost_per_million_tokens) is not None:
        at_capacity = f", and {forecast.cost_at_capacity:g} at capacity" if forecast.cost_at_capacity else ""
        rows.append(("Cost", f"{cost:g} for a million output tokens{at_capacity}."))
    return rows


def _trials(trials: list[FinishedTrial]) -> Table:
    table = Table(
        "Trial",
        "Seqs",
        "Budget",
        "Chunk",
        "Memory",
        "Twin",
        "Live",
        "Result",
        "Why",
        box=None,
        pad_edge=False,
    )
    for trial in trials:
        knobs = (str(trial.knobs[knob]) for knob in Knob)
        gains = (trial.prediction.gain if trial.prediction else None, trial.gain)
        shown = (f"{gain:.2f}x" if gain else "" for gain in gains)
        table.add_row(str(trial.number), *knobs, *shown, trial.result, trial.reason)
    return table
