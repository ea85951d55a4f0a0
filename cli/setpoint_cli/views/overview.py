"""One line for each resource in a cluster."""

from collections.abc import Sequence

from rich.console import Console
from rich.table import Table

from setpoint_cli.clients.resources import Resource
from setpoint_operator.status.salvage import status_of


def show_all(resources: Sequence[Resource]) -> None:
    headings = ("Namespace", "Name", "Kind", "State", "Engines", "SLO", "Tokens/s", "Tuning")
    table = Table(*headings, box=None, pad_edge=False)
    for resource in resources:
        status, metadata = status_of(resource)[0], resource["metadata"]
        ready, slo = status.condition("Ready"), status.slo
        table.add_row(
            metadata["namespace"],
            metadata["name"],
            resource["kind"],
            ready.reason if ready else "-",
            f"{status.ready_replicas}/{status.replicas}",
            f"{slo.verdict}, {slo.measured} of {slo.target}" if slo and slo.measured and slo.target else "-",
            "-" if status.tokens_per_second is None else f"{status.tokens_per_second:g}",
            status.tuning.phase if status.tuning else "-",
        )
    Console(markup=False, emoji=False, highlight=False, width=250).print(table)
