"""Makes the choices of a request whose masks are costly take turns, so that others' steps stay short."""

from collections import defaultdict
from collections.abc import Sequence
from operator import attrgetter

from setpoint_engine.core.request import Request
from setpoint_engine.model.grammar.effort import Effort


class MaskTurns:
    def __init__(self) -> None:
        self.efforts: dict[Request, Effort] = {}

    def assign(self, running: Sequence[Request], now: float) -> None:
        """Says who sits out the next step."""
        if self.efforts:
            for effort, requests in self._choices(running).items():
                _seat(requests, effort.choices_due(now))

    def fill_idle_step(self, running: Sequence[Request], now: float) -> bool:
        """For a step that no one else has work for, arrivals included. Whether it gave anyone a seat."""
        if not (self.efforts and running and all(each.sits_out for each in running)):
            return False
        effort = self.efforts[min(running, key=attrgetter("last_step"))]
        effort.forgive()
        _seat(self._choices(running)[effort], effort.choices_due(now))
        return True

    def _choices(self, running: Sequence[Request]) -> dict[Effort, list[Request]]:
        choices = defaultdict[Effort, list[Request]](list)
        for request in filter(self.efforts.__contains__, running):
            choices[self.efforts[request]].append(request)
        return choices


def _seat(requests: list[Request], seats: int) -> None:
    for place, request in enumerate(sorted(requests, key=attrgetter("last_step"))):
        request.sits_out = place >= seats and request.is_decoding
