"""What a search worker does first. It imports little, since until then it competes with the engines."""

import os
import threading
from contextlib import suppress
from multiprocessing import parent_process
from pathlib import Path


def start_worker(is_idle: bool) -> None:
    def end_with_parent() -> None:
        if parent := parent_process():
            parent.join()
            os._exit(0)

    os.environ["OPENBLAS_NUM_THREADS"] = "1"  # its threads would spin on a second core
    os.setsid()  # Ctrl-C is for the parent
    threading.Thread(target=end_with_parent, daemon=True).start()
    if is_idle:
        yield_to_everything()


def yield_to_everything() -> None:
    os.nice(19)
    with suppress(OSError):  # a sandbox may allow only the niceness
        os.sched_setscheduler(0, os.SCHED_IDLE, os.sched_param(0))
    # Linux shares time among sessions first, and each engine has its own. Niceness only counts within one.
    with suppress(OSError):
        Path("/proc/self/autogroup").write_text("19")
