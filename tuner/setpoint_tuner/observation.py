"""What the tuner knows of a deployment at one moment. Times are seconds since the epoch."""

from bisect import bisect_right
from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from operator import attrgetter

from numpy.typing import ArrayLike

from setpoint_engine.core.config import SchedulerConfig
from setpoint_engine.core.knobs import Knobs
from setpoint_engine.core.records import FixedKnobs, StepRecord
from setpoint_tuner.outcomes import Outcome, Requests

__all__ = ["Observation", "Outcome", "Replica", "forget_old_steps"]

_RATE_SECONDS = 30
_STEP_SECONDS_KEPT, _FEWEST_STEPS_KEPT = 90, 60


@dataclass(frozen=True)
class Replica:
    """An engine that has just answered."""

    name: str
    url: str
    instance: str
    config: SchedulerConfig
    knobs: Knobs
    revision: int
    knobs_since: float
    lease: str | None
    steps: Sequence[StepRecord]  # recent ones, oldest first

    def steps_since(self, moment: float) -> Sequence[StepRecord]:
        return self.steps[bisect_right(self.steps, moment, key=attrgetter("start")) :]

    def tokens_since(self, moment: float) -> int:
        return sum([step.sampled for step in self.steps_since(moment)])


@dataclass(frozen=True)
class Observation:
    members: frozenset[str]  # the names of all engines that should be serving, answering or not
    replicas: Sequence[Replica]
    outcomes: Sequence[Outcome] | None  # None when a gateway didn't answer
    is_routable: bool = True  # a gateway has an engine to send requests to
    fixed: Mapping[str, FixedKnobs] = field(default_factory=dict)  # by name, engines that can't be tuned
    starting: frozenset[str] = frozenset()  # members that aren't ready, and so aren't expected to answer
    can_hold: bool = True  # every gateway knows to hold requests while there is no engine
    earlier_arrivals: ArrayLike = ()  # of judged requests whose outcomes are no longer kept
    is_attached: bool = False  # the router is someone else's, and the outcomes are the engines' own
    router_read_since: float | None = None  # from when they also have that router's queue and shedding

    @cached_property
    def requests(self) -> Requests:
        return Requests.of(self.outcomes or ())

    def replica(self, name: str) -> Replica | None:
        return next((replica for replica in self.replicas if replica.name == name), None)

    @property
    def unread(self) -> frozenset[str]:
        """Members that may be serving, and haven't answered."""
        return self.members - self.starting - {each.name for each in self.replicas}

    def tokens_per_second(self, now: float) -> float | None:
        if not self.replicas:
            return None
        return sum(replica.tokens_since(now - _RATE_SECONDS) for replica in self.replicas) / _RATE_SECONDS


def forget_old_steps(steps: deque[StepRecord], now: float) -> None:
    """Some are kept whatever their age, or an engine whose steps are very long could never be measured."""
    while len(steps) > _FEWEST_STEPS_KEPT and steps[0].start < now - _STEP_SECONDS_KEPT:
        steps.popleft()
