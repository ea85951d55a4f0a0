"""The few processes that all of an operator's searches share."""

import os
import signal
import threading
from collections.abc import Callable
from concurrent.futures import Future, ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from multiprocessing import get_context, parent_process
from typing import Any, Protocol, TypeVar

Answer = TypeVar("Answer")
_NICENESS = 5  # on one machine, engines come first


class Pool(Protocol):
    def submit(self, function: Callable[..., Answer], /, *arguments: Any) -> Future[Answer]: ...


class SearchPool:
    """Workers start when first needed, and are replaced if one dies."""

    def __init__(self, workers: int = 1) -> None:
        self._workers = workers
        self._lock = threading.Lock()
        self._executor: ProcessPoolExecutor | None = None

    def submit(self, function: Callable[..., Answer], /, *arguments: Any) -> Future[Answer]:
        with self._lock:
            try:
                return self._running().submit(function, *arguments)
            except BrokenProcessPool:
                self._stop()
                return self._running().submit(function, *arguments)

    def close(self) -> None:
        """A search that is running is cut short."""
        with self._lock:
            self._stop()

    def _running(self) -> ProcessPoolExecutor:
        self._executor = self._executor or ProcessPoolExecutor(
            self._workers, get_context("spawn"), _start_worker
        )
        return self._executor

    def _stop(self) -> None:
        if executor := self._executor:
            # Python has a public way to do this only from 3.14.
            for worker in list((executor._processes or {}).values()):
                worker.kill()
            executor.shutdown(cancel_futures=True)
        self._executor = None


def _start_worker() -> None:
    def end_with_parent() -> None:
        if parent := parent_process():
            parent.join()
            os._exit(0)

    os.nice(_NICENESS)
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for the parent
    threading.Thread(target=end_with_parent, daemon=True).start()
