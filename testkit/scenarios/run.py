"""Runs one scenario: the real reconciler, tuner, autoscaler, rollout, gateway queue and scheduler."""

import asyncio
import math
import random
import time
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from setpoint_operator.control.reconcile import Reconciler
from setpoint_operator.status import Status
from setpoint_tuner.live.advisor import Advisor
from setpoint_tuner.slo import Slo, Target
from setpoint_tuner.state import FinishedTrial
from setpoint_tuner.workload import Arrival
from testkit.scenarios.control import ControlScenario
from testkit.simulation.clock import run_virtually
from testkit.simulation.cluster import Cluster, Hardware, revision_key
from testkit.simulation.pool import InstantPool

_LAST_SECONDS = 120


class Served(NamedTuple):
    """One request, by its client's own clock."""

    arrival: float
    first_token: float  # in seconds, and infinite if it was lost
    is_late: tuple[bool, bool]  # its end, and its first token
    gaps: tuple[int, int]  # those that were too long, and all

    @classmethod
    def of(cls, what: Arrival, arrival: float, stamps: list[float], slo: Slo) -> "Served":
        if not stamps:
            return cls(arrival, math.inf, (True, True), (what.output_tokens - 1,) * 2)
        latency, first_token, gap = (slo.targets.get(target, math.inf) for target in Target)
        is_late = (stamps[-1] - arrival > latency, stamps[0] - arrival > first_token)
        long_gaps = sum([later - earlier > gap for earlier, later in pairwise(stamps)])
        return cls(arrival, stamps[0] - arrival, is_late, (long_gaps, len(stamps) - 1))

    @property
    def missed(self) -> float:
        """1 if it was lost or late, and otherwise the share of its gaps that were too long."""
        return 1 if any(self.is_late) else self.gaps[0] / max(1, self.gaps[1])


@dataclass
class Run:
    seconds: float
    served: list[Served] = field(default_factory=list)
    statuses: list[tuple[float, Status]] = field(default_factory=list)  # each one that was saved
    replicas: list[tuple[int, int]] = field(default_factory=list)  # a second, and the count wanted from then
    replica_hours: float = 0
    slowest_search_seconds: float = 0

    @property
    def status(self) -> Status:
        return self.statuses[-1][1]

    @property
    def trials(self) -> list[FinishedTrial]:
        """A status has only the latest."""
        return list(
            {each.number: each for _, status in self.statuses for each in status.tuning.trials}.values()
        )

    def missed(self, since: float = 0) -> float:
        shares = [each.missed for each in self.served if each.arrival >= since]
        return sum(shares) / max(1, len(shares))

    @property
    def missed_at_worst_target(self) -> float:
        """The SLO gives each target an allowance of its own. A lost request misses them all."""
        long_gaps, gaps = np.sum([each.gaps for each in self.served], axis=0)
        return float(max(*np.mean([each.is_late for each in self.served], axis=0), long_gaps / max(1, gaps)))

    @property
    def lost(self) -> float:
        return sum(math.isinf(each.first_token) for each in self.served) / max(1, len(self.served))

    @property
    def last_first_token(self) -> float | None:
        """Of the requests that got one."""
        last = (each for each in self.served if each.arrival >= self.seconds - _LAST_SECONDS)
        waits = [each.first_token for each in last if math.isfinite(each.first_token)]
        return float(np.percentile(waits, 95)) if waits else None


def run(scenario: ControlScenario, seed: int, until: Callable[[Status], object] = lambda _: False) -> Run:
    """Requests that are open at the end are followed to theirs, but the status and the bill stop there."""
    random.seed(seed)  # the gateway draws its lots from this
    result = Run(scenario.seconds)
    run_virtually(_Simulation(scenario, seed, result, until).run())
    return result


class _FinishedError(Exception):
    """Ends the tasks that would go on for ever."""


class _Simulation:
    def __init__(
        self, scenario: ControlScenario, seed: int, result: Run, until: Callable[[Status], object]
    ) -> None:
        self._scenario, self._seed, self._result, self._until = scenario, seed, result, until
        self._generation, self._open, self._is_over = 1, 0, False

    async def run(self) -> None:
        scenario, drift = self._scenario, self._scenario.drift(self._seed)
        hardware = Hardware(
            replace(scenario.config, prefix_caching=any(each.prefix for each in scenario.sample(0).requests)),
            scenario.stand_in,
            lambda now: drift(now, None) * scenario.spell_at(now),
            scenario.start_seconds,
            scenario.room or math.inf,
        )
        try:
            async with asyncio.TaskGroup() as tasks:
                self._cluster = Cluster(hardware, tasks, random.Random(self._seed))
                if clients := scenario.traffic.clients:
                    requests = scenario.stream(None, self._seed)
                    for _ in range(clients):
                        tasks.create_task(self._be_a_client(requests))
                else:
                    tasks.create_task(self._send_arrivals(tasks))
                await self._control()
                raise _FinishedError
        except* _FinishedError:
            pass

    async def _control(self) -> None:
        cluster, result, pool = self._cluster, self._result, InstantPool(time.monotonic)
        reconciler = Reconciler(cluster, cluster.network, Status(), time.time, advisor=Advisor(pool))
        while not self._is_over or self._open:
            self._make_edits()
            await reconciler.reconcile(self._scenario.specs[self._generation - 1], self._generation)
            if not self._is_over:
                self._note(reconciler.status)
                cluster.charge()
                result.replica_hours = cluster.replica_seconds / 3600
                self._is_over = time.monotonic() >= self._scenario.seconds or self._until(reconciler.status)
            await asyncio.sleep(reconciler.interval)
        await reconciler.close()
        result.slowest_search_seconds = pool.slowest_seconds

    def _make_edits(self) -> None:
        for edit in self._scenario.edits[self._generation - 1 :]:
            if edit.at <= time.monotonic():
                if edit.slower:
                    self._cluster.slower[revision_key(self._scenario.specs[self._generation])] = edit.slower
                self._generation += 1

    def _note(self, status: Status) -> None:
        result, now, spec = self._result, time.monotonic(), self._scenario.specs[self._generation - 1]
        if not result.statuses or status is not result.status:
            result.statuses.append((now, status))
        wanted = status.autoscaling.replicas if status.autoscaling else spec.replicas
        if not result.replicas or wanted != result.replicas[-1][1]:
            result.replicas.append((round(now), wanted))

    async def _send_arrivals(self, tasks: asyncio.TaskGroup) -> None:
        for what in self._scenario.arrivals(self._seed):
            await asyncio.sleep(what.arrival - time.monotonic())
            if self._is_over:
                return
            tasks.create_task(self._send(what))

    async def _be_a_client(self, requests) -> None:
        while not self._is_over:
            if not await self._send(next(requests)):
                await asyncio.sleep(1)

    async def _send(self, what: Arrival) -> list[float]:
        arrival, slo = time.monotonic(), self._scenario.specs[self._generation - 1].slo
        self._open += 1
        stamps = await self._cluster.gateway.serve(what)
        self._open -= 1
        self._result.served.append(Served.of(what, arrival, stamps, slo.as_slo()))
        return stamps
