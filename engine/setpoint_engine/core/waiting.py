"""The waiting requests: by priority, with a bound on how often the oldest is overtaken."""

import math
from bisect import bisect_left, insort
from operator import attrgetter

from setpoint_engine.core.request import Request

MAX_OVERTAKES = 16
_age = attrgetter("arrival_order")


class WaitingQueue:
    def __init__(self) -> None:
        self._by_rank: list[Request] = []
        self._by_age: list[Request] = []
        self._overtakes = 0

    def __len__(self) -> int:
        return len(self._by_rank)

    def push(self, request: Request) -> None:
        insort(self._by_rank, request, key=Request.rank)
        insort(self._by_age, request, key=_age)

    def peek(self) -> Request:
        return self._by_age[0] if self._overtakes >= MAX_OVERTAKES else self._by_rank[0]

    def pop(self) -> Request:
        request = self.peek()
        starved = request is not self._by_rank[0]
        self._overtakes = 0 if request is self._by_age[0] else self._overtakes + 1
        self.remove(request)
        if starved:
            # Otherwise it would be the first to be preempted, and starve that way instead.
            request.priority = -math.inf
        return request

    def remove(self, request: Request) -> None:
        del self._by_rank[bisect_left(self._by_rank, request.rank(), key=Request.rank)]
        del self._by_age[bisect_left(self._by_age, request.arrival_order, key=_age)]
