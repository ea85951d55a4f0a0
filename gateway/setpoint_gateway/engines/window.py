"""How many unanswered requests to leave with a server that doesn't tell its load.

Any more would wait in its own queue, where no one keeps the turns fair. As in TCP Vegas, delay is the
signal: the window grows while answers begin about as soon as they can, and shrinks while they don't.
"""

import math

_LEAST_SIZE = 4.0
_STRIDE = 0.5  # for each answer. The smoothing lags, so a longer one overshoots
_QUEUED = math.log(2)  # at twice the best pace, a request waits for as long as it is worked on
_SMOOTHED_OVER = 8  # answers
_PROMPT_TOKENS_PER_STEP = 256


class Window:
    def __init__(self) -> None:
        self.size = _LEAST_SIZE  # so that the first answers show the best pace
        self._answers = 0
        self._pace, self._best_pace = 0.0, math.inf  # logarithms of the seconds for a step's worth of work

    def observe(self, seconds: float, prompt_tokens: int, output_tokens: int, *, unanswered: int) -> None:
        """The time to an answer's first output, and the work that went into that."""
        work = max(1, output_tokens) + prompt_tokens / _PROMPT_TOKENS_PER_STEP
        self._answers = min(self._answers + 1, _SMOOTHED_OVER)
        self._pace += (math.log(max(seconds, 1e-6) / work) - self._pace) / self._answers
        self._best_pace = min(self._best_pace, self._pace)
        if self._pace < self._best_pace + _QUEUED:
            self.size += _STRIDE * (unanswered >= self.size / 2)  # a window that isn't in use shows nothing
        elif self.size > _LEAST_SIZE:
            self.size -= _STRIDE
        else:  # slow with next to no queue, so the traffic or the server has changed
            self._best_pace = self._pace - _QUEUED / 2
