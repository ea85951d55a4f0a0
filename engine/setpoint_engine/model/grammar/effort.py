"""Bounds the time that one request's masks take out of steps, over all its choices.

A grammar can be ambiguous, and then each token costs more than the last. No look at it beforehand shows that.
"""

import math

# A mask is mostly a look-up. What it takes beyond that is charged.
LOOK_UP_SECONDS = 0.00015
SHARE, _BURST_SECONDS = 0.1, 0.005  # of the engine's time, while it has other requests
LONGEST_TOKEN_SECONDS, _MOST_OWED_SECONDS = 0.03, 1.0
_LEAST_SECONDS = 1e-6


class Effort:
    def __init__(self) -> None:
        self.is_too_great = False
        self._credit, self._as_of = _BURST_SECONDS, -math.inf
        self._for_a_token = 2 * _BURST_SECONDS  # the most of late. A new grammar starts with one choice.

    def spend(self, seconds: float, last_seconds: float) -> None:
        """For one token of one choice, and for the one before it. One that is slow alone may be chance."""
        self._for_a_token = max(self._for_a_token, seconds - LOOK_UP_SECONDS)
        self._credit -= max(0, seconds - LOOK_UP_SECONDS)
        if min(seconds, last_seconds) > LONGEST_TOKEN_SECONDS or self._credit < -_MOST_OWED_SECONDS:
            self.is_too_great = True

    def choices_due(self, now: float) -> int:
        """How many may get a token in the next step."""
        self._credit, self._as_of = min(_BURST_SECONDS, self._credit + SHARE * (now - self._as_of)), now
        if self._credit <= 0:
            return 0
        seats, self._for_a_token = (
            self._credit / self._for_a_token,
            max(self._for_a_token / 2, _LEAST_SECONDS),
        )
        return math.ceil(seats)

    def forgive(self) -> None:
        """When no one else is waiting for a step."""
        self._credit = _BURST_SECONDS
