"""Lays a resource's status out for a terminal."""

from collections.abc import Iterable
from typing import Any

from rich.console import Console, Group
from rich.live import Live
from rich.table import Table

from setpoint_engine.core.knobs import Knob
from setpoint_operator.status import Status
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
    if status.tuning and status.tuning.trials:
        return Group(facts, "", _trials(status.tuning.trials[-_TRIALS_SHOWN:]))
    return Group(facts)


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
    return rows


def _trials(trials: list[FinishedTrial]) -> Table:
    table = Table("Trial", "Seqs", "Budget", "Chunk", "Memory", "Result", "Why", box=None, pad_edge=False)
    for trial in trials:
        table.add_row(
            str(trial.number), *(str(trial.knobs[knob]) for knob in Knob), trial.result, trial.reason
        )
    return table
