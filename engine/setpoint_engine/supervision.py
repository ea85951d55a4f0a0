"""What a process gets from whoever started it. Only the standard library, for vLLM's image."""

import os
import signal
import threading
import time
from contextlib import suppress
from pathlib import Path

from setpoint_engine.core.wire import ADMIN_TOKEN_FILE_VARIABLE, ADMIN_TOKEN_VARIABLE, SUPERVISED_VARIABLE

ORPHAN_SECONDS = 10  # as long as `up` itself would let open requests go on


def admin_token() -> str:
    if path := os.environ.get(ADMIN_TOKEN_FILE_VARIABLE):
        with suppress(OSError):  # its Secret may not exist
            return Path(path).read_text().strip()
    return os.environ.get(ADMIN_TOKEN_VARIABLE, "").strip()


def stop_with_supervisor(signal_number: int = signal.SIGTERM) -> None:
    """`setpoint up` holds our stdin open, so its end means that `up` is gone, even by SIGKILL."""

    def watch() -> None:
        while os.read(0, 1):
            pass
        os.kill(os.getpid(), signal_number)
        time.sleep(ORPHAN_SECONDS)
        os.kill(os.getpid(), signal.SIGKILL)

    if os.environ.pop(SUPERVISED_VARIABLE, None):
        threading.Thread(target=watch, daemon=True).start()
