"""Reads adapters beside the steps, and has the step loop take them on and let them go."""

import asyncio
import logging
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

from setpoint_engine.adapter_set import AdapterSet, Entry
from setpoint_engine.core.errors import SettingError
from setpoint_engine.model.loading.adapters import read_adapter
from setpoint_engine.model.loading.model import LoadedModel
from setpoint_engine.model.memory.host import return_freed_memory
from setpoint_engine.server.settings import EngineSettings
from setpoint_engine.server.step_loop import StepLoop

logger = logging.getLogger(__name__)
T = TypeVar("T")


def starting_adapters(settings: EngineSettings, model: LoadedModel, steps: StepLoop) -> AdapterSet[int]:
    """Before the step loop starts. A bad one among the flags stops the start, as any wrong flag does."""
    adapters = AdapterSet(_Loader(model, steps), settings.names, logger)
    for name, source in settings.adapters.items():
        try:
            if name in settings.names:
                raise SettingError("that is the model's own name")
            adapters.entries[name] = Entry(
                source, "Ready", loaded=steps.attach_now(read_adapter(model, source))
            )
        except SettingError as error:
            raise SettingError(f"--lora-modules {name}: {error}") from None
        logger.info("Loaded adapter %r from %s.", name, source)
    return adapters


class _Loader:
    def __init__(self, model: LoadedModel, steps: StepLoop) -> None:
        self._model = model
        self._steps = steps

    async def load(self, name: str, source: str) -> int:
        def read_and_attach() -> int:
            try:
                return self._steps.attach(read_adapter(self._model, source)).result()
            finally:
                return_freed_memory()

        return await _in_daemon_thread(read_and_attach)

    def drop(self, name: str, loaded: int) -> None:
        self._steps.retire(loaded)


async def _in_daemon_thread(function: Callable[[], T]) -> T:
    """A pool's thread would hold up the exit for as long as a download hangs."""
    result: Future[T] = Future()
    result.set_running_or_notify_cancel()

    def run() -> None:
        try:
            result.set_result(function())
        except Exception as error:
            result.set_exception(error)

    threading.Thread(target=run, name="adapter", daemon=True).start()
    return await asyncio.wrap_future(result)
