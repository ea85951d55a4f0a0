"""Carries results from the step loop to the event loop, whose answers need the same interpreter lock.

A write costs far more than a token in it. So after each round of writes the event loop rests in proportion,
and what comes meanwhile goes out together. With few streams or slow steps, it ends before a step does.
"""

import asyncio
import time
from collections import deque
from collections.abc import Callable

from setpoint_engine.server.step_loop import Results

_REST_FOR_WORK = 3  # which leaves the steps three quarters of the time
_SHORTEST_REST_SECONDS = 0.001  # that a timer can give
_LONGEST_REST_SECONDS = 0.04


class Relay:
    def __init__(self, loop: asyncio.AbstractEventLoop, deliver: Callable[[Results], None]) -> None:
        self._loop, self._deliver = loop, deliver
        self._unsent: deque[Results] = deque()
        self._is_busy = False

    def publish(self, results: Results) -> None:
        """From the step loop's thread."""
        self._unsent.append(results)
        if not self._is_busy:
            self._loop.call_soon_threadsafe(self._send)

    def _send(self) -> None:
        if self._is_busy or not self._unsent:
            return
        self._is_busy, start = True, time.thread_time()
        try:
            for _ in range(len(self._unsent)):
                self._deliver(self._unsent.popleft())
        finally:
            self._loop.call_soon(self._rest, start)  # behind the answers that were just woken

    def _rest(self, start: float) -> None:
        seconds = min(_REST_FOR_WORK * (time.thread_time() - start), _LONGEST_REST_SECONDS)
        if seconds < _SHORTEST_REST_SECONDS:
            self._resume()
        else:
            self._loop.call_later(seconds, self._resume)

    def _resume(self) -> None:
        self._is_busy = False
        self._send()
