"""One supervised `setpoint` process: started, probed, and started again when it dies or hangs."""

import os
import socket
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from pathlib import Path

import aiohttp

from setpoint_gateway.config import pod_url
from setpoint_operator.workloads import Member, explain_exit

# Tells the child to stop when its stdin closes, which happens however we die.
SUPERVISED_VARIABLE = "SETPOINT_SUPERVISED"
_REFUSED_SETTINGS = 2  # the command's exit code for bad input
_FAILED_PROBES_UNTIL_KILL = 5
_LONGEST_BACKOFF_SECONDS = 30


class Child:
    def __init__(
        self, name: str, command: str, arguments: Sequence[str], log: Path, host: str | None, port: int | None
    ) -> None:
        """With no host it is a job: it listens nowhere, and runs until it has succeeded once."""
        self.has_succeeded = False
        self.name = name
        self.ready = False
        self.problem: str | None = None
        self.refused_settings = False
        self.url = ""
        self._command, self._arguments, self._log, self._host, self._port = (
            command,
            arguments,
            log,
            host,
            port,
        )
        self._process: subprocess.Popen[bytes] | None = None
        self._last_port = 0
        self._has_answered = False
        self._failed_probes = 0
        self._crashes = 0
        self._next_start = 0.0

    @property
    def is_alive(self) -> bool:
        return self._process is not None and self._process.poll() is None

    def as_member(self, *, is_current: bool = True) -> Member:
        return Member(self.name, self.url if self.is_alive else None, self.ready, is_current, self.problem)

    def keep_running(self, environment: Mapping[str, str]) -> None:
        if self._process and not self.is_alive:
            self.has_succeeded = self._host is None and self._process.returncode == 0
            self._note_exit(self._process.returncode)
            self.close()
        if self._process is None and not self.has_succeeded and time.monotonic() >= self._next_start:
            self._start(environment)

    async def probe(self, session: aiohttp.ClientSession) -> None:
        try:
            async with session.get(f"{self.url}/health", timeout=aiohttp.ClientTimeout(total=2)) as reply:
                self.ready = reply.status == 200 and self.is_alive
        except (aiohttp.ClientError, TimeoutError):
            self.ready = False
        if self.ready:
            self._has_answered, self._failed_probes, self._crashes, self.problem = True, 0, 0, None
        elif self._has_answered:  # until then it is loading, for as long as that takes
            self._failed_probes += 1
            if self._failed_probes >= _FAILED_PROBES_UNTIL_KILL and self._process:
                self._process.kill()

    def drain(self) -> None:
        """Asks it to finish its open requests and exit."""
        if self._process:
            self._process.terminate()

    def close(self) -> None:
        if self._process:
            with self._process:  # closes its pipe, and reaps it
                self._process.kill()
        self._process, self.ready = None, False

    def _start(self, environment: Mapping[str, str]) -> None:
        # -P keeps the working folder off the child's import path.
        command = [sys.executable, "-P", "-m", "setpoint_cli", self._command]
        if self._host is not None:
            # The same one as before if it can be: on a full disk, the gateway can't be told of another.
            port = self._last_port = self._port or _free_port(self._last_port)
            reachable = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(self._host, self._host)
            self.url, self._has_answered, self._failed_probes = pod_url(reachable, port), False, 0
            command += [f"--host={self._host}", f"--port={port}"]
        with self._log.open("ab") as log:
            self._process = subprocess.Popen(
                [*command, *self._arguments],
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
                env={**os.environ, **environment, SUPERVISED_VARIABLE: "1"},
                start_new_session=True,  # Ctrl-C is for us, so that we can stop things in order
            )

    def _note_exit(self, code: int) -> None:
        self.refused_settings = code == _REFUSED_SETTINGS
        self.problem = explain_exit(code, self._log.read_text(errors="replace"))
        self._next_start = time.monotonic() + min(_LONGEST_BACKOFF_SECONDS, 2**self._crashes - 1)
        self._crashes += 1


def _free_port(preferred: int) -> int:
    try:
        server = socket.create_server(("127.0.0.1", preferred))
    except OSError:
        server = socket.create_server(("127.0.0.1", 0))
    with server:
        return int(server.getsockname()[1])
