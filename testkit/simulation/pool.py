"""Runs the twin's jobs in this process. Each answer takes a while of virtual time."""

import asyncio
import time
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

ANSWER_SECONDS = 5


class _Answer(Future[Any]):
    def __init__(self, result: object, is_due: Callable[[], bool]) -> None:
        super().__init__()
        self.set_result(result)
        self.done = is_due

    def add_done_callback(self, callback: Callable[[Future[Any]], object]) -> None:
        asyncio.get_running_loop().call_later(ANSWER_SECONDS + 0.001, callback, self)


class InstantPool:
    def __init__(self, now: Callable[[], float]) -> None:
        self.slowest_seconds = 0.0  # of processor time
        self._now = now

    def submit(self, job: Callable[[], Any], **_: object) -> Future[Any]:
        due, began = self._now() + ANSWER_SECONDS, time.process_time()
        answer = _Answer(job(), lambda: self._now() >= due)
        self.slowest_seconds = max(self.slowest_seconds, time.process_time() - began)
        return answer
