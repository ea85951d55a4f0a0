"""Jobs that stand and fall together."""

import asyncio
import signal
from collections.abc import Collection, Coroutine
from typing import Any


def set_on_signals(stop: asyncio.Event) -> None:
    for signal_number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(signal_number, stop.set)


async def until_one_ends(*jobs: Coroutine[Any, Any, object]) -> None:
    tasks = [asyncio.create_task(job) for job in jobs]
    try:
        await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    finally:
        await cancel(tasks)


async def cancel(tasks: Collection[asyncio.Task[Any]]) -> None:
    """Waits for them all, and raises the error of one that failed."""
    if errors := await errors_on_cancelling(tasks):
        raise errors[0]


async def errors_on_cancelling(tasks: Collection[asyncio.Task[Any]]) -> list[BaseException]:
    for task in tasks:
        task.cancel()
    await asyncio.gather(*tasks, return_exceptions=True)
    return [error for task in tasks if not task.cancelled() and (error := task.exception())]
