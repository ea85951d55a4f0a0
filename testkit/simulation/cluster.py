"""A back end for the real reconciler: it makes and replaces pods as a cluster's Deployments would."""

import asyncio
import math
import random
import time
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from itertools import count

from setpoint_engine.core.config import SchedulerConfig
from setpoint_engine.core.knobs import Knobs
from setpoint_gateway.config import Canary
from setpoint_operator.control.events import Event
from setpoint_operator.control.rollout.revisions import revision_of
from setpoint_operator.control.routes import pool_of
from setpoint_operator.control.workloads import NO_ROLLOUT, ExtraEngine, Member, Rollout, Workloads
from setpoint_operator.runtimes import policy_of
from setpoint_operator.spec import Spec
from setpoint_operator.status import Status
from setpoint_tuner.twin.cost import Clock
from testkit.simulation.engine import Drafter, Engine
from testkit.simulation.gateway import URL, Gateway
from testkit.simulation.network import Network, Server
from testkit.simulation.pod import Pod

_CHECK = Member("check", "http://check", True)


@dataclass(frozen=True)
class Hardware:
    config: SchedulerConfig
    clock: Clock
    slowness: Callable[[float], float]  # of every node, by the second
    start_seconds: float = 0
    room: float = math.inf  # in engines


@dataclass
class _Deployment:
    revision: str = ""
    pods: list[Pod] = field(default_factory=list)


class Cluster:
    def __init__(self, hardware: Hardware, tasks: asyncio.TaskGroup, rng: random.Random) -> None:
        self.gateway = Gateway(tasks, self._listening)
        self.network = Network(self._server)
        self.slower: dict[str, float] = {}  # by revision
        self.replica_seconds = 0.0  # on a node: loading, serving or draining
        self._hardware, self._rng, self._numbers = hardware, rng, count()
        self._stable, self._canary, self._extra = _Deployment(), _Deployment(), _Deployment()
        self._pods: dict[str, Pod] = {}
        self._is_checking = False
        self._charged_until = 0.0

    async def ensure(self, spec: Spec, knobs: Knobs | None, rollout: Rollout = NO_ROLLOUT) -> None:
        self.charge()
        canary, self._is_checking = rollout.canary, rollout.check is not None
        self._roll(self._stable, spec)
        self._roll(self._canary, canary.spec if canary else spec.with_replicas(0))
        wanted = {*self._stable.pods, *self._canary.pods, *self._extra.pods}
        self._pods = {
            url: pod for url, pod in self._pods.items() if pod in wanted or (pod.engine and pod.engine.jobs)
        }
        self._place(self._stable, spec, knobs)
        if canary:
            self._place(self._canary, canary.spec, canary.knobs)
        stable, tried = (
            [pod.url for pod in each.pods if pod.engine] for each in (self._stable, self._canary)
        )
        split = Canary(engines=tried, percent=canary.percent) if canary and tried else None
        pool = pool_of("simulated", spec, "")
        self.gateway.configure(pool.model_copy(update={"engines": stable, "canary": split}))

    async def ensure_extra(self, extra: ExtraEngine | None) -> None:
        if extra:
            self._roll(self._extra, extra.spec.with_replicas(1))
            self._place(self._extra, extra.spec, extra.knobs)
        else:
            self._extra.pods = []

    async def ensure_keys(self, spec: Spec) -> None:
        """There are no tenants."""

    async def workloads(self) -> Workloads:
        engines, canaries, extras = (
            [pod.as_member(each.revision) for pod in each.pods]
            for each in (self._stable, self._canary, self._extra)
        )
        gateways, checks = [Member("gateway", URL, True)], [_CHECK] * self._is_checking
        return Workloads(URL, "", engines, gateways, checks=checks, canaries=canaries, extras=extras)

    async def save(self, status: Status) -> None:
        Status.model_validate(status.as_json())  # what can't be read back would be lost at a restart

    async def record(self, event: Event) -> None:
        """Events change nothing."""

    def charge(self) -> None:
        now = time.monotonic()
        self.replica_seconds += self._nodes_in_use * (now - self._charged_until)
        self._charged_until = now

    @property
    def _nodes_in_use(self) -> int:
        return sum(pod.engine is not None for pod in self._pods.values())

    def _roll(self, deployment: _Deployment, spec: Spec) -> None:
        revision = deployment.revision = revision_key(spec)
        surge = _pods(spec.rollout.max_surge, spec.replicas, math.ceil)
        fewest_ready = spec.replicas - _pods(spec.rollout.max_unavailable, spec.replicas, math.floor)
        pods = sorted(deployment.pods, key=lambda pod: pod.ready_at)  # the last to be ready stops first
        new = [pod for pod in pods if pod.revision == revision][: spec.replicas]
        old = [pod for pod in pods if pod.revision != revision and pod.is_ready]
        old = old[: max(0, fewest_ready - sum(pod.is_ready for pod in new))]
        while len(new) < min(spec.replicas, spec.replicas + surge - len(old)):
            new.append(self._create(revision))
        deployment.pods = old + new

    def _create(self, revision: str) -> Pod:
        def slowness(now: float) -> float:
            return self._hardware.slowness(now) * self.slower.get(revision, 1)

        pod = Pod(f"engine-{next(self._numbers)}", revision, slowness)
        self._pods[pod.url] = pod
        return pod

    def _place(self, deployment: _Deployment, spec: Spec, knobs: Knobs | None) -> None:
        hardware, now = self._hardware, time.monotonic()
        for pod in deployment.pods:
            if not pod.engine and self._nodes_in_use < hardware.room:
                policy = policy_of(spec, None)
                config = replace(hardware.config, capacity=policy.capacity)
                pod.engine = Engine(
                    config, knobs or policy.start, hardware.clock, self._rng, now, Drafter(0.7)
                )
                pod.ready_at = now + hardware.start_seconds if now else now  # the first are ready at once

    def _listening(self, url: str) -> Pod | None:
        pod = self._pods.get(url)
        return pod if pod and pod.is_ready else None

    def _server(self, url: str) -> Server | None:
        if url == _CHECK.url:
            return _passed
        server = self.gateway if url == URL else self._listening(url)
        return server.answer if server else None


async def _passed(*_: object) -> tuple[int, object]:
    return 200, {}


def revision_key(spec: Spec) -> str:
    """The same for a canary, which answers to the stable engines' name."""
    return revision_of(spec.model_copy(update={"served_model_name": None}))


def _pods(setting: int | str, replicas: int, rounding: Callable[[float], int]) -> int:
    return setting if isinstance(setting, int) else rounding(replicas * int(setting.removesuffix("%")) / 100)
