"""Runs the real `setpoint` command on loopback, for tests and benchmarks."""

import asyncio
import os
import socket
import subprocess
import sys
import tempfile
import time
import urllib.error
import urllib.request
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

ROOT = Path(__file__).parents[1]
REAL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
ADMIN_TOKEN = "test-admin-token"
SETPOINT = [sys.executable, "-m", "setpoint_cli"]


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def wait_for(probe, what, *, seconds=60, every=0.05):
    """Returns the first truthy result of `probe`. `what` may be a function, to describe a late failure."""
    deadline = time.monotonic() + seconds
    while not (result := probe()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"gave up waiting for {what() if callable(what) else what}")
        time.sleep(every)
    return result


async def eventually(probe, what):
    return await asyncio.to_thread(wait_for, probe, what, every=0.01)


def status_of(url):
    try:
        with urllib.request.urlopen(url, timeout=5) as response:
            return response.status
    except urllib.error.HTTPError as error:
        return error.code
    except OSError:
        return None


@dataclass
class Running:
    process: subprocess.Popen
    url: str
    log_path: Path

    @property
    def log(self):
        return self.log_path.read_text()

    def wait_until_ready(self, seconds=900, path="/ready"):
        def ready():
            assert self.process.poll() is None, f"it exited with {self.process.returncode}:\n{self.log}"
            return status_of(self.url + path) == 200

        wait_for(ready, lambda: f"{self.url} to be ready:\n{self.log}", seconds=seconds, every=0.2)


@contextmanager
def running(*arguments, command=SETPOINT, env=None, cwd=None, ready=True, echo=False, stdin=None):
    """`setpoint ARGUMENTS --port FREE`. Whatever is left of it is killed on the way out."""
    port = free_port()
    with tempfile.NamedTemporaryFile(suffix=".log") as log:
        process = subprocess.Popen(
            [*command, *map(str, arguments), "--port", str(port)],
            stdin=stdin,
            stdout=None if echo else log,
            stderr=None if echo else log,
            cwd=cwd,
            env=os.environ | {"SETPOINT_ADMIN_TOKEN": ADMIN_TOKEN} | (env or {}),
        )
        try:
            server = Running(process, f"http://127.0.0.1:{port}", Path(log.name))
            if ready:
                server.wait_until_ready()
            yield server
        finally:
            kill_tree(process)


def kill_tree(process):
    if process.poll() is None:
        parent = psutil.Process(process.pid)
        parent.suspend()  # so that it starts no more, and none of them lives to see it go
        for member in [*parent.children(recursive=True), parent]:
            with suppress(psutil.NoSuchProcess):
                member.kill()
    process.wait()
