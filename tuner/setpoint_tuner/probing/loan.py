"""A probe's side of an engine that is lent to it: the lease, and requests that its records time."""

import asyncio
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from dataclasses import asdict, dataclass, field, replace
from itertools import accumulate, count
from typing import Any, NamedTuple

import aiohttp

from setpoint_engine.core.knobs import Knobs
from setpoint_engine.core.records import PAST_ALL_STEPS, EngineReport, RequestRecord, StepRecord
from setpoint_engine.core.wire import (
    A_USER_CAME,
    GATEWAY_HEADER,
    NOT_READY,
    REQUEST_ID_HEADER,
    LoanTerms,
    bearer,
)
from setpoint_tuner.load.client import Client, Sample
from setpoint_tuner.observation import Replica
from setpoint_tuner.offline.records import REPORT
from setpoint_tuner.workload import Arrival

LEASE_SECONDS = 10
_POLL_SECONDS, _POLLS_TO_RENEW = 0.25, 8
_NOTICE_SECONDS = 1.5  # for every gateway to hear of the loan
_LONGEST_DRAIN_SECONDS, _RECORD_SECONDS = 300, 30
_ADMIN_TIMEOUT, _ANSWER_TIMEOUT = aiohttp.ClientTimeout(total=5), aiohttp.ClientTimeout(total=1800)


class ProbeError(Exception):
    """The message ends the sentence "it was cut short"."""


class NeededBackError(ProbeError):
    """A user's request came to the engine."""


class Engine(NamedTuple):
    session: aiohttp.ClientSession
    url: str
    token: str


class Loan:
    def __init__(self, engine: Engine, terms: LoanTerms) -> None:
        self.engine = engine
        self.report: EngineReport | None = None
        self.steps: list[StepRecord] | None = None  # kept only while it is a list
        self._terms = terms
        self._numbers = count()
        self._awaited: dict[str, asyncio.Future[RequestRecord]] = {}
        self._turn = asyncio.Lock()  # or a renewal could put back knobs that had just been changed

    def client(self) -> Client:
        return _RecordedClient(self.engine.session, self.engine.url, loan=self)

    async def as_replica(self) -> Replica:
        """With the steps that were kept."""
        report, steps = await self.read(), [each for each in self.steps or () if each.seconds > 0]
        url, state = self.engine.url, (report.knobs, report.revision, report.revision_start, report.lease)
        return Replica(url, url, report.instance, report.config, *state, steps)

    async def drain(self) -> None:
        """Waits for the users' requests that it has."""
        began = time.monotonic()
        while await self._renew() or time.monotonic() < began + _NOTICE_SECONDS:
            if time.monotonic() > began + _LONGEST_DRAIN_SECONDS:
                raise ProbeError("users' requests didn't leave the replica")
            await asyncio.sleep(_POLL_SECONDS)
        await self.read()

    async def set_knobs(self, knobs: Knobs) -> None:
        self._terms = replace(self._terms, knobs=knobs.by_name())
        await self._renew()

    async def keep(self) -> None:
        for polls in count():
            await asyncio.sleep(_POLL_SECONDS)
            if (await self.read()).lease != self._terms.name or not polls % _POLLS_TO_RENEW:
                await self._renew()

    async def give_back(self) -> None:
        """Raises if it had already been taken back."""
        self._terms = replace(self._terms, seconds=0)
        await self._renew()

    async def read(self) -> EngineReport:
        async with self._turn:
            last = self.report
            query = {
                "probe": 1,
                "steps": last.step_cursor if last and self.steps is not None else PAST_ALL_STEPS,
                "requests": last.request_cursor if last else 0,
            }
            self.report = report = REPORT.validate_python(await self._ask("GET", "records", params=query))
        if last and last.instance != report.instance:
            raise ProbeError("its engine restarted")
        if self.steps is not None:
            self.steps += report.steps
        for record in report.requests:
            if (awaited := self._awaited.get(record.trace_id)) and not awaited.done():
                awaited.set_result(record)
        return report

    async def send(self, body: dict[str, Any]) -> RequestRecord | str:
        """Its record, or why an overloaded engine failed it."""
        request_id, (session, url, token) = f"{self._terms.name}/{next(self._numbers)}", self.engine
        # A connection that is kept may be closed by the engine just as it is used again.
        headers = {REQUEST_ID_HEADER: request_id, GATEWAY_HEADER: token, "Connection": "close"} | bearer(
            token
        )
        recorded = self._awaited[request_id] = asyncio.Future()
        try:
            async with session.post(
                f"{url}/v1/completions",
                json=body,
                headers=headers,
                timeout=_ANSWER_TIMEOUT,
                allow_redirects=False,
            ) as reply:
                status, content = reply.status, await reply.json(content_type=None)
            if status == 200:
                async with asyncio.timeout(_RECORD_SECONDS):
                    return await recorded
        except (aiohttp.ClientError, TimeoutError, ValueError) as error:
            await self.read()  # which raises, if the engine has gone
            return f"connection: {error!r}"
        finally:
            del self._awaited[request_id]
        if status == 503 and NOT_READY not in str(content):
            return f"HTTP 503: {_complaint(content)}"
        if status == 409:
            raise _ended(_complaint(content))
        raise ProbeError(f"its engine failed a request: {_complaint(content)}")

    async def _renew(self) -> int:
        """Returns how many users' requests are open."""
        async with self._turn:
            return int((await self._ask("PUT", "probe", json=asdict(self._terms)))["users"])

    async def _ask(self, method: str, route: str, **options: Any) -> Any:
        session, url, token = self.engine
        options |= {"headers": bearer(token), "timeout": _ADMIN_TIMEOUT, "allow_redirects": False}
        try:
            async with session.request(method, f"{url}/admin/{route}", **options) as reply:
                status, content = reply.status, await reply.json(content_type=None)
        except (aiohttp.ClientError, TimeoutError, ValueError):
            raise ProbeError("its engine stopped answering") from None
        if status in (404, 405):
            raise ProbeError("its engine is of an earlier release, and can be probed after its next roll")
        if status != 200:
            raise _ended(_complaint(content))
        return content


@asynccontextmanager
async def borrowed(engine: Engine, name: str, crowd: float) -> AsyncIterator[Loan]:
    """Raises ProbeError unless the engine was the probe's alone from start to end."""
    loan = Loan(engine, LoanTerms(name, LEASE_SECONDS, crowd))
    try:
        await loan.drain()
        async with asyncio.TaskGroup() as tasks:
            keeping = tasks.create_task(loan.keep())
            yield loan
            keeping.cancel()
    except BaseException as error:
        with suppress(ProbeError):  # its lease would end by itself, but later
            await loan.give_back()
        raise _first_of(error) from None
    await loan.give_back()


@dataclass(frozen=True)
class _RecordedClient(Client):
    """A stream would cost the operator an event for each token."""

    loan: Loan = field(kw_only=True)
    asks_usage: bool = False

    async def send(self, what: Arrival, sample: Sample) -> Sample:
        record = await self.loan.send(self.body(what) | {"stream": False})
        if isinstance(record, str) or record.first_token is None or record.ending in ("abort", "error"):
            sample.error, sample.ended = record if isinstance(record, str) else "dropped", time.monotonic()
            return sample
        gaps = (each / 1000 for each in record.gaps_ms)
        sample.stamps = list(accumulate(gaps, initial=sample.sent + record.first_token))
        sample.ended, sample.output_tokens, sample.has_usage = (
            sample.sent + record.latency,
            record.output_tokens,
            True,
        )
        return sample


def _ended(why: str) -> ProbeError:
    return NeededBackError(why) if why == A_USER_CAME else ProbeError(why)


def _first_of(error: BaseException) -> BaseException:
    return _first_of(error.exceptions[0]) if isinstance(error, BaseExceptionGroup) else error


def _complaint(content: Any) -> str:
    with suppress(TypeError, LookupError):
        content = content.get("why") or content["error"]["message"] if isinstance(content, dict) else content
    return str(content)[:300]
