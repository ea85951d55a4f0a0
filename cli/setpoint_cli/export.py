"""`setpoint export`."""

import asyncio
import csv
import json
import time
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from setpoint_cli.resources import StateDir
from setpoint_cli.support import DEFAULT_STATE_DIR, CommandError, admin_token, explained
from setpoint_cli.traffic_options import base_url, check_writable


def export(
    output: Annotated[
        Path, Option("--output", "-o", help="The trace to write: CSV if it ends in .csv, or else JSON Lines.")
    ],
    urls: Annotated[
        list[str] | None,
        Argument(help="Engines, with SETPOINT_ADMIN_TOKEN set. By default, those that `setpoint up` runs."),
    ] = None,
    state_dir: StateDir = DEFAULT_STATE_DIR,
) -> None:
    """Save running engines' recent requests as a trace.

    It has the times and lengths of each engine's last 2,048, and no text.

    \b
    Examples:
      setpoint export -o requests.jsonl
      setpoint export -o requests.csv http://127.0.0.1:8001
    """
    from setpoint_tuner.bench.run import open_session
    from setpoint_tuner.records import RecordsError, as_trace, read_report

    check_writable(output)
    engines, token = (list(map(base_url, urls)), admin_token()) if urls else _local_engines(state_dir)

    async def read() -> list[dict[str, float]]:
        async with open_session(token, patience=30) as session:
            return list(as_trace([await read_report(session, url) for url in engines], time.time()))

    with explained(RecordsError, OSError):
        if not (rows := asyncio.run(read())):
            raise CommandError("no request has ended on these engines yet")
        _write(rows, output)
    print(f"Wrote {len(rows):,} requests to {output}.")


def _write(rows: list[dict[str, float]], path: Path) -> None:
    with path.open("w", newline="") as file:
        if path.suffix.lower() == ".csv":
            csv.writer(file, lineterminator="\n").writerows([rows[0], *(row.values() for row in rows)])
        else:
            file.writelines(f"{json.dumps(row)}\n" for row in rows)


def _local_engines(folder: Path) -> tuple[list[str], str]:
    from setpoint_gateway.config import GatewayConfig
    from setpoint_operator.local.store import Store

    store = Store(folder)
    if not (name := next(filter(store.is_running, store.names()), None)):
        raise CommandError(f"`setpoint up` isn't running from --state-dir {folder}; give the engines' URLs")
    with explained(OSError):
        config = GatewayConfig.model_validate_json((folder / name / "gateway.json").read_bytes())
        return config.engines, (folder / name / "admin-token").read_text()
