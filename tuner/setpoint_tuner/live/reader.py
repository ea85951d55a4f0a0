"""Reads records by cursor, keeps the outcomes that have ended, and sets knobs."""

import asyncio
import logging
import math
import time
from bisect import bisect_left
from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from operator import attrgetter
from typing import TypeVar

import aiohttp
import numpy as np
from pydantic import TypeAdapter

from setpoint_engine.core.records import EngineReport, FixedKnobs, StepRecord
from setpoint_engine.core.wire import GatewayReport, bearer
from setpoint_tuner.controller import SetKnobs
from setpoint_tuner.deciding.trial import LEASE_SECONDS
from setpoint_tuner.observation import Outcome, Replica, forget_old_steps
from setpoint_tuner.offline.records import REPORT
from setpoint_tuner.slo import OLDEST_SECONDS

logger = logging.getLogger(__name__)

# One process that never answers delays a pass by this much, and no more.
_TIMEOUT = aiohttp.ClientTimeout(total=3)
_PATIENCE_WHEN_SILENT_SECONDS = 0.5
_STEPS_KEPT, OUTCOMES_KEPT = 8192, 4096
_REPLICAS_AT_FULL_SIZE = 4  # outcomes are kept for each replica, up to so many
_OUTCOME_SECONDS_KEPT = 180
_END = attrgetter("end")
Page = TypeVar("Page", EngineReport, GatewayReport)
_FIXED = TypeAdapter(FixedKnobs)


@dataclass
class _Source:
    """Where we are in one process's rings."""

    instance: str = ""
    skew: float = math.inf  # what to add to its times, for our clock
    is_silent: bool = False
    fixed: FixedKnobs | None = None
    cursors: dict[str, int] = field(default_factory=dict)
    steps: deque[StepRecord] = field(default_factory=lambda: deque(maxlen=_STEPS_KEPT))

    def note_clock(self, theirs: float, asked_at: float, answered_at: float) -> None:
        """The skew moves only as far as it must. If it followed each read's delay, requests that came one
        after another would seem to overlap, and a closed loop would look open.
        """
        self.skew = min(max(self.skew, asked_at - theirs), answered_at - theirs)


class Reader:
    """All that it holds is a cache. A new one reads the rings again from their start."""

    def __init__(self, session: aiohttp.ClientSession, **always_asked: int) -> None:
        self._session, self._always_asked = session, always_asked
        self._sources: dict[str, _Source] = {}
        self._ended: list[Outcome] = []
        self._earlier_arrivals = np.zeros(0)  # demand is judged on more history than outcomes are kept for
        self._fetching: set[asyncio.Task[object]] = set()

    def _follow(self, urls: Iterable[str]) -> None:
        self._sources = {url: self._sources.get(url, _Source()) for url in urls}

    def _keep(self, ended: Iterable[Outcome], engines: int) -> None:
        self._ended.extend(ended)
        self._forget(len(self._ended) - OUTCOMES_KEPT * min(max(1, engines), _REPLICAS_AT_FULL_SIZE))

    def forget_all_but(self, outcomes: int) -> None:
        """Saves memory. The last minutes stay whatever their number, since verdicts rest on them."""
        if (surplus := len(self._ended) - outcomes) > 0:
            self._ended.sort(key=_END)  # each gateway's history arrives whole, after the one before
            self._forget(
                min(surplus, bisect_left(self._ended, time.time() - _OUTCOME_SECONDS_KEPT, key=_END))
            )

    def _forget(self, oldest: int) -> None:
        if oldest > 0:
            arrivals = np.append(
                self._earlier_arrivals, [e.arrival for e in self._ended[:oldest] if e.is_judged]
            )
            self._earlier_arrivals = arrivals[arrivals >= time.time() - OLDEST_SECONDS]
            del self._ended[:oldest]

    async def set_knobs(self, action: SetKnobs, token: str, **query: str) -> str | None:
        """Returns the engine's reason if it refuses them."""
        query |= {"lease": action.lease, "leaseSeconds": str(LEASE_SECONDS)} if action.lease else {}
        try:
            async with self._session.patch(
                f"{action.url}/admin/knobs",
                json=action.knobs.by_name(),
                params=query,
                headers=bearer(token),
                timeout=_TIMEOUT,
                allow_redirects=False,
            ) as reply:
                return str((await reply.json())["error"]["message"]) if reply.status == 400 else None
        except (aiohttp.ClientError, TimeoutError, ValueError, LookupError) as error:
            logger.warning("Setting knobs at %s failed, and will be retried: %r", action.url, error)
            return None

    async def _read_engine(
        self, name: str, url: str, token: str
    ) -> tuple[Replica, EngineReport, float] | None:
        """The last is what to add to its times, for our clock."""
        if (report := await self._read(url, "/admin/records", REPORT, token)) is None:
            return None
        source = self._sources[url]
        skew = source.skew
        source.cursors = {"steps": report.step_cursor, "requests": report.request_cursor}
        source.steps.extend(
            replace(step, start=step.start + skew) for step in report.steps if step.seconds > 0
        )
        forget_old_steps(source.steps, time.time())
        replica = Replica(
            name=name,
            url=url,
            instance=report.instance,
            config=report.config,
            knobs=report.knobs,
            revision=report.revision,
            knobs_since=report.revision_start + skew,
            lease=report.lease,
            steps=list(source.steps),
        )
        return replica, report, skew

    async def _read(self, url: str, path: str, adapter: TypeAdapter[Page], token: str) -> Page | None:
        source = self._sources[url]
        fetching = asyncio.create_task(self._fetch(source, url + path, adapter, token))
        self._fetching.add(fetching)
        fetching.add_done_callback(self._fetching.discard)
        # One that timed out last time isn't waited for in full. If it answers late, the next pass will wait.
        await asyncio.wait([fetching], timeout=_PATIENCE_WHEN_SILENT_SECONDS if source.is_silent else None)
        if not fetching.done() or (page := fetching.result()) is None:
            return None
        if page.instance != source.instance:
            self._sources[url] = _Source(page.instance, source.skew)
            if source.cursors:  # they were for the process before this one
                return await self._read(url, path, adapter, token)
        return page

    async def _fetch(self, source: _Source, url: str, adapter: TypeAdapter[Page], token: str) -> Page | None:
        asked_at = time.time()
        try:
            async with self._session.get(
                url,
                params=source.cursors | self._always_asked,
                headers=bearer(token),
                timeout=_TIMEOUT,
                allow_redirects=False,
            ) as reply:
                content, source.is_silent = await reply.read(), False
                source.fixed = _FIXED.validate_json(content) if reply.status == 501 else None
                reply.raise_for_status()
                page = adapter.validate_json(content)
                source.note_clock(page.now, asked_at, time.time())
                return page
        except (aiohttp.ClientError, TimeoutError, ValueError) as error:
            source.is_silent = isinstance(error, TimeoutError)
            return None
