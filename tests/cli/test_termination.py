"""The kernel ignores an unhandled SIGTERM to a container's first process. These inherit the same."""

import os
import signal
import socket
import subprocess
import sys
from contextlib import contextmanager

from testkit.processes import SETPOINT
from tests.support import s3


@contextmanager
def deaf_to_sigterm(*command, **options):
    with subprocess.Popen(["sh", "-c", "trap '' TERM; exec \"$@\"", "sh", *command], **options) as process:
        try:
            yield process
        finally:
            process.kill()


def test_serve_exits_while_it_loads(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as hub:
        hub.settimeout(120)
        env = os.environ | {"HF_ENDPOINT": f"http://127.0.0.1:{hub.getsockname()[1]}", "no_proxy": "*"}
        env |= {"HF_HOME": str(tmp_path), "HF_HUB_OFFLINE": "0"}
        with deaf_to_sigterm(*SETPOINT, "serve", "org/model", "--port=0", env=env) as serve, hub.accept()[0]:
            serve.terminate()
            assert serve.wait(60) == 128 + signal.SIGTERM


def test_fetch_exits_while_it_downloads(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as store:
        store.settimeout(120)
        env = os.environ | s3.CREDENTIALS | {"AWS_ENDPOINT_URL": f"http://127.0.0.1:{store.getsockname()[1]}"}
        with deaf_to_sigterm(*SETPOINT, "fetch", s3.URL, tmp_path, env=env) as fetch, store.accept()[0]:
            fetch.terminate()
            assert fetch.wait(60) == 128 + signal.SIGTERM


def test_an_exit_does_not_wait_for_a_thread_that_is_stuck():
    program = """
import threading
from setpoint_cli.termination import exit_on_sigterm
exit_on_sigterm()
threading.Thread(target=threading.Event().wait).start()
try:
    print("loading", flush=True)
    threading.Event().wait()
finally:
    print("cleaned up", flush=True)
"""
    with deaf_to_sigterm(sys.executable, "-c", program, stdout=subprocess.PIPE, text=True) as process:
        assert process.stdout.readline() == "loading\n"
        process.terminate()
        assert (process.wait(60), process.stdout.read()) == (128 + signal.SIGTERM, "cleaned up\n")
