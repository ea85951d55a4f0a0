"""Observes engines that are behind someone else's router. Their own records stand in for a gateway's."""

import asyncio
import math
import time
from collections.abc import Collection, Mapping
from dataclasses import replace

import aiohttp

from setpoint_engine.core.records import OpenRecord, RequestRecord
from setpoint_tuner.live.reader import Reader
from setpoint_tuner.observation import Observation, Outcome
from setpoint_tuner.upstream.router import Counts, RouterLog, counts_in

_ENDINGS = {"abort": "abandoned", "error": "failed", "shed": "shed"}
_TIMEOUT, _MOST_METRICS_BYTES = aiohttp.ClientTimeout(total=2), 16 << 20


class AttachedMonitor(Reader):
    def __init__(self, session: aiohttp.ClientSession) -> None:
        super().__init__(session, open=1)
        self._router = RouterLog()
        self._open: dict[str, tuple[str, list[Outcome]]] = {}  # by URL, with the instance that had them

    async def observe(self, engines: Mapping[str, str], routers: Collection[str], token: str) -> Observation:
        """`engines` gives each one's URL by name, and `routers` are the URLs of their metrics."""
        self._follow(engines.values())
        self._open = {url: each for url, each in self._open.items() if url in self._sources}
        answers = await asyncio.gather(*(self._read_engine(*each, token) for each in engines.items()))
        # After the engines, so that every request that they know of has left the routers' queues.
        counts = await asyncio.gather(*map(self._read_router, routers))
        now, readings = time.time(), list(filter(None, answers))
        ended, still_open = self._router.add(dict(zip(routers, counts, strict=True)), now), list[Outcome]()
        for replica, report, skew in readings:
            instance, before = self._open.get(replica.url, (replica.instance, []))
            if instance != replica.instance:
                ended += [replace(each, end=now, ending="failed") for each in before]
            ended += [self._outcome(each, replica.url, skew) for each in report.requests]
            just_ended = {each.arrival for each in report.requests}
            its_open = [
                self._outcome(e, replica.url, skew) for e in report.open if e.arrival not in just_ended
            ]
            self._open[replica.url] = replica.instance, its_open
            still_open += its_open
        self._keep(sorted(ended, key=lambda each: each.end or math.inf), len(engines))
        return Observation(
            frozenset(engines),
            [replica for replica, *_ in readings],
            [*self._ended, *still_open] if readings else None,
            earlier_arrivals=self._earlier_arrivals,
            is_attached=True,
            router_read_since=self._router.read_since,
        )

    def _outcome(self, record: RequestRecord | OpenRecord, url: str, skew: float) -> Outcome:
        start = record.arrival + skew
        arrival = start - self._router.wait_at(start)
        first_token = None if record.first_token is None else start + record.first_token
        if isinstance(record, OpenRecord):
            last_token = None if record.last_token is None else start + record.last_token
            return Outcome(
                arrival, engine=url, first_token=first_token, last_token=last_token, dispatch=start
            )
        return Outcome(
            arrival=arrival,
            end=start + record.latency,
            ending=_ENDINGS.get(record.ending, "ok"),
            engine=url,
            first_token=first_token,
            last_token=first_token and first_token + sum(record.gaps_ms) / 1000,
            gaps_ms=record.gaps_ms,
            dispatch=start,
            prompt_tokens=record.prompt_tokens,
            output_tokens=record.output_tokens,
            cached_tokens=record.cached_tokens,
            prefixes=bytes.fromhex(record.prefixes),
        )

    async def _read_router(self, url: str) -> Counts | None:
        """With no credentials, since a user named it."""
        content = bytearray()
        try:
            async with self._session.get(url, timeout=_TIMEOUT, allow_redirects=False) as reply:
                async for piece in reply.content.iter_any():
                    content += piece
                    if len(content) > _MOST_METRICS_BYTES:
                        return None
                return counts_in(content.decode()) if reply.status == 200 else None
        except (aiohttp.ClientError, TimeoutError, ValueError):
            return None
