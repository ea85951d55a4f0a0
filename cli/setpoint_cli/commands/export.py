"""`setpoint export`."""

import asyncio
import csv
import json
import time
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from setpoint_cli.clients.resources import KubeContext, Namespace, StateDir, reader
from setpoint_cli.options.traffic import base_url, check_writable
from setpoint_cli.support import DEFAULT_STATE_DIR, CommandError, explained
from setpoint_engine.supervision import admin_token

if TYPE_CHECKING:
    from setpoint_engine.core.records import EngineReport


def export(
    output: Annotated[
        Path, Option("--output", "-o", help="The trace to write: CSV if it ends in .csv, or else JSON Lines.")
    ],
    urls: Annotated[
        list[str] | None,
        Argument(help="Engines, with SETPOINT_ADMIN_TOKEN set. By default, those that `setpoint up` runs."),
    ] = None,
    state_dir: StateDir = DEFAULT_STATE_DIR,
    namespace: Namespace = None,
    _context: KubeContext = None,
    name: Annotated[str | None, Option(help="Which deployment, where several run.")] = None,
) -> None:
    """Save running engines' recent requests as a trace.

    It has the times and lengths of each engine's last 2,048, and no text.

    \b
    Examples:
      setpoint export -o requests.jsonl
      setpoint export -o requests.jsonl -n default --name chat
      setpoint export -o requests.csv http://127.0.0.1:8001
    """
    from setpoint_tuner.offline.records import as_trace

    check_writable(output)
    reports = asyncio.run(_read_engines(urls) if urls else _read_what_runs(name, state_dir, namespace))
    if not (rows := list(as_trace(reports, time.time()))):
        raise CommandError("no request has ended on these engines yet")
    with explained(OSError):
        _write(rows, output)
    print(f"Wrote {len(rows):,} requests to {output}.")


def _write(rows: list[dict[str, float]], path: Path) -> None:
    with path.open("w", newline="") as file:
        if path.suffix.lower() == ".csv":
            csv.writer(file, lineterminator="\n").writerows([rows[0], *(row.values() for row in rows)])
        else:
            file.writelines(f"{json.dumps(row)}\n" for row in rows)


async def _read_engines(urls: list[str]) -> list["EngineReport"]:
    from setpoint_tuner.load.run import open_session
    from setpoint_tuner.offline.records import RecordsError, read_report

    with explained(RecordsError):
        async with open_session(admin_token(), patience=30) as session:
            return [await read_report(session, base_url(url)) for url in urls]


async def _read_what_runs(name: str | None, state_dir: Path, namespace: str | None) -> list["EngineReport"]:
    from setpoint_cli.clients.attached import read_attached
    from setpoint_operator.spec.names import TUNER_KIND

    resource = {}
    with suppress(CommandError):  # looking for its gateway will say what is wrong
        async with reader(state_dir, namespace) as read:
            resource = await read(name)
    if resource.get("kind") == TUNER_KIND:
        return await read_attached(resource, state_dir, namespace)
    return await _read_through_gateway(name, state_dir, namespace)


async def _read_through_gateway(
    name: str | None, state_dir: Path, namespace: str | None
) -> list["EngineReport"]:
    from pydantic import TypeAdapter

    from setpoint_cli.clients.gateways import UNREACHABLE, gateways
    from setpoint_engine.core.records import EngineReport

    found: dict[str | None, list[object]] = {}
    async with gateways(state_dir, namespace) as every:
        for gateway in (each for each in every if not name or each.deployment in (None, name)):
            try:
                answer = await gateway.get("/admin/engines", {"deployment": name or ""})
            except UNREACHABLE as error:
                raise CommandError(f"{gateway.name} didn't answer: {str(error) or 'timed out'}") from None
            found |= {pool or gateway.deployment: each for pool, each in answer["deployments"].items()}
    if (name := name or (next(iter(found)) if len(found) == 1 else None)) not in found:
        raise CommandError(
            f"give a --name that is running{''.join(f', such as {each}' for each in list(found)[:1])}"
        )
    if None in found[name]:
        raise CommandError(f"an engine of {name} didn't give its records; try again")
    return TypeAdapter(list[EngineReport]).validate_python(found[name])
