"""The knobs in force, and the lease that ends a trial without anyone's help."""

import asyncio
import logging
import time
from collections.abc import Callable
from dataclasses import dataclass

from setpoint_engine.core.config import SchedulerConfig
from setpoint_engine.core.knobs import Knobs

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Lease:
    name: str
    seconds: float


class LiveKnobs:
    def __init__(self, config: SchedulerConfig, knobs: Knobs, apply: Callable[[Knobs, int], None]) -> None:
        self.current = knobs
        self.revision = 0
        self.revision_start = time.monotonic()
        self.lease: str | None = None
        self._config = config
        self._apply = apply
        self._last_good = knobs
        self._expiry: asyncio.TimerHandle | None = None

    def set(self, knobs: Knobs, lease: Lease | None = None) -> None:
        """With a lease, the last knobs that were set without one come back when it runs out."""
        self._config.check(knobs)
        if self._expiry:
            self._expiry.cancel()
        if lease:
            self._expiry = asyncio.get_running_loop().call_later(lease.seconds, self.set, self._last_good)
        else:
            self._last_good = knobs
        self.lease = lease.name if lease else None
        if knobs != self.current:
            self.current, self.revision_start = knobs, time.monotonic()
            self.revision += 1
            self._apply(knobs, self.revision)
            logger.info("Knobs%s: %s", " on trial" if lease else "", knobs)
