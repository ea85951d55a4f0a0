"""Observes a deployment of ours: its gateways' outcomes, each joined to its engine's record."""

import asyncio
from collections.abc import Collection, Mapping, Sequence

import aiohttp
from pydantic import TypeAdapter

from setpoint_engine.core.records import RequestRecord
from setpoint_engine.core.wire import GatewayReport, OutcomeRecord
from setpoint_tuner.live.reader import OUTCOMES_KEPT, Reader
from setpoint_tuner.observation import Observation, Outcome, Replica

_MOST_CHOICES = 128
_PAGE = TypeAdapter(GatewayReport)


class Monitor(Reader):
    def __init__(self, session: aiohttp.ClientSession) -> None:
        super().__init__(session)
        # By trace id, until the gateway reports the request's end.
        self._records: dict[str, list[RequestRecord]] = {}
        self._first_tokens: dict[str, float] = {}
        self._early: list[tuple[OutcomeRecord, float]] = []  # ended at a gateway, but not yet in its engine

    async def observe(
        self, engines: Mapping[str, str | None], gateways: Collection[str], token: str
    ) -> Observation:
        """`engines` gives each one's URL by name, or None where it isn't listening yet."""
        urls = {name: url for name, url in engines.items() if url}
        self._follow([*urls.values(), *gateways])
        # Gateways first: an engine has recorded a request by the time a gateway sees it end.
        pages = await asyncio.gather(*(self._read_gateway(url, token) for url in gateways))
        replicas = await asyncio.gather(*(self._read_replica(name, url, token) for name, url in urls.items()))

        waited, self._early, still_open = self._early, [], []
        for page, skew in filter(None, pages):
            for each in page.ended:
                # vLLM's scheduler hears of a stop string only after the step that is running.
                is_early = each.id in self._first_tokens and each.id not in self._records
                (self._early if is_early and each.ending == "ok" else waited).append((each, skew))
            still_open += [(each, skew) for each in page.open]
        joined = (
            _join(each, skew, self._first_tokens.pop(each.id, None), self._records.pop(each.id, ()))
            for each, skew in waited
        )
        self._keep(joined, len(engines))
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

    async def _read_gateway(self, url: str, token: str) -> tuple[GatewayReport, float] | None:
        if (page := await self._read(url, "/admin/outcomes", _PAGE, token)) is None:
            return None
        self._sources[url].cursors = {"cursor": page.cursor}
        return page, self._sources[url].skew

    async def _read_replica(self, name: str, url: str, token: str) -> Replica | None:
        if not (reading := await self._read_engine(name, url, token)):
            return None
        replica, report, _ = reading
        self._first_tokens |= report.first_tokens
        for record in report.requests:
            if len(choices := self._records.setdefault(record.trace_id, [])) < _MOST_CHOICES:
                choices.append(record)
            if record.first_token is not None:
                self._first_tokens.setdefault(record.trace_id, record.first_token)
        for by_trace_id in (self._records, self._first_tokens):
            for trace_id in list(by_trace_id)[:-OUTCOMES_KEPT]:
                del by_trace_id[trace_id]
        return replica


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
