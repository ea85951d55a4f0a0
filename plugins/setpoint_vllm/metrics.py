"""Adds the knobs in force to vLLM's own /metrics, under the name that the bundled engine gives them."""

import asyncio
import json
import math
import time
from collections.abc import Awaitable, Callable
from functools import cache
from importlib import import_module
from typing import Any

from setpoint_vllm.channel import Call, Reply

_FRESH_SECONDS, _LONGEST_WAIT_SECONDS = 1.0, 0.05  # routers scrape many times a second


class KnobGauges:
    def __init__(self, ask: Callable[[Call], Awaitable[Reply]]) -> None:
        self._ask = ask
        self._asked_at = -math.inf
        self._reading: asyncio.Task[None] | None = None

    async def refresh(self) -> None:
        if time.monotonic() - self._asked_at > _FRESH_SECONDS and (not self._reading or self._reading.done()):
            self._asked_at, self._reading = time.monotonic(), asyncio.create_task(self._read())
            await asyncio.wait([self._reading], timeout=_LONGEST_WAIT_SECONDS)

    async def _read(self) -> None:
        if (answer := await self._ask(Call("GET", "/admin/knobs", {}))).status == 200:
            for knob, value in json.loads(answer.body).items():
                _gauge().labels(knob).set(value)


@cache
def _gauge() -> Any:
    return import_module("prometheus_client").Gauge("setpoint_knob", "A knob in force.", ["knob"])
