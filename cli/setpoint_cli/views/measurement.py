"""Lays what a probe measured out for a terminal."""

import time

from rich.console import Group, RenderableType
from rich.table import Table

from setpoint_tuner.probing.state import Measurement
from setpoint_tuner.stored import format_age


def measurement_view(measurement: Measurement) -> Group:
    results = measurement.results
    columns: dict[str, list[object]] = {
        "Setting": [each.name for each in results],
        "Tokens/s within the SLO": [each.capacity_in_words for each in results],
        "Times the spec's": [each.gain for each in results],
        "Cost, against now": [each.relative_cost for each in results],
        "A million tokens": [each.cost_per_million_tokens for each in results],
    }
    columns = {title: cells for title, cells in columns.items() if any(cells)}
    table = Table(*columns, box=None, pad_edge=False)
    for row in zip(*columns.values(), strict=True):
        table.add_row(*(str(cell or "") for cell in row))
    heading = (
        f"Probe {measurement.number} measured one replica {format_age(time.time() - measurement.time)} ago, "
        f"on a copy of {measurement.traffic.requests} requests."
    )
    parts: list[RenderableType] = [heading + " It is out of date." * bool(measurement.is_outdated), table]
    parts += [f"{each.name}: {each.problem}." for each in results if each.problem]
    if measurement.cheapest and (cheapest := measurement.named(measurement.cheapest)) and cheapest.patch:
        parts += [
            "",
            f"{cheapest.name} is the cheapest. The quality of its answers wasn't judged. "
            "To roll it out, `setpoint save --cheapest` or merge this into the manifest:",
            cheapest.patch.rstrip(),
        ]
    return Group(*parts)
