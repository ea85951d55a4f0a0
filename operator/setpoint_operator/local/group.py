"""Runs the ranks of one replica as a LeaderWorkerSet would: when any of them ends, all do.

Its argument is their commands as JSON, the leader's first.
"""

import json
import os
import signal
import socket
import subprocess
import sys
from collections.abc import Sequence
from contextlib import suppress

import psutil

from setpoint_engine.core.wire import SUPERVISED_VARIABLE


def as_one_command(leader: Sequence[str], worker: Sequence[str], nodes: int) -> list[str]:
    with socket.create_server(("127.0.0.1", 0)) as unused:
        meeting = ["--master-addr=127.0.0.1", f"--master-port={unused.getsockname()[1]}"]
    commands = [[*(worker if rank else leader), *meeting, f"--node-rank={rank}"] for rank in range(nodes)]
    return [sys.executable, "-P", "-m", "setpoint_operator.local.group", json.dumps(commands)]


def main() -> None:
    first, *others = json.loads(sys.argv[1])
    leader = subprocess.Popen(first)  # it has our stdin, and so stops when `setpoint up` has gone
    signal.signal(signal.SIGTERM, lambda *_: leader.terminate())  # the others serve until it has drained
    os.environ.pop(SUPERVISED_VARIABLE, None)
    ranks = [leader, *(subprocess.Popen(each, stdin=subprocess.DEVNULL) for each in others)]
    pid, status = os.wait()
    code = os.waitstatus_to_exitcode(status)
    if pid != leader.pid and code < 0:
        print(f"error: rank {[each.pid for each in ranks].index(pid)} was killed", flush=True)
    for process in psutil.process_iter():  # a rank's own workers too, though it has left them orphans
        with suppress(psutil.Error, ProcessLookupError):
            if os.getpgid(process.pid) == os.getpid() != process.pid:
                process.kill()
    os._exit(code if code >= 0 else 128 - code)


if __name__ == "__main__":
    main()
