"""What the tuner knows of a deployment at one moment. Times are seconds since the epoch."""

from bisect import bisect_right
from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from operator import attrgetter

from setpoint_engine.core.config import SchedulerConfig
from setpoint_engine.core.knobs import Knobs
from setpoint_engine.core.records import FixedKnobs, StepRecord

_RATE_SECONDS = 30
_STEP_SECONDS_KEPT, _FEWEST_STEPS_KEPT = 90, 60


@dataclass(frozen=True, slots=True)
class Outcome:
    """One request, as its client saw it."""

    arrival: float
    end: float | None = None  # None while it is open
    ending: str | None = None  # ok, failed, shed, rejected or abandoned
    engine: str | None = None  # the URL that it went to
    first_token: float | None = None
    last_token: float | None = None
    gaps_ms: Sequence[float] = ()
    dispatch: float | None = None  # when it left the gateway's queue
    counted: bool = True  # False for batch work, and for what a tenant sent beyond its share
    # From its engine's records, so 0 until it has ended there. With several choices, these are their means.
    prompt_tokens: int = 0
    output_tokens: int = 0
    cached_tokens: int = 0
    choices: int = 1

    @property
    def is_judged(self) -> bool:
        return self.counted and self.ending != "rejected"

    @property
    def was_lost(self) -> bool:
        return self.ending in ("failed", "shed")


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

    @cached_property
    def steps_at_knobs(self) -> list[StepRecord]:
        """Leaves out steps that still carried more requests than a lowered maxNumSeqs allows."""
        return [s for s in self.steps if s.revision == self.revision and s.running <= self.knobs.max_num_seqs]


@dataclass(frozen=True)
class Observation:
    members: frozenset[str]  # the names of all engines that should be serving, answering or not
    replicas: Sequence[Replica]
    outcomes: Sequence[Outcome] | None  # None when a gateway didn't answer
    is_routable: bool = True  # a gateway has an engine to send requests to
    fixed: Mapping[str, FixedKnobs] = field(default_factory=dict)  # by name, engines that can't be tuned

    def replica(self, name: str) -> Replica | None:
        return next((replica for replica in self.replicas if replica.name == name), None)

    def tokens_per_second(self, now: float) -> float | None:
        if not self.replicas:
            return None
        steps = (step for replica in self.replicas for step in replica.steps_since(now - _RATE_SECONDS))
        return sum(step.sampled for step in steps) / _RATE_SECONDS


def forget_old_steps(steps: deque[StepRecord], now: float) -> None:
    """Some are kept whatever their age, or an engine whose steps are very long could never be measured."""
    while len(steps) > _FEWEST_STEPS_KEPT and steps[0].start < now - _STEP_SECONDS_KEPT:
        steps.popleft()
