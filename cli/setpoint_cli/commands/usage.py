"""`setpoint usage`."""

import asyncio
import json
import re
import sys
from datetime import UTC, date, datetime, timedelta
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

from setpoint_cli.clients.resources import KubeContext, Namespace, StateDir
from setpoint_cli.support import DEFAULT_STATE_DIR, CommandError

if TYPE_CHECKING:
    from setpoint_gateway.config import StoreConfig

Row = dict[str, Any]


def usage(
    since: Annotated[
        str | None,
        Option(
            help="A day in UTC, such as 2027-01-31; or 7d, for today and the six before. By default, all."
        ),
    ] = None,
    state_dir: StateDir = DEFAULT_STATE_DIR,
    namespace: Namespace = None,
    _context: KubeContext = None,
    as_csv: Annotated[bool, Option("--csv", help="Print CSV, for a spreadsheet.")] = False,
    as_json: Annotated[bool, Option("--json", help="Print JSON.")] = False,
) -> None:
    """Show tokens and cost by tenant, model and day.

    \b
    Examples:
      setpoint usage --since 7d
      setpoint usage --since 2027-01-01 -n default --csv
    """
    from setpoint_cli.views.usage import show_csv, show_table

    if as_csv and as_json:
        raise CommandError("give --csv or --json, and not both")
    first = _first_day(since)
    found = asyncio.run(
        _from_a_cluster(namespace, first) if namespace else _from_stores(_local_stores(state_dir), first)
    )
    rows = _merged(found)
    if as_json:
        print(json.dumps({"rows": rows}, indent=2))
    else:
        (show_csv if as_csv else show_table)(rows)


def _first_day(since: str | None) -> date:
    if since is None:
        return date.min
    if days := re.fullmatch("([1-9][0-9]{0,4})d", since):
        return datetime.now(UTC).date() - timedelta(int(days[1]) - 1)
    try:
        return date.fromisoformat(since)
    except ValueError:
        raise CommandError(f"--since must be a day such as 2027-01-31, or 7d; not {since[:40]!r}") from None


def _local_stores(folder: Path) -> list["StoreConfig"]:
    from setpoint_gateway.config import GatewayConfig, StoreConfig
    from setpoint_operator.local.gateway import CONFIG_FILE, LEDGER_FILE

    stores = [StoreConfig(path=each) for each in sorted(folder.glob(f"*/{LEDGER_FILE}"))]
    for path in folder.glob(f"*/{CONFIG_FILE}"):
        try:
            store = GatewayConfig.model_validate_json(path.read_bytes()).store
        except (OSError, ValueError):  # its message could quote a password
            raise CommandError(f"{path} can't be read; `setpoint up` writes it again") from None
        stores += [store] if store and not store.path else []
    if not stores:
        raise CommandError(f"--state-dir {folder} has no ledger; for a cluster, give --namespace")
    return stores


async def _from_stores(configs: list["StoreConfig"], since: date) -> list[Row]:
    """Not through gateways, so that nothing need be running."""
    from setpoint_gateway.accounting.opening import open_store
    from setpoint_gateway.accounting.report import rows_of
    from setpoint_gateway.accounting.store import StoreError

    rows = []
    for store in map(open_store, configs):
        try:
            rows += rows_of(await store.read(since))
        except StoreError as error:
            raise CommandError(f"the ledger can't be read: {error}") from None
        finally:
            await store.close()
    return rows


async def _from_a_cluster(namespace: str, since: date) -> list[Row]:
    """From one pod of each gateway. A total with a part missing would mislead, so that is an error."""
    from setpoint_cli.clients.gateways import UNREACHABLE, gateways

    ledgers: dict[str, list[Row] | None] = {}
    problems = {}
    async with gateways(Path(), namespace) as pods:
        for pod in pods:
            if pod.owner in ledgers:
                continue
            try:
                answer = await pod.get("/admin/ledger", {"since": since.isoformat()})
            except UNREACHABLE as error:
                answer = {"problem": f"it didn't answer: {str(error) or 'timed out'}"}
            if "problem" in answer:
                problems[pod.owner] = answer["problem"]
            else:
                ledgers[pod.owner] = answer["rows"]
    if failed := [f"{name}: {why}" for name, why in problems.items() if name not in ledgers]:
        raise CommandError("; ".join(failed))
    if unrecorded := [name for name, rows in ledgers.items() if rows is None]:
        missing = f"no usage is recorded for {', '.join(unrecorded)}; give each gateway a `store`"
        if len(unrecorded) == len(ledgers):
            raise CommandError(missing)
        print(f"warning: {missing}", file=sys.stderr)
    return [row for rows in ledgers.values() for row in rows or ()]


def _merged(rows: list[Row]) -> list[Row]:
    """Several deployments may have served one tenant the same model."""
    merged: dict[tuple[str, ...], Row] = {}
    for row in rows:
        names = tuple(row[name] for name in ("day", "tenant", "model"))
        if (known := merged.setdefault(names, row)) is not row:
            for name, figure in row.items():
                if isinstance(figure, int | float):
                    known[name] = figure + (known[name] or 0)
    return [merged[names] for names in sorted(merged)]
