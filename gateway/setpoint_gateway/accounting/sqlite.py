"""The ledger of a lone gateway, in a file."""

import asyncio
import sqlite3
from collections.abc import Callable
from contextlib import closing
from datetime import date
from pathlib import Path
from typing import TypeVar

from setpoint_gateway.accounting.store import Account, Books, Receipt, StoreError, Update, Used
from setpoint_gateway.tenancy.budget import Period

VERSION = 1
_TABLES = f"""
    BEGIN IMMEDIATE;
    CREATE TABLE IF NOT EXISTS usage (
        day TEXT, tenant TEXT, model TEXT, deployment TEXT, gateway TEXT,
        requests INTEGER, prompt_tokens INTEGER, cached_tokens INTEGER, output_tokens INTEGER,
        PRIMARY KEY (day, tenant, model, deployment, gateway)
    );
    CREATE TABLE IF NOT EXISTS costs (day TEXT, deployment TEXT, cost REAL, PRIMARY KEY (day, deployment));
    CREATE TABLE IF NOT EXISTS gateways (name TEXT PRIMARY KEY, sequence INTEGER);
    PRAGMA user_version = {VERSION};
    COMMIT;
"""
_Result = TypeVar("_Result")


class SqliteStore:
    shares_quotas = False

    def __init__(self, path: Path) -> None:
        self._path = path

    async def write(self, update: Update) -> Receipt:
        return await asyncio.to_thread(self._within_a_transaction, lambda file: _write(file, update))

    async def read(self, since: date) -> Books:
        return await asyncio.to_thread(self._within_a_transaction, lambda file: _read(file, since))

    async def close(self) -> None:
        """Each call opens the file again, so that it may be moved or removed."""

    def _within_a_transaction(self, work: Callable[[sqlite3.Connection], _Result]) -> _Result:
        try:
            with closing(sqlite3.connect(self._path)) as file, file:
                if (version := file.execute("PRAGMA user_version").fetchone()[0]) > VERSION:
                    raise StoreError(f"{self._path} is from a newer Setpoint")
                if not version:
                    file.executescript(_TABLES)
                return work(file)
        except sqlite3.Error as error:
            raise StoreError(f"{self._path}: {error}") from None


def _write(file: sqlite3.Connection, update: Update) -> Receipt:
    last = file.execute("SELECT sequence FROM gateways WHERE name = ?", [update.gateway]).fetchone()
    rows = [(*account, update.gateway, *used) for account, used in update.usage.items()]
    costs = [(update.day, name, price * update.seconds) for name, price in update.prices.items() if price]
    if rows:
        file.executemany("REPLACE INTO usage VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?)", rows)
        file.execute("REPLACE INTO gateways VALUES (?, ?)", [update.gateway, update.sequence])
    if costs:
        file.executemany(
            "INSERT INTO costs VALUES (?, ?, ?) ON CONFLICT DO UPDATE SET cost = cost + excluded.cost", costs
        )
    periods = (each.name_on(date.fromisoformat(update.day)) for each in Period)
    totals = {name: _totals_in(file, name) for name in periods} if update.wants_totals else None
    return Receipt(last[0] if last else 0, totals=totals)


def _totals_in(file: sqlite3.Connection, period: str) -> dict[str, int]:
    query = "SELECT tenant, sum(prompt_tokens + output_tokens) FROM usage WHERE day GLOB ? GROUP BY tenant"
    return dict(file.execute(query, [f"{period}*"]))


def _read(file: sqlite3.Connection, since: date) -> Books:
    usage = file.execute(
        "SELECT day, tenant, model, deployment, sum(requests), sum(prompt_tokens), sum(cached_tokens),"
        " sum(output_tokens) FROM usage WHERE day >= ? GROUP BY 1, 2, 3, 4",
        [since.isoformat()],
    )
    costs = file.execute("SELECT day, deployment, cost FROM costs WHERE day >= ?", [since.isoformat()])
    return Books(
        {Account(*row[:4]): Used(*row[4:]) for row in usage}, {(day, name): cost for day, name, cost in costs}
    )
