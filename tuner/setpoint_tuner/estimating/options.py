"""Plans every way to serve a model on some GPUs, and ranks them by cost at the SLO."""

import math
import multiprocessing
import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor, as_completed
from dataclasses import dataclass
from itertools import chain

from setpoint_engine.core.knobs import Knobs
from setpoint_tuner.estimating import Precision
from setpoint_tuner.forecast import Figures, rounded
from setpoint_tuner.planning import Demand, Planner, StoredRange
from setpoint_tuner.slo import Target
from setpoint_tuner.stored import Stored, StoredKnobs

SETTINGS, WORLDS = 60, 5  # for each option. An estimate's error is far above what more of them would find.
_REPLICAS_DRAWN = (0.5, 0.7, 0.85, 1, 1.5, 2, 3)  # times those that are planned


class Choice(Stored):
    gpu: str
    tensor_parallel_size: int
    precision: Precision

    @property
    def name(self) -> str:
        return f"{self.tensor_parallel_size}x{self.gpu}-{self.precision}"


class Fleet(Stored):
    replicas: int
    cost_per_hour: float
    seconds: dict[Target, float]  # at the peak


class Option(Choice):
    knobs: StoredKnobs
    tokens_per_second: float  # output tokens, on one replica, at the SLO
    start_tokens_per_second: float  # the same at the manifest's knobs, or vLLM's defaults
    replicas: int
    cost_per_hour: float
    cost_per_million_tokens: float
    curve: list[Fleet]


class LeftOut(Choice):
    reason: str


class Ranking(Stored):
    simulated: bool = True
    model: str
    requests: int
    skipped: int
    skipped_because: dict[str, int]
    peak_tokens_per_second: float
    error: StoredRange
    options: list[Option]
    left_out: list[LeftOut]
    notes: list[str]


@dataclass(frozen=True)
class Candidate:
    choice: Choice
    planner: Planner

    def planned(self, demand: Demand, settings: int) -> Option | LeftOut:
        planner, choice = self.planner, dict(self.choice)
        if hopeless := planner.out_of_reach(demand):
            return LeftOut(**choice, reason=f"even a lone request misses {' and '.join(hopeless)}")
        plan = planner.plan_for(demand, [], settings, lambda: None)
        if not (best := plan.best).replicas:
            return LeftOut(**choice, reason="no setting meets all the targets together, even at a light load")
        return Option(
            **choice,
            knobs=best.knobs,
            tokens_per_second=best.tokens_per_second,
            start_tokens_per_second=plan.start.tokens_per_second,
            replicas=best.replicas,
            cost_per_hour=best.cost_per_hour or 0,
            cost_per_million_tokens=best.cost_per_million_tokens or 0,
            curve=list(self._curve(demand, best.knobs, best.replicas)),
        )

    def _curve(self, demand: Demand, knobs: Knobs, planned: int) -> Iterator[Fleet]:
        replayer, policy = self.planner.replayer(demand), self.planner.policy
        for replicas in sorted({math.ceil(planned * times) for times in _REPLICAS_DRAWN}):
            if (replay := replayer.replay(knobs, policy.slo, load=demand.peak / replicas)).keeps_up:
                cost = rounded(replicas * (policy.hourly_price or 0))
                yield Fleet(
                    replicas=replicas, cost_per_hour=cost, seconds=Figures.of(0, replay.seconds).seconds
                )


def plan_all(
    candidates: Sequence[Candidate | LeftOut], demand: Demand, settings: int, on_option: Callable[[], None]
) -> tuple[list[Option], list[LeftOut]]:
    """On every core. The options come cheapest first, and among equals the one with most room."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    unfit = [each for each in candidates if isinstance(each, LeftOut)]
    pool = ProcessPoolExecutor(cores, multiprocessing.get_context("spawn"))
    try:
        futures = [
            pool.submit(each.planned, demand, settings) for each in candidates if isinstance(each, Candidate)
        ]
        for _ in chain(unfit, as_completed(futures)):
            on_option()
    finally:
        pool.shutdown(cancel_futures=True)
    results = [each.result() for each in futures]
    options = [each for each in results if isinstance(each, Option)]
    options.sort(key=lambda each: (each.cost_per_hour, each.cost_per_million_tokens))
    return options, unfit + [each for each in results if isinstance(each, LeftOut)]
