"""The tuner's I/O: reads records from engines and gateways by cursor, and sets knobs."""

import asyncio
import logging
import time
from bisect import bisect_left
from collections import deque
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from operator import attrgetter
from typing import TypeVar

import aiohttp
import numpy as np
from pydantic import TypeAdapter

from setpoint_engine.core.records import EngineReport, FixedKnobs, RequestRecord, StepRecord
from setpoint_engine.core.wire import GatewayReport, OutcomeRecord, bearer
from setpoint_tuner.controller import SetKnobs
from setpoint_tuner.deciding.trial import LEASE_SECONDS
from setpoint_tuner.observation import Observation, Outcome, Replica, forget_old_steps
from setpoint_tuner.offline.records import REPORT
from setpoint_tuner.slo import OLDEST_SECONDS

logger = logging.getLogger(__name__)

# One process that never answers delays a pass by this much, and no more.
_TIMEOUT = aiohttp.ClientTimeout(total=3)
_PATIENCE_WHEN_SILENT_SECONDS = 0.5
_STEPS_KEPT, _OUTCOMES_KEPT = 8192, 4096
_REPLICAS_AT_FULL_SIZE = 4  # outcomes are kept for each replica, up to so many
_OUTCOME_SECONDS_KEPT = 180
_MOST_CHOICES = 128
_END = attrgetter("end")


Page = TypeVar("Page", EngineReport, GatewayReport)
_PAGE, _FIXED = TypeAdapter(GatewayReport), TypeAdapter(FixedKnobs)


@dataclass
class _Source:
    """Where we are in one process's rings."""

    instance: str = ""
    is_silent: bool = False
    fixed: FixedKnobs | None = None
    cursors: dict[str, int] = field(default_factory=dict)
    steps: deque[StepRecord] = field(default_factory=lambda: deque(maxlen=_STEPS_KEPT))


class Monitor:
    """All that it holds is a cache. A new one reads the rings again from their start."""

    def __init__(self, session: aiohttp.ClientSession) -> None:
        self._session = session
        self._sources: dict[str, _Source] = {}
        self._ended: list[Outcome] = []
        self._earlier_arrivals = np.zeros(0)  # demand is judged on more history than outcomes are kept for
        self._fetching: set[asyncio.Task[object]] = set()
        # By trace id, until the gateway reports the request's end.
        self._records: dict[str, list[RequestRecord]] = {}
        self._first_tokens: dict[str, float] = {}
        self._early: list[tuple[OutcomeRecord, float]] = []  # ended at a gateway, but not yet in its engine

    async def observe(
        self, engines: Mapping[str, str | None], gateways: Collection[str], token: str
    ) -> Observation:
        """`engines` gives each one's URL by name, or None where it isn't listening yet."""
        urls = {name: url for name, url in engines.items() if url}
        self._sources = {url: self._sources.get(url, _Source()) for url in (*urls.values(), *gateways)}
        # Gateways first: an engine has recorded a request by the time a gateway sees it end.
        pages = await asyncio.gather(*(self._read_gateway(url, token) for url in gateways))
        replicas = await asyncio.gather(*(self._read_engine(name, url, token) for name, url in urls.items()))

        waited, self._early, still_open = self._early, [], []
        for page, skew in filter(None, pages):
            for each in page.ended:
                # vLLM's scheduler hears of a stop string only after the step that is running.
                is_early = each.id in self._first_tokens and each.id not in self._records
                (self._early if is_early and each.ending == "ok" else waited).append((each, skew))
            still_open += [(each, skew) for each in page.open]
        self._ended.extend(
            _join(each, skew, self._first_tokens.pop(each.id, None), self._records.pop(each.id, ()))
            for each, skew in waited
        )
        self._forget(len(self._ended) - _OUTCOMES_KEPT * min(max(1, len(engines)), _REPLICAS_AT_FULL_SIZE))
        unjoined = [
            _join(each, skew, self._first_tokens.get(each.id), ()) for each, skew in self._early + still_open
        ]
        outcomes = [*self._ended, *unjoined] if pages and all(pages) else None
        is_routable = any(page.ready_engines for page, _ in filter(None, pages))
        fixed = {name: found for name, url in urls.items() if (found := self._sources[url].fixed)}
        answered, earlier = list(filter(None, replicas)), self._earlier_arrivals
        can_hold = all(page.can_hold for page, _ in filter(None, pages))
        return Observation(
            frozenset(engines),
            answered,
            outcomes,
            is_routable,
            fixed,
            can_hold=can_hold,
            earlier_arrivals=earlier,
        )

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

    async def set_knobs(self, action: SetKnobs, token: str) -> str | None:
        """Returns the engine's reason if it refuses them."""
        query = {"lease": action.lease, "leaseSeconds": str(LEASE_SECONDS)} if action.lease else None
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

    async def _read_gateway(self, url: str, token: str) -> tuple[GatewayReport, float] | None:
        if (page := await self._read(url, "/admin/outcomes", _PAGE, token)) is None:
            return None
        self._sources[url].cursors = {"cursor": page.cursor}
        return page, time.time() - page.now

    async def _read_engine(self, name: str, url: str, token: str) -> Replica | None:
        if (report := await self._read(url, "/admin/records", REPORT, token)) is None:
            return None
        source, now = self._sources[url], time.time()
        skew = now - report.now
        source.cursors = {"steps": report.step_cursor, "requests": report.request_cursor}
        source.steps.extend(
            replace(step, start=step.start + skew) for step in report.steps if step.seconds > 0
        )
        forget_old_steps(source.steps, now)
        self._first_tokens |= report.first_tokens
        for record in report.requests:
            if len(choices := self._records.setdefault(record.trace_id, [])) < _MOST_CHOICES:
                choices.append(record)
            if record.first_token is not None:
                self._first_tokens.setdefault(record.trace_id, record.first_token)
        for by_trace_id in (self._records, self._first_tokens):
            for trace_id in list(by_trace_id)[:-_OUTCOMES_KEPT]:
                del by_trace_id[trace_id]
        return Replica(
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
            self._sources[url] = _Source(page.instance)
            if source.cursors:  # they were for the process before this one
                return await self._read(url, path, adapter, token)
        return page

    async def _fetch(self, source: _Source, url: str, adapter: TypeAdapter[Page], token: str) -> Page | None:
        try:
            async with self._session.get(
                url,
                params=source.cursors,
                headers=bearer(token),
                timeout=_TIMEOUT,
                allow_redirects=False,
            ) as reply:
                content, source.is_silent = await reply.read(), False
                source.fixed = _FIXED.validate_json(content) if reply.status == 501 else None
                reply.raise_for_status()
                return adapter.validate_json(content)
        except (aiohttp.ClientError, TimeoutError, ValueError) as error:
            source.is_silent = isinstance(error, TimeoutError)
            return None


def _join(
    seen: OutcomeRecord, skew: float, engine_wait: float | None, records: Sequence[RequestRecord]
) -> Outcome:
    """The gateway's view on our clock. The engine adds lengths, gaps and an unstreamed first token."""

    def ours(moment: float | None) -> float | None:
        return None if moment is None else moment + skew

    first_token = seen.first_token
    if first_token is None and engine_wait is not None and seen.dispatch is not None:
        first_token = seen.dispatch + engine_wait
    choices = max(1, len(records))
    return Outcome(
        arrival=seen.arrival + skew,
        end=ours(seen.end),
        ending=seen.ending,
        engine=seen.engine,
        first_token=ours(first_token),
        last_token=ours(seen.last_token),
        gaps_ms=records[0].gaps_ms if records else (),
        dispatch=ours(seen.dispatch),
        counted=seen.counted,
        prompt_tokens=sum(each.prompt_tokens for each in records) // choices,
        output_tokens=sum(each.output_tokens for each in records) // choices,
        cached_tokens=sum(each.cached_tokens for each in records) // choices,
        choices=choices,
        diverted=seen.diverted,
        prefixes=bytes.fromhex(records[0].prefixes) if records else b"",
    )
