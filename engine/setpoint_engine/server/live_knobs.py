"""Moves the step loop's knobs, and moves them back when a lease or a claim runs out."""

import asyncio
import logging
import math
import time
from collections.abc import Callable, Mapping

from setpoint_engine.core.config import SchedulerConfig
from setpoint_engine.core.knobs import Knobs
from setpoint_engine.core.lease import KnobsInForce, Lease

logger = logging.getLogger(__name__)


class LiveKnobs:
    def __init__(self, config: SchedulerConfig, knobs: Knobs, apply: Callable[[Knobs, int], None]) -> None:
        self.in_force = KnobsInForce(knobs, knobs, time.monotonic())
        self._config = config
        self._apply = apply
        self._expiry: asyncio.TimerHandle | None = None
        self._ended_lease: tuple[str | None, float] = (None, -math.inf)

    @property
    def current(self) -> Knobs:
        return self.in_force.current

    def lease_since(self, moment: float) -> str | None:
        """The latest trial that has been in force since then."""
        name, end = self._ended_lease
        return self.in_force.lease or (name if end >= moment else None)

    def set(self, knobs: Knobs, lease: Lease | None = None) -> None:
        after = self.in_force.set(knobs, lease, time.monotonic())
        self._config.check(knobs)
        self._become(after)

    def claim(self, query: Mapping[str, str]) -> Knobs:
        """Returns those that it had before the claim."""
        self._become(after := self.in_force.claimed(query, time.monotonic()))
        assert after.claim
        return after.claim.own_knobs

    def _become(self, after: KnobsInForce) -> None:
        before, self.in_force = self.in_force, after
        if before.lease:
            self._ended_lease = (before.lease, time.monotonic())
        if self._expiry:
            self._expiry.cancel()
        if math.isfinite(end := after.next_expiry):
            loop = asyncio.get_running_loop()
            self._expiry = loop.call_later(end - time.monotonic(), self._become, after.at(end))
        if after.current != before.current:
            self._apply(after.current, after.revision)
            logger.info("Knobs%s: %s", " on trial" if after.lease else "", after.current)
