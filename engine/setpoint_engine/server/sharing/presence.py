"""Which classes of tenant are using the engine, so that the lower ones know when to give way."""

import time
from collections import Counter

# A class that has just been here is likely to be back, and must not find a long piece of work under way.
LINGER_SECONDS = 30


class Presence:
    def __init__(self) -> None:
        self.open: Counter[int] = Counter()  # requests, by rank
        self._left_at: dict[int, float] = {}

    def enter(self, rank: int) -> None:
        self.open[rank] += 1

    def leave(self, rank: int) -> None:
        self.open[rank] -= 1
        self._left_at[rank] = time.monotonic()

    def best(self) -> int:
        since = time.monotonic() - LINGER_SECONDS
        return min([*+self.open, *(rank for rank, at in self._left_at.items() if at > since)], default=0)
