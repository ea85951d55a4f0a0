"""How each request went, as its client saw it. The tuner judges the SLO on these."""

import secrets
import time
from collections import deque
from itertools import chain, islice

from setpoint_engine.core.wire import GatewayReport, OutcomeRecord

_RING_SIZE = 8192


def new_outcome() -> OutcomeRecord:
    return OutcomeRecord(secrets.token_hex(16), time.monotonic())


class OutcomeLog:
    def __init__(self) -> None:
        self._instance = secrets.token_hex(16)
        self._open: dict[str, OutcomeRecord] = {}
        self._ended: deque[OutcomeRecord] = deque(maxlen=_RING_SIZE)
        self._count = 0

    @property
    def num_open(self) -> int:
        return len(self._open)

    def resize(self, size: int) -> None:
        if size != self._ended.maxlen:
            self._ended = deque(self._ended, size)

    def find(self, request_id: str) -> list[OutcomeRecord]:
        everything = chain(self._ended, self._open.values())
        return [each for each in everything if request_id in (each.id, each.client_id)]

    def open(self, outcome: OutcomeRecord) -> None:
        self._open[outcome.id] = outcome

    def close(self, outcome: OutcomeRecord) -> None:
        self._open.pop(outcome.id, None)
        self._ended.append(outcome)
        self._count += 1

    def report(self, cursor: int = 0, ready_engines: int = 0, *, can_hold: bool = True) -> GatewayReport:
        unread = list(islice(reversed(self._ended), max(0, self._count - cursor)))[::-1]
        still_open = list(self._open.values())
        return GatewayReport(
            self._instance, time.monotonic(), self._count, ready_engines, unread, still_open, can_hold
        )
