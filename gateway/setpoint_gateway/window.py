"""How many unanswered requests to leave with a server that doesn't tell its load.

Any more would wait in its own queue, where no one keeps the turns fair. As in TCP Vegas, delay is the
signal: the window grows while answers begin about as soon as they can, and shrinks while they don't.
"""

from collections import deque

_FIRST_SIZE, _LEAST_SIZE = 8.0, 2.0
_QUEUED = 2  # times the best pace: it waited for longer than it was worked on
_PACES_KEPT = 512
_PROMPT_TOKENS_PER_STEP = 256


class Window:
    def __init__(self) -> None:
        self.size = _FIRST_SIZE
        self._paces: deque[float] = deque(maxlen=_PACES_KEPT)

    def observe(self, seconds: float, prompt_tokens: int, output_tokens: int, *, unanswered: int) -> None:
        """The time to an answer's first output, and the work that went into that."""
        self._paces.append(
            pace := seconds / (max(1, output_tokens) + prompt_tokens / _PROMPT_TOKENS_PER_STEP)
        )
        if pace > _QUEUED * min(self._paces):
            self.size = max(_LEAST_SIZE, self.size - 0.5)
        elif unanswered >= self.size / 2:  # one that isn't in use shows nothing
            self.size += 1
