"""How each request went, as its client saw it. The tuner judges the SLO on these. Never any text."""

import secrets
import time
from collections import deque
from dataclasses import dataclass, field
from itertools import islice
from typing import Any, Literal

# "rejected" is the client's own fault, such as a bad field. "abandoned" is a hang-up.
Ending = Literal["ok", "failed", "shed", "rejected", "abandoned"]
_RING_SIZE = 8192


@dataclass(slots=True)
class Outcome:
    """Times are on this process's monotonic clock."""

    id: str = field(default_factory=lambda: secrets.token_hex(16))
    arrival: float = field(default_factory=time.monotonic)
    engine: str | None = None
    dispatch: float | None = None
    first_token: float | None = None
    last_token: float | None = None
    end: float | None = None
    ending: Ending | None = None
    tenant: str | None = None
    counted: bool = True  # False for batch work, and for what a tenant sent beyond its quota or its share
    # The engine's own counts, where it gave any.
    prompt_tokens: int | None = None
    cached_tokens: int | None = None
    output_tokens: int | None = None


class OutcomeLog:
    def __init__(self) -> None:
        self._instance = secrets.token_hex(16)
        self._open: dict[str, Outcome] = {}
        self._ended: deque[Outcome] = deque(maxlen=_RING_SIZE)
        self._count = 0

    @property
    def num_open(self) -> int:
        return len(self._open)

    def open(self, outcome: Outcome) -> None:
        self._open[outcome.id] = outcome

    def close(self, outcome: Outcome) -> None:
        self._open.pop(outcome.id, None)
        self._ended.append(outcome)
        self._count += 1

    def page(self, cursor: int) -> dict[str, Any]:
        """Those that ended past the cursor, and all open ones, which may be the slowest."""
        unread = list(islice(reversed(self._ended), max(0, self._count - cursor)))
        return {
            "instance": self._instance,
            "now": time.monotonic(),
            "cursor": self._count,
            "ended": unread[::-1],
            "open": list(self._open.values()),
        }
