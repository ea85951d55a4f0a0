"""The engines behind the gateway: which are ready, and which is least loaded."""

import asyncio
import logging
from collections.abc import AsyncIterator, Collection
from contextlib import asynccontextmanager
from dataclasses import dataclass, field

import aiohttp

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class ProbeTiming:
    interval: float = 0.5
    timeout: float = 3.0
    silences_until_hung: int = 3


@dataclass(eq=False)
class Backend:
    url: str
    listed: bool = True
    ready: bool = False
    deadlines: set[asyncio.Timeout] = field(default_factory=set)  # one for each open request

    @asynccontextmanager
    async def serving(self) -> AsyncIterator[None]:
        """Counts as load, and raises TimeoutError if the engine is found hung meanwhile."""
        async with asyncio.timeout(None) as deadline:
            self.deadlines.add(deadline)
            try:
                yield
            finally:
                self.deadlines.discard(deadline)

    def give_up_requests(self) -> None:
        for deadline in self.deadlines:
            if not deadline.expired():
                deadline.reschedule(0)


class Fleet:
    def __init__(self, session: aiohttp.ClientSession, tasks: asyncio.TaskGroup, timing: ProbeTiming) -> None:
        self._session = session
        self._tasks = tasks
        self._timing = timing
        self._backends: dict[str, Backend] = {}

    @property
    def ready(self) -> list[Backend]:
        return [backend for backend in self._backends.values() if backend.listed and backend.ready]

    def least_loaded(self, excluding: Collection[Backend]) -> Backend | None:
        choices = [backend for backend in self.ready if backend not in excluding]
        if chosen := min(choices, key=lambda backend: len(backend.deadlines), default=None):
            self._backends[chosen.url] = self._backends.pop(
                chosen.url
            )  # to the back, so that ties take turns
        return chosen

    def replace(self, urls: Collection[str]) -> None:
        """An engine that leaves the list gets no new requests, and finishes those it has."""
        for url in set(urls) - self._backends.keys():
            self._backends[url] = Backend(url)
            self._tasks.create_task(self._follow(self._backends[url]))
        for backend in self._backends.values():
            backend.listed = backend.url in urls

    async def _follow(self, backend: Backend) -> None:
        silences = 0
        while backend.listed or backend.deadlines:
            status = await self._probe(backend)
            silences = silences + 1 if status is None else 0
            if backend.ready != (status == 200):
                backend.ready = status == 200
                logger.info("Engine %s is %s", backend.url, "ready" if backend.ready else "not ready")
            if silences >= self._timing.silences_until_hung:
                backend.give_up_requests()
            await asyncio.sleep(self._timing.interval)
        del self._backends[backend.url]

    async def _probe(self, backend: Backend) -> int | None:
        try:
            async with (
                asyncio.timeout(self._timing.timeout),
                self._session.get(f"{backend.url}/ready") as reply,
            ):
                await reply.read()
                return reply.status
        except (aiohttp.ClientError, TimeoutError):
            return None
