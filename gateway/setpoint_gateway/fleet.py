"""The engines behind the gateway: which are ready, and what each one is working on."""

import asyncio
import logging
import math
import time
from collections.abc import AsyncIterator, Callable, Collection
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, field

import aiohttp
from pydantic import TypeAdapter, ValidationError

from setpoint_engine.core.wire import MEDIA_BODY_BYTES, Load, Progress
from setpoint_gateway.link import READINESS_PATHS, Link
from setpoint_gateway.load import Work, has_room, is_full
from setpoint_gateway.prefixes import PrefixIndex
from setpoint_gateway.ticket import Ticket
from setpoint_gateway.window import Window

logger = logging.getLogger(__name__)

_PROBES_PER_SECOND = 50  # over all engines, beyond which probing is never hurried
_LOAD = TypeAdapter(Load)
_NO_SUCH_ROUTE = (401, 403, 404, 405)
_OPEN_TO_ALL = b'"gateway_only":false'


@dataclass(frozen=True)
class ProbeTiming:
    interval: float = 0.5
    timeout: float = 3.0
    silences_until_hung: int = 3
    busy_interval: float = 0.25  # while the engine has requests
    urgent_interval: float = 0.05  # while requests wait for room


@dataclass(eq=False)
class Backend:
    url: str
    listed: bool = True
    ready: bool = False
    is_new: bool = True  # it has yet to be ready
    asked_at: float = -math.inf  # when its last finished probe was sent
    readiness_path: str | None = None  # once it has answered on one
    load: Load | None = None  # None from a server that doesn't tell
    window: Window | None = None  # in place of the load, where tenants compete
    prefixes: PrefixIndex = field(default_factory=PrefixIndex)
    tickets: dict[str, Ticket] = field(default_factory=dict)
    deadlines: set[asyncio.Timeout] = field(default_factory=set)  # one for each open request
    _strangers: list[Progress] = field(default_factory=list)  # other gateways' requests
    _work: dict[float, Work] = field(default_factory=dict)

    def work(self, priority: float = math.inf) -> Work:
        """Leaves out requests of a worse priority, which would make way."""
        if priority not in self._work:
            requests = [*self._strangers, *(each.progress for each in self.tickets.values())]
            self._work[priority] = Work.of(each for each in requests if each and each.priority <= priority)
        return self._work[priority]

    @property
    def is_full(self) -> bool:
        return self.load is not None and is_full(self.load, self.work())

    def has_room(self, priority: int | None) -> bool:
        work = self.work(math.inf if priority is None else priority)
        if self.load:
            return has_room(self.load, work)
        return not self.window or work.waiting < self.window.size

    def add(self, ticket: Ticket) -> None:
        demand = ticket.demand
        uncached = max(0, ticket.prompt_tokens - self.prefixes.match(demand.blocks))
        self.prefixes.add(demand.blocks, self.load.kv_tokens if self.load else None)
        self.tickets[ticket.outcome.id] = ticket
        ticket.backend, ticket.is_reported = self, False
        self._note(
            ticket, Progress(ticket.outcome.id, ticket.priority or 0, demand.sequences, False, uncached, 0)
        )

    def saw_first_output(self, ticket: Ticket, tokens: int, now: float) -> None:
        if self.window:
            seconds, waiting = now - ticket.started_at, self.work().waiting
            self.window.observe(seconds, ticket.prompt_tokens, tokens, unanswered=waiting)
        if ticket.progress:
            self._note(ticket, ticket.progress._replace(is_running=True, prompt_left=0, output_tokens=1))

    def remove(self, ticket: Ticket) -> None:
        del self.tickets[ticket.outcome.id]
        ticket.backend = None
        self._note(ticket, None)

    def hear(self, load: Load | None, ours: Collection[str], now: float) -> None:
        """`ours` are the requests that it had from us when we asked, some of which have ended since."""
        self.load = load
        reported = {each.trace_id: each for each in load.requests} if load else {}
        for ticket in self.tickets.values():
            if progress := reported.get(ticket.outcome.id):
                ticket.is_reported = True
                if progress.output_tokens:
                    ticket.saw_output(progress.output_tokens, now)
                elif ticket.first_token_at:  # the stream is ahead of this report
                    continue
                elif not progress.has_started:
                    ticket.started_at = now
                ticket.progress = progress
            elif ticket.is_reported:  # it is done, but for a client that reads slowly
                ticket.progress = None
        requests = load.requests if load else []
        self._strangers = [
            each for each in requests if each.trace_id not in self.tickets and each.trace_id not in ours
        ]
        self._work.clear()

    @asynccontextmanager
    async def serving(self) -> AsyncIterator[asyncio.Timeout]:
        """Raises TimeoutError if the engine is found hung meanwhile."""
        async with asyncio.timeout(None) as deadline:
            self.deadlines.add(deadline)
            try:
                yield deadline
            finally:
                self.deadlines.discard(deadline)

    def give_up_requests(self) -> None:
        for deadline in self.deadlines:
            if not deadline.expired():
                deadline.reschedule(0)

    def _note(self, ticket: Ticket, progress: Progress | None) -> None:
        ticket.progress = progress
        self._work.clear()


class Fleet:
    def __init__(self, link: Link, tasks: asyncio.TaskGroup, timing: ProbeTiming) -> None:
        self.closes_engines = False  # to all but gateways
        self.is_contended = False  # by several tenants
        self.is_urgent = asyncio.Event()  # requests are waiting for news of room
        self.on_news: Callable[[Backend], None] = lambda _: None
        self.is_surveyed = asyncio.Event()  # an engine is ready, or all that were first listed are not
        self._link = link
        self._tasks = tasks
        self._timing = timing
        self._backends: dict[str, Backend] = {}

    @property
    def ready(self) -> list[Backend]:
        return [backend for backend in self._backends.values() if backend.listed and backend.ready]

    @property
    def occupancy(self) -> float:
        """Requests in the engines for each place in a batch."""
        places = sum(backend.load.max_num_seqs for backend in self.ready if backend.load)
        return sum(backend.work().sequences for backend in self.ready) / places if places else 0

    @property
    def most_body_bytes(self) -> int:
        """A body that every engine would refuse isn't worth reading."""
        limits = (each.load.most_body_bytes if each.load else MEDIA_BODY_BYTES for each in self.ready)
        return max(limits, default=MEDIA_BODY_BYTES)

    def awaits_newcomer(self, since: float) -> bool:
        """A rollout stops an engine once the kubelet finds its successor ready, which we may not have yet."""
        return any(each.listed and each.is_new and each.asked_at < since for each in self._backends.values())

    def replace(self, urls: Collection[str]) -> None:
        """An engine that leaves the list gets no new requests, and finishes those it has."""
        for url in set(urls) - self._backends.keys():
            self._backends[url] = Backend(url)
            self._tasks.create_task(self._follow(self._backends[url]))
        for backend in self._backends.values():
            backend.listed = backend.url in urls
        self._note_survey()

    def _note_survey(self) -> None:
        if not self.is_surveyed.is_set() and (
            self.ready or all(each.asked_at > -math.inf for each in self._backends.values())
        ):
            self.is_surveyed.set()

    async def _follow(self, backend: Backend) -> None:
        silences = 0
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
            self._note_survey()
            self.on_news(backend)
            await self._pause(backend)
        del self._backends[backend.url]

    async def _pause(self, backend: Backend) -> None:
        timing = self._timing
        if not backend.ready:
            await asyncio.sleep(timing.interval)
            return
        least = min(timing.interval, max(timing.urgent_interval, len(self._backends) / _PROBES_PER_SECOND))
        await asyncio.sleep(least)
        interval = min(timing.interval, timing.busy_interval) if backend.tickets else timing.interval
        with suppress(TimeoutError):
            async with asyncio.timeout(interval - least):
                await self.is_urgent.wait()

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
                return status
        except (aiohttp.ClientError, TimeoutError):
            return None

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
