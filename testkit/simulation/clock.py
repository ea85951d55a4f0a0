"""An event loop that skips every wait, so that real asyncio code runs in virtual time."""

import asyncio
import selectors
from collections.abc import Callable, Coroutine
from typing import Any
from unittest.mock import patch

EPOCH = 1_800_000_000.0  # what `time.time` says when a run begins


class _Skipper(selectors.SelectSelector):
    now = 0.0

    def select(self, timeout: float | None = None) -> list[Any]:
        if timeout is None:
            raise RuntimeError("every task is waiting, and none of them for a time")
        self.now += timeout
        return []


class _VirtualLoop(asyncio.SelectorEventLoop):
    def __init__(self) -> None:
        self._skipper = _Skipper()
        super().__init__(self._skipper)

    def time(self) -> float:
        return self._skipper.now

    def run_in_executor(self, _executor: object, function: Callable[..., Any], *arguments: Any) -> Any:
        """At once, since time would race ahead of a thread."""
        future = self.create_future()
        future.set_result(function(*arguments))
        return future

    def call_exception_handler(self, context: dict[str, Any]) -> None:
        """A fault in a callback ends the run, where asyncio would only log it."""
        raise RuntimeError(context["message"]) from context.get("exception")


def run_virtually(main: Coroutine[Any, Any, Any]) -> Any:
    with asyncio.Runner(loop_factory=_VirtualLoop) as runner:
        now = runner.get_loop().time
        with patch("time.monotonic", now), patch("time.time", lambda: EPOCH + now()):
            return runner.run(main)
