"""Loaded by each Python process of a soak. On SIGUSR2 it writes how many asyncio tasks it has."""

import os
import signal
import sys
from contextlib import suppress
from pathlib import Path


def _count_tasks(*_):
    import asyncio

    # A handler runs in the main thread, where the event loop does.
    with suppress(RuntimeError):  # it is still starting, and has none
        Path(os.environ["SOAK_TASKS"], str(os.getpid())).write_text(f"{len(asyncio.all_tasks())}\n")


signal.signal(signal.SIGUSR2, _count_tasks)
if "--multiprocessing-fork" in sys.orig_argv:  # a search worker
    from setpoint_tuner.live import worker

    # In a pod, a search yields only to its operator. Here it would yield to all that a busy machine runs.
    worker.yield_to_everything = lambda: None
    if os.environ.get("SOAK_QUICK_TWIN"):
        import quick_twin

        quick_twin.install()
