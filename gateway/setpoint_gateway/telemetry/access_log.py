"""One JSON line for each request. A thread writes them, so a slow or full output holds up no stream."""

import os
import threading
import time
from collections import deque
from contextlib import suppress
from datetime import UTC, datetime

from pydantic_core import to_json

from setpoint_engine.core.wire import Usage
from setpoint_gateway.ticket import Ticket

_MOST_UNWRITTEN = 1 << 14  # past this, the oldest lines are dropped
_FLUSH_SECONDS, _CLOSE_SECONDS = 0.1, 2


class AccessLog:
    def __init__(self, descriptor: int | None) -> None:
        """With None, nothing is written."""
        self._lines: deque[bytes] = deque(maxlen=0 if descriptor is None else _MOST_UNWRITTEN)
        self._is_closed = threading.Event()
        self._writer = threading.Thread(target=self._keep_writing, args=(descriptor,), daemon=True)
        self._writer.start()

    def write(self, ticket: Ticket, usage: Usage | None) -> None:
        outcome = ticket.outcome

        def after(moment: float | None) -> float | None:
            return None if moment is None else round(moment - outcome.arrival, 4)

        arrival = datetime.fromtimestamp(time.time() - time.monotonic() + outcome.arrival, UTC)
        line = {
            "time": arrival.isoformat(timespec="milliseconds"),
            "id": outcome.id,
            "client_id": outcome.client_id,
            "trace_id": ticket.trace_id,
            "path": ticket.path,
            "status": ticket.status,
            "ending": ticket.ending,
            "reason": outcome.reason,
            "tenant": outcome.tenant,
            "model": outcome.model,
            "engine": outcome.engine,
            "canary": ticket.is_on_canary,
            "retries": ticket.retries,
            **(usage or Usage(0, 0, 0))._asdict(),
            "queue_seconds": after(outcome.dispatch or outcome.end),
            # An answer that isn't streamed brings its first token with its last.
            "first_token_seconds": after(
                outcome.first_token or (outcome.end if outcome.ending == "ok" else None)
            ),
            "total_seconds": after(outcome.end),
        }
        self._lines.append(to_json(line) + b"\n")

    def close(self) -> None:
        self._is_closed.set()
        self._writer.join(_CLOSE_SECONDS)

    def _keep_writing(self, descriptor: int | None) -> None:
        is_last = False
        while descriptor is not None and not is_last:
            is_last = self._is_closed.wait(_FLUSH_SECONDS)
            unwritten = b"".join([self._lines.popleft() for _ in range(len(self._lines))])
            with suppress(OSError):
                while unwritten:
                    unwritten = unwritten[os.write(descriptor, unwritten) :]
