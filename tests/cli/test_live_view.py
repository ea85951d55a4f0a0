import json
import os
import pty
import shutil
import signal
import subprocess
from functools import partial

from rich.console import Console

from setpoint_cli.views import progress
from setpoint_cli.views.live_status import COLUMN_SECONDS, Trends, screen
from setpoint_operator.status import SloStatus, Status, TargetStatus
from testkit.processes import ROOT, SETPOINT, kill_tree

STATE = ROOT / "tests/fixtures/state-v1.json"


def lines_of(renderable, console):
    return ["".join(part.text for part in line).rstrip() for line in console.render_lines(renderable)]


def measuring(latency):
    target = TargetStatus(target="7s", measured=latency, verdict="met")
    return Status(slo=SloStatus(verdict="met", percentile=95, targets={"latency": target}))


def test_a_trend_is_scaled_to_its_target_and_shows_gaps():
    trends = Trends()
    for column, status in [(0, measuring("lost")), (1, measuring("7s")), (2, None), (4, measuring("1s"))]:
        trends.add(status, column * COLUMN_SECONDS)
    _, row = lines_of(trends.table(80), Console(width=80))
    assert "1s of 7s" in row and row.endswith("██  ▂")


def test_a_small_terminal_keeps_the_newest_trials():
    resource = json.loads(STATE.read_text())["resource"]
    trial = resource["status"]["tuning"]["trials"][0]
    resource["status"]["tuning"]["trials"] = [trial | {"number": number} for number in range(1, 21)]
    console = Console(width=160, height=16)
    lines = lines_of(screen(console, resource, Trends(), None), console)
    assert len(lines) in (15, 16) and lines[-1].startswith("Trial 20: ")


def test_on_a_terminal_it_outlives_a_failed_reading_and_gives_the_screen_back(tmp_path):
    (tmp_path / "chat").mkdir()
    state = shutil.copy(STATE, tmp_path / "chat/state.json")
    ours, theirs = pty.openpty()
    command = [*SETPOINT, "status", "--watch", "--state-dir", tmp_path]
    # A suite that runs in a shell's background would pass on its deafness to Ctrl-C.
    heed_ctrl_c = partial(signal.signal, signal.SIGINT, signal.SIG_DFL)
    watching = subprocess.Popen(
        command, stdout=theirs, env=os.environ | {"TERM": "xterm"}, preexec_fn=heed_ctrl_c
    )
    os.close(theirs)

    def read_until(text):
        seen = b""
        while text not in seen:
            seen += os.read(ours, 4096)

    try:
        read_until(b"Stopped")
        state.unlink()
        read_until(b"Out of date")
        watching.send_signal(signal.SIGINT)
        read_until(b"\x1b[?1049l")
        assert watching.wait() == 0
    finally:
        kill_tree(watching)
        os.close(ours)


def test_progress_goes_to_a_log_as_lines(monkeypatch, capsys):
    monkeypatch.setattr(progress, "LINE_SECONDS", 0)
    with progress.progress_bar("Requests", 9) as advance:
        advance()
        advance(5)
    assert capsys.readouterr().err.splitlines()[:2] == ["Requests: 1 of 9", "Requests: 5 of 9"]
