"""Works out what a step cost from when it ended, though it waited for others and ran beside them."""

from collections import deque


class Pipeline:
    """A step takes equally long in each of its stages. Without pipeline parallelism there is one."""

    def __init__(self, stages: int) -> None:
        self.stages = stages
        self._free_at = [0.0] * stages
        self._ends = deque([0.0] * stages, maxlen=stages)

    def stage_seconds(self, planned: float, end: float) -> float:
        """A step that was planned ahead also waits for the one that samples the tokens that it reads."""
        starts = [max(planned, self._ends[0], self._free_at[0]), *self._free_at[1:]]
        seconds = max(0, min((end - start) / (self.stages - stage) for stage, start in enumerate(starts)))
        left_at = 0.0
        for stage, start in enumerate(starts):
            left_at = self._free_at[stage] = max(left_at, start) + seconds
        self._ends.append(end)
        return seconds

    def skip_empty_step(self) -> None:
        self._ends.append(self._ends[-1])
