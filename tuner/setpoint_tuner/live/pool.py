"""The few processes that all of an operator's searches share."""

import threading
from collections.abc import Callable
from concurrent.futures import Future, ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from multiprocessing import get_context
from typing import Protocol, TypeVar

from setpoint_tuner.live.worker import start_worker

Answer = TypeVar("Answer")


class Pool(Protocol):
    def submit(self, job: Callable[[], Answer], *, is_urgent: bool = False) -> Future[Answer]: ...


class SearchPool:
    """Workers start when first needed, and are replaced if one dies.

    They get only the processor time that nothing else wants. But engines that are overloaded leave none, so
    an urgent job has workers of its own, which take their fair share.
    """

    def __init__(self, workers: int = 1) -> None:
        self._workers = workers
        self._lock = threading.Lock()
        self._executors: dict[bool, ProcessPoolExecutor] = {}  # by urgency

    def submit(self, job: Callable[[], Answer], *, is_urgent: bool = False) -> Future[Answer]:
        with self._lock:
            try:
                return self._running(is_urgent).submit(job)
            except BrokenProcessPool:
                self._stop(is_urgent)
                return self._running(is_urgent).submit(job)

    def close(self) -> None:
        """A search that is running is cut short."""
        with self._lock:
            for is_urgent in list(self._executors):
                self._stop(is_urgent)

    def _running(self, is_urgent: bool) -> ProcessPoolExecutor:
        if is_urgent not in self._executors:
            executor = ProcessPoolExecutor(
                self._workers, get_context("spawn"), start_worker, (not is_urgent,)
            )
            self._executors[is_urgent] = executor
        return self._executors[is_urgent]

    def _stop(self, is_urgent: bool) -> None:
        executor = self._executors.pop(is_urgent)
        # Python has a public way to do this only from 3.14.
        for worker in list((executor._processes or {}).values()):
            worker.kill()
        executor.shutdown(cancel_futures=True)
