"""An LLMTuner's real loop on simulated engines, behind a router that is someone else's."""

import asyncio
import math
import random
import time
from dataclasses import dataclass, field, replace

from setpoint_engine.core.knobs import Knobs
from setpoint_operator.control.attached.claims import Target
from setpoint_operator.control.attached.reconcile import TunerReconciler
from setpoint_operator.control.workloads import Member
from setpoint_operator.manifest import parse_tuner_spec
from setpoint_operator.status import TunerStatus
from setpoint_tuner.live.advisor import Advisor
from setpoint_tuner.profiles import load_profile
from setpoint_tuner.workload import Arrival
from testkit.simulation.engine import Engine
from testkit.simulation.network import Network
from testkit.simulation.pod import Pod
from testkit.simulation.pool import InstantPool

PROFILE, ROOMY = load_profile("llama2-70b-8xh100"), Knobs(256, 2048, 2048)
_HAND_OVER_SECONDS = 0.005


@dataclass
class Router:
    """It sends each request to the engine with the fewest open."""

    limit: float = math.inf  # of those, on each engine
    queue: float = 0  # requests that may wait for a place; the rest are shed
    shuns: object = lambda pod: False
    first_tokens: list = field(default_factory=list)  # each with its arrival, and infinite if it was shed
    _waiting: int = 0

    def __post_init__(self):
        self._open, self._room = {}, asyncio.Condition()

    async def send(self, what, pods):
        def choice():
            free = [each for each in pods if self._open.get(each, 0) < self.limit and not self.shuns(each)]
            return min(free, key=lambda each: (self._open.get(each, 0), random.random()), default=None)

        arrival = time.monotonic()
        if not choice() and self._waiting >= self.queue:
            self.first_tokens.append((arrival, math.inf))
            return
        self._waiting += 1
        async with self._room:
            pod = await self._room.wait_for(choice)
        self._waiting, self._open[pod] = self._waiting - 1, self._open.get(pod, 0) + 1
        await asyncio.sleep(_HAND_OVER_SECONDS)
        job, done = pod.add(what, ""), asyncio.Event()
        job.on_news = lambda: job.is_done and done.set()
        await done.wait()
        self.first_tokens.append((arrival, job.stamps[0] - arrival))
        self._open[pod] -= 1
        async with self._room:
            self._room.notify()

    def missed_lately(self, limit):
        waits = [wait for arrival, wait in self.first_tokens if arrival > time.monotonic() - 60]
        return sum(each > limit for each in waits) / max(1, len(waits))


class Fleet:
    """It is also the loop's back end."""

    def __init__(self, router, knobs=(ROOMY, ROOMY), seed=0):
        random.seed(seed)
        self.router, self.pods, self._rng = router, [], random.Random(seed)
        self._requests = set()
        for index, each in enumerate(knobs):
            self.pods.append(pod := Pod(f"pod-{index}", "", lambda _: 1))
            pod.engine = Engine(
                replace(PROFILE.config, prefix_caching=False), each, PROFILE.cost, self._rng, 0
            )
        self.network = Network(lambda url: next((each.answer for each in self.pods if each.url == url), None))

    @property
    def knobs(self):
        return [each.engine.in_force.at(time.monotonic()).current for each in self.pods]

    def tuner(self, holder="first"):
        return TunerReconciler(
            _Backend(self, holder),
            self.network,
            TunerStatus(),
            time.time,
            advisor=Advisor(InstantPool(time.monotonic)),
        )

    async def serve(self, tuner, spec, rate, seconds, *, until=lambda status: False, is_regular=False):
        """Gives each pass's status, with the share of clients that had lately missed the target."""
        arrivals, statuses = asyncio.create_task(self._arrive(rate, is_regular)), []
        spec, end = parse_tuner_spec({"endpoints": ["http://unused"]} | spec), time.monotonic() + seconds
        while time.monotonic() < end and not (statuses and until(statuses[-1][0])):
            await tuner.reconcile(spec, 1)
            limit = min(spec.slo.as_slo().targets.values())
            statuses.append((tuner.status, self.router.missed_lately(limit)))
            await asyncio.sleep(tuner.interval)
        arrivals.cancel()
        return statuses

    async def _arrive(self, rate, is_regular):
        while True:
            await asyncio.sleep(1 / rate if is_regular else self._rng.expovariate(rate))
            what = Arrival(0, self._rng.randint(100, 400), self._rng.randint(10, 40))
            self._requests.add(task := asyncio.create_task(self.router.send(what, self.pods)))
            task.add_done_callback(self._requests.discard)


@dataclass
class _Backend:
    fleet: Fleet
    holder: str

    async def find(self, _):
        return Target(
            self.holder, "", [Member(e.name, e.url, True) for e in self.fleet.pods], "no plugin", ""
        )

    async def save(self, status):
        TunerStatus.model_validate(status.as_json())

    async def record(self, _):
        """Events change nothing."""
