"""`setpoint usage`, on a ledger as its first version wrote it."""

import csv
import json
import sqlite3
import subprocess
from contextlib import closing

import pytest

from testkit.processes import ROOT, SETPOINT


@pytest.fixture
def usage(tmp_path):
    (tmp_path / "gateway.front").mkdir()
    with closing(sqlite3.connect(tmp_path / "gateway.front/usage.sqlite")) as file:
        file.executescript((ROOT / "tests/fixtures/ledger-v1.sql").read_text())

    def run(*flags, code=0):
        ran = subprocess.run(
            [*SETPOINT, "usage", "--state-dir", tmp_path, *flags], capture_output=True, text=True
        )
        assert ran.returncode == code, ran.stderr
        return ran.stderr if code else ran.stdout

    return run


def test_rows_add_up_gateways_and_share_each_days_cost(usage):
    rows = json.loads(usage("--json", "--since", "2026-12-31"))["rows"]
    figures = [(e["tenant"], e["model"], e["promptTokens"], e["outputTokens"], e["cost"]) for e in rows]
    assert figures == [("007", "=adapter", 150, 100, 12), ("search", "org/chat", 500, 250, 36)]
    assert "75.0%" in usage("--since", "2026-12-31") and len(json.loads(usage("--json"))["rows"]) == 3


def test_names_stay_text_in_a_spreadsheet(usage):
    rows = list(csv.DictReader(usage("--csv").splitlines()))
    assert [row["tenant"] for row in rows] == ["'mar-1", "'007", "search"]
    assert (rows[1]["model"], rows[0]["cost"]) == ("'=adapter", "")


def test_what_is_wrong_is_named(usage, tmp_path):
    assert "--since must be" in usage("--since", "31/12/2026", code=2)
    assert "has no ledger" in usage("--state-dir", tmp_path / "none", code=2)
