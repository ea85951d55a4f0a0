"""One supervised process: started, probed, and started again when it dies or hangs."""

import os
import shutil
import signal
import socket
import subprocess
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

import aiohttp
import psutil

from setpoint_engine.core.wire import SUPERVISED_VARIABLE, bearer
from setpoint_gateway.config import pod_url
from setpoint_operator.control.workloads import LOAD_SECONDS, Member, explain_exit

Command = Callable[[Sequence[str]], Sequence[str]]  # given the flags that say where to listen

_LONGEST_DRAIN_SECONDS = 300  # as for a pod
_FAILED_PROBES_UNTIL_KILL = 5
_FROZEN_SECONDS = 60  # of loading with no processor time used; even a download uses some
_FROZEN_DRAINING_SECONDS = 30
_LONGEST_BACKOFF_SECONDS = 30
_MOST_LOG_BYTES = 32 << 20


class Child:
    def __init__(
        self,
        name: str,
        command: Command,
        log: Path,
        host: str | None,
        port: int | None,
        *,
        refusal_codes: Sequence[int] = (2,),
    ) -> None:
        """With no host it is a job: it listens nowhere, and runs until it has succeeded once."""
        self.has_succeeded = False
        self.name = name
        self.ready = False
        self.problem: str | None = None
        self.last_exit: tuple[int, str] | None = None  # when, and why
        self.refused_settings = False
        self.url = ""
        self._command, self._log, self._host, self._port = command, log, host, port
        self._refusal_codes = refusal_codes
        self._process: subprocess.Popen[bytes] | None = None
        self._last_port = self._log_start = 0
        self._has_answered = self._is_draining = False
        self._failed_probes = 0
        self._crashes = 0
        self._next_start = self._started_at = self._drain_ends = 0.0
        self._last_work = (0.0, 0.0)  # the processor time used, and when that last changed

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
        with suppress(OSError):
            self._rotate_log()

    async def probe(self, session: aiohttp.ClientSession, path: str = "/health", token: str = "") -> None:
        headers = bearer(token) if token else {}
        timeout = aiohttp.ClientTimeout(total=2)
        try:
            async with session.get(self.url + path, headers=headers, timeout=timeout) as reply:
                self.ready = reply.status == 200 and self.is_alive
        except (aiohttp.ClientError, TimeoutError):
            self.ready = False
        if self.ready:
            self._has_answered, self._failed_probes, self._crashes, self.problem = True, 0, 0, None
        elif self._process and self.is_alive:
            self._failed_probes += self._has_answered
            is_hung = self._failed_probes >= _FAILED_PROBES_UNTIL_KILL
            if is_hung or (not self._has_answered and self._is_stuck(self._started_at + LOAD_SECONDS)):
                self._process.kill()

    def drain(self) -> None:
        """Asks it to finish its open requests and exit."""
        if self._process and not self._is_draining:  # a second signal would tell it not to wait
            self._is_draining, self._drain_ends = True, time.monotonic() + _LONGEST_DRAIN_SECONDS
            self._process.terminate()

    @property
    def has_drained(self) -> bool:
        """Or never will."""
        return not self.is_alive or self._is_stuck(self._drain_ends)

    def close(self) -> None:
        if self._process:
            with self._process, suppress(ProcessLookupError):  # closes its pipe, and reaps it
                os.killpg(self._process.pid, signal.SIGKILL)  # its own workers too
        self._process, self.ready = None, False

    def _rotate_log(self) -> None:
        """A gateway writes a line for each request. It appends, so the file can be emptied under it."""
        if self._log.stat().st_size > _MOST_LOG_BYTES:
            shutil.copyfile(self._log, f"{self._log}.1")
            os.truncate(self._log, 0)
            self._log_start = 0

    def _is_stuck(self, deadline: float) -> bool:
        now, used = time.monotonic(), 0.0
        with suppress(psutil.Error):
            leader = psutil.Process(self._process.pid if self._process else None)
            family = [leader] if self._is_draining else [leader, *leader.children(recursive=True)]
            used = sum(sum(member.cpu_times()[:2]) for member in family)
        if used != self._last_work[0]:
            self._last_work = (used, now)
        longest = _FROZEN_DRAINING_SECONDS if self._is_draining else _FROZEN_SECONDS
        return now - self._last_work[1] > longest or now > deadline

    def _start(self, environment: Mapping[str, str]) -> None:
        listening = []
        if self._host is not None:
            # The same one as before if it can be: on a full disk, the gateway can't be told of another.
            port = self._last_port = self._port or _free_port(self._last_port)
            reachable = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(self._host, self._host)
            self.url, self._has_answered, self._failed_probes = pod_url(reachable, port), False, 0
            listening = [f"--host={self._host}", f"--port={port}"]
        with self._log.open("ab") as log:
            self._log_start, self._started_at = log.tell(), time.monotonic()
            self._last_work = (0.0, self._started_at)
            self._process = subprocess.Popen(
                self._command(listening),
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
                env={**os.environ, **environment, SUPERVISED_VARIABLE: "1"},
                start_new_session=True,  # Ctrl-C is for us, so that we can stop things in order
            )

    def _note_exit(self, code: int) -> None:
        self.refused_settings = code in self._refusal_codes and not self._has_answered
        self.problem = explain_exit(code, self._log.read_bytes()[self._log_start :].decode(errors="replace"))
        self.last_exit = int(time.time()), self.problem
        self._next_start = time.monotonic() + min(_LONGEST_BACKOFF_SECONDS, 2**self._crashes - 1)
        self._crashes += 1


def _free_port(preferred: int) -> int:
    try:
        server = socket.create_server(("127.0.0.1", preferred))
    except OSError:
        server = socket.create_server(("127.0.0.1", 0))
    with server:
        return int(server.getsockname()[1])
