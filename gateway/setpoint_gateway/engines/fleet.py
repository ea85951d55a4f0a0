"""The engines of one pool, each probed for as long as it is listed or has requests."""

import asyncio
import logging
import math
import time
from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import dataclass

import aiohttp
from pydantic import TypeAdapter, ValidationError

from setpoint_engine.core.wire import MEDIA_BODY_BYTES, Load
from setpoint_gateway.config import Canary
from setpoint_gateway.engines.backend import Backend
from setpoint_gateway.engines.canary import Split
from setpoint_gateway.engines.link import READINESS_PATHS, Link
from setpoint_gateway.engines.prefixes import MOST_BLOCKS
from setpoint_gateway.engines.window import Window

logger = logging.getLogger(__name__)

_PROBES_PER_SECOND = 50  # over all engines, beyond which probing is never hurried
_REQUESTS_LISTED_A_SECOND = 5000  # by one engine, which spends its own time on each answer
_LOAD = TypeAdapter(Load)
_NO_SUCH_ROUTE = (401, 403, 404, 405)
_OPEN_TO_ALL = b'"gateway_only":false'


@dataclass(frozen=True)
class ProbeTiming:
    interval: float = 0.5
    timeout: float = 3.0
    silences_until_hung: int = 3
    idle_interval: float = 5  # at most, in a gateway with hundreds of engines
    busy_interval: float = 0.25  # while the engine has requests
    urgent_interval: float = 0.05  # while requests wait for room


class Fleet:
    MOST_BODY_BYTES = MEDIA_BODY_BYTES

    def __init__(self, link: Link, tasks: asyncio.TaskGroup, timing: ProbeTiming) -> None:
        self.closes_engines = False  # to all but gateways
        self.is_contended = False  # by several tenants
        self.has_adapters = False
        self.pools = 1  # that its gateway has
        self.most_prefix_blocks: int | None = None  # over all its engines
        self.canary_percent = 0.0
        self.split = Split()
        self.is_urgent = asyncio.Event()  # requests are waiting for news of room
        self.on_news: Callable[[Backend], None] = lambda _: None
        self.on_change: Callable[[], None] = lambda: None  # of which engines are ready, or what they take
        self.is_surveyed = asyncio.Event()  # an engine is ready, or all that were first listed are not
        self._link = link
        self._tasks = tasks
        self._timing = timing
        self._backends: dict[str, Backend] = {}
        self._context: int | None = None
        self._asked_for_context: Backend | None = None

    @property
    def ready(self) -> list[Backend]:
        """Canaries only while there is no other, as when a promoted revision is replacing the last."""
        stable = [
            each for each in self._backends.values() if each.listed and each.ready and not each.is_canary
        ]
        return stable or self.canaries

    @property
    def canaries(self) -> list[Backend]:
        return [each for each in self._backends.values() if each.listed and each.ready and each.is_canary]

    @property
    def size(self) -> int:
        return sum(each.listed for each in self._backends.values())

    def has_engine(self, url: str | None) -> bool:
        return url in self._backends

    def has_failed(self, adapter: str) -> bool:
        """To load, on every engine."""
        failures = [each.adapters is None or each.adapters.get(adapter) == "Failed" for each in self.ready]
        return bool(failures) and all(failures)

    def has_dropped(self, adapter: str) -> bool:
        """On a cluster, engines hear of its removal before we do."""
        return bool(self.ready) and all(adapter in each.dropped_adapters for each in self.ready)

    async def context(self) -> int | None:
        """Asked of the newest engine once, and remembered while there is none."""
        if (newest := next(reversed(self.ready), None)) and newest is not self._asked_for_context:
            self._asked_for_context = newest
            self._context = await self._link.context_of(newest.url) or self._context
        return self._context

    @property
    def occupancy(self) -> float:
        """Requests in the engines for each batch slot."""
        batch_slots = sum(backend.load.max_num_seqs for backend in self.ready if backend.load)
        return sum(backend.work().sequences for backend in self.ready) / batch_slots if batch_slots else 0

    @property
    def most_body_bytes(self) -> int:
        """A body that every engine would refuse isn't worth reading."""
        limits = (each.load.most_body_bytes if each.load else MEDIA_BODY_BYTES for each in self.ready)
        return max(limits, default=MEDIA_BODY_BYTES)

    def awaits_newcomer(self, since: float) -> bool:
        """A rollout stops an engine once the kubelet finds its successor ready, which we may not have yet."""
        return any(each.listed and each.is_new and each.asked_at < since for each in self._backends.values())

    def replace(self, stable: Collection[str], canary: Canary | None = None) -> None:
        """An engine that leaves the list gets no new requests, and finishes those it has."""
        canaries, self.canary_percent = (canary.engines, canary.percent) if canary else ([], 0)
        urls = {*stable, *canaries}
        blocks = self.most_prefix_blocks and self.most_prefix_blocks // max(1, len(urls))
        for url in sorted(urls - self._backends.keys()):  # so that a seeded simulation repeats
            self._backends[url] = Backend(url)
            self._tasks.create_task(self._follow(self._backends[url]))
        for backend in self._backends.values():
            backend.listed = backend.url in urls
            backend.is_canary = backend.url in canaries if backend.listed else backend.is_canary
            backend.prefixes.most_blocks = min(blocks or MOST_BLOCKS, MOST_BLOCKS)
        self.on_change()
        self._note_survey()

    def _note_survey(self) -> None:
        if not self.is_surveyed.is_set() and (
            self.ready or all(each.asked_at > -math.inf for each in self._backends.values())
        ):
            self.is_surveyed.set()

    async def _follow(self, backend: Backend) -> None:
        silences, last_seen = 0, None
        while backend.listed or backend.tickets:
            asked_at = time.monotonic()
            status = await self._probe(backend)
            silences = silences + 1 if status is None else 0
            if backend.ready != (status == 200) or (status and backend.asked_at == -math.inf):
                backend.ready = status == 200
                state = "ready" if backend.ready else f"not ready ({status or 'no answer'})"
                logger.info("Engine %s is %s", backend.url, state)
                if backend.ready and self.closes_engines and not backend.load:
                    logger.warning(
                        "Engine %s tells no load: it may not know our admin token, and stay open to all",
                        backend.url,
                    )
            if silences >= self._timing.silences_until_hung:
                backend.prefixes.clear()
                backend.give_up_requests()
            backend.asked_at, backend.is_new = asked_at, backend.is_new and not backend.ready
            if last_seen != (last_seen := (backend.ready, backend.load and backend.load.most_body_bytes)):
                self.on_change()
            self._note_survey()
            self.on_news(backend)
            await self._pause(backend)
        del self._backends[backend.url]

    async def _pause(self, backend: Backend) -> None:
        timing = self._timing
        if not backend.ready:
            await asyncio.sleep(timing.interval)
            return
        listed = len(backend.load.requests) if backend.load else 0
        costly = max(len(self._backends) / _PROBES_PER_SECOND, listed / _REQUESTS_LISTED_A_SECOND)
        least = min(timing.interval, max(timing.urgent_interval, costly))
        await asyncio.sleep(least)
        interval = min(timing.interval, timing.busy_interval) if backend.tickets else timing.interval
        if interval > least:
            with suppress(TimeoutError):
                async with asyncio.timeout(interval - least):
                    await self.is_urgent.wait()
        # Among many, one that nobody is using is asked less often. A request finds out if it has gone.
        idle_seconds = min(timing.idle_interval, max(self.pools, len(self._backends)) / _PROBES_PER_SECOND)
        for _ in range(int(idle_seconds / timing.interval) - 1):
            if backend.tickets or self.is_urgent.is_set() or not (backend.ready and backend.listed):
                break
            await asyncio.sleep(timing.interval)

    async def _probe(self, backend: Backend) -> int | None:
        ours = set(backend.tickets)
        try:
            async with asyncio.timeout(self._timing.timeout):
                status, body = await self._ask_if_ready(backend)
                if status == 200:
                    backend.hear(_parse(body), ours, time.monotonic())
                    needs_window = self.is_contended and not backend.load
                    backend.window = (backend.window or Window()) if needs_window else None
                    if self.closes_engines and _OPEN_TO_ALL in body:
                        await self._link.close_to_others(backend.url)
                    await self._read_adapters(backend)
                return status
        except (aiohttp.ClientError, TimeoutError):
            return None

    async def _read_adapters(self, backend: Backend) -> None:
        """At once from one that wasn't ready: a new process has none of the last one's."""
        now = time.monotonic()
        if self.has_adapters and (
            not backend.ready or now - backend.adapters_read_at >= self._timing.interval
        ):
            had = backend.dropped_adapters.union(backend.adapters or ()) if backend.ready else frozenset()
            backend.adapters, backend.adapters_read_at = await self._link.adapters_of(backend.url), now
            backend.dropped_adapters = had.difference(had if backend.adapters is None else backend.adapters)

    async def _ask_if_ready(self, backend: Backend) -> tuple[int, bytes]:
        known, backend.readiness_path = backend.readiness_path, None
        for path in [known] if known else READINESS_PATHS:
            status, body = await self._link.probe(backend.url, path)
            if status not in _NO_SUCH_ROUTE:
                backend.readiness_path = path
                break
        return status, body


def _parse(body: bytes) -> Load | None:
    try:
        return _LOAD.validate_json(body)
    except ValidationError:
        return None
