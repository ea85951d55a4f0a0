"""Carries one request to an engine, and its answer back as it is written."""

import asyncio
import logging
import re
import time
from contextlib import AbstractAsyncContextManager, AbstractContextManager, nullcontext, suppress
from dataclasses import replace

import aiohttp
from aiohttp import web

from setpoint_engine.core.wire import NOT_READY, USAGE_HEADER, OutcomeEnding, OutcomeRecord, Usage
from setpoint_gateway.demand import asking_for_usage
from setpoint_gateway.engines.backend import Backend
from setpoint_gateway.engines.fleet import ProbeTiming
from setpoint_gateway.errors import RefusalError, error_response
from setpoint_gateway.pool import Pool
from setpoint_gateway.relay.bodies import SMALL_BYTES, Body, Outgoing
from setpoint_gateway.relay.client import Stream, send
from setpoint_gateway.relay.events import EventReader
from setpoint_gateway.relay.shortcut import Shortcut
from setpoint_gateway.relay.usage import UsageScanner
from setpoint_gateway.tenancy.retries import Attempts
from setpoint_gateway.ticket import Ticket

logger = logging.getLogger(__name__)

_RESPONSE_HEADERS = ("Content-Type", "Cache-Control", "Retry-After", "WWW-Authenticate")
_MOST_ADAPTER_WAITS = 3
_NO_SUCH_MODEL = re.compile(b"model_not_found|The model .* does not exist")  # ours, and vLLM's
_BUFFERED_BYTES = 64 << 10  # a longer answer passes in parts, at the client's pace
_LAST_BYTES_SECONDS = 0.05


class _BeganWithErrorError(aiohttp.ClientPayloadError):
    """A stream did, from an engine that is still there."""


class Exchange:
    """Until the client has been sent a byte, a failure just moves the request to another engine."""

    def __init__(self, request: web.Request, ticket: Ticket) -> None:
        self.body = Body()
        self.ending: OutcomeEnding = "abandoned"  # what stands if a hang-up cancels us
        self.usage: Usage | None = None  # the engine's own count, of a whole answer
        self.engine_keeps_usage = False  # the last one that was tried
        self.request = request
        self._ticket = ticket
        self._started: web.StreamResponse | None = None
        self._events: EventReader | None = None
        self._shortcut: Shortcut | None = None
        self._canary_attempt: OutcomeRecord | None = None
        self._attempts = Attempts(ticket.tenant.retries)
        self._adapter_waits = 0

    async def run(self, pool: Pool) -> web.StreamResponse:
        self._dispatcher, self._link = pool.dispatcher, pool.link
        try:
            return await self._try_engines(pool)
        finally:
            # The tuner must hear of a canary's failure, though its client never did.
            if self._canary_attempt and (self._canary_attempt.ending == "failed" or self.ending == "ok"):
                pool.outcomes.close(replace(self._canary_attempt, ending="failed"))

    async def _try_engines(self, pool: Pool) -> web.StreamResponse:
        ticket = self._ticket
        failure: web.StreamResponse | None = None
        while True:
            try:
                backend = await self._dispatcher.place(ticket)
                ticket.retries += failure is not None
                self.engine_keeps_usage = bool(backend.load)
                response = await self._try(backend)
            except RefusalError as refusal:
                return self.refused(refusal) if failure is None or ticket.is_held else self._failed(failure)
            finally:
                self._dispatcher.release(ticket)
            if self._started is not None:
                return self._started
            if await self._has_waited_for_adapter(backend, response):
                continue
            # What a canary refuses is its own fault if a stable engine takes it.
            has_second_opinion = backend.is_canary and backend not in pool.fleet.ready
            if response.status < (400 if has_second_opinion else 500):
                return self._ended(response)
            if has_second_opinion:
                self._note_canary_attempt("failed" if response.status >= 500 else "rejected")
            failure = response
            if self.body.is_gone or not self._attempts.may_go_on:
                return self._failed(failure)

    async def _has_waited_for_adapter(self, backend: Backend, response: web.StreamResponse) -> bool:
        """The engine may be replacing it, and have said so before our next probe."""
        is_missing = response.status == 404 and _NO_SUCH_MODEL.search(getattr(response, "body", b""))
        is_loading = (
            self._ticket.adapter and backend.adapters and (is_missing or _has_code(response, "model_loading"))
        )
        if not is_loading or self.body.is_gone or self._adapter_waits == _MOST_ADAPTER_WAITS:
            return False
        self._adapter_waits += 1
        self._ticket.tried.remove(backend.url)
        await asyncio.sleep(ProbeTiming.interval)
        return True

    def _note_canary_attempt(self, ending: OutcomeEnding) -> None:
        outcome = self._ticket.outcome
        self._canary_attempt = replace(
            outcome,
            id=f"{outcome.id}-canary",
            client_id=None,
            end=time.monotonic(),
            ending=ending,
            counted=False,
        )

    def refused(self, refusal: RefusalError) -> web.StreamResponse:
        self._ticket.outcome.reason = refusal.code or "invalid_request"
        return self._ended(refusal.response())

    def _failed(self, response: web.StreamResponse) -> web.StreamResponse:
        self._ticket.outcome.reason = "engine_refused" if response.status == 503 else "engine_failed"
        return self._ended(response)

    def _ended(self, response: web.StreamResponse) -> web.StreamResponse:
        if response.status < 500:
            self.ending = "ok" if response.status < 400 else "rejected"
        else:
            self.ending = "shed" if response.status == 503 else "failed"
        self._sign(response)
        return response

    async def _try(self, backend: Backend) -> web.StreamResponse:
        ticket = self._ticket
        try:
            async with backend.serving() as ticket.deadline:
                response = await self._forward(backend)
            if response.status >= 500 and not _has_code(response, NOT_READY, "model_loading"):
                self._attempts.note_failure(is_crash=False)
            return response
        except (aiohttp.ClientError, TimeoutError) as error:
            if ticket.recall:
                raise ticket.recall from None
            logger.warning("Engine %s failed a request: %s", backend.url, type(error).__name__)
            if self._has_left(error):
                backend.ready = False  # until a probe finds otherwise
            if self._started is not None:
                return await self._break_off(self._started)
            if not isinstance(error, aiohttp.ClientConnectorError | aiohttp.ConnectionTimeoutError):
                self._attempts.note_failure(is_crash=not isinstance(error, _BeganWithErrorError))
            self.usage = None  # an attempt that gave the client nothing is free
            return error_response(502, "the engine failed before it answered")
        finally:
            ticket.deadline = None

    def _has_left(self, error: Exception) -> bool:
        """A dropped connection proves less than a refused one, but is enough where requests can be held."""
        can_hold = self._dispatcher.shedder.waking is not None
        return isinstance(error, aiohttp.ClientConnectionError if can_hold else aiohttp.ClientConnectorError)

    async def _forward(self, backend: Backend) -> web.StreamResponse:
        request, ticket = self.request, self._ticket
        sends_usage = bool(backend.load and backend.load.sends_usage)
        if ticket.demand.usage_options and not sends_usage and request.path.endswith("/completions"):
            async with self._pass_on(backend, asking_for_usage(self.body.content, ticket.demand)) as reply:
                # A server that doesn't know the field is asked again.
                if reply.status not in (400, 422) or self.body.is_gone:
                    return await self._relay(reply, backend, sends_usage=False, hides_usage=True)
        async with self._pass_on(backend, self.body.content) as reply:
            return await self._relay(reply, backend, sends_usage=sends_usage, hides_usage=False)

    def _pass_on(
        self, backend: Backend, content: bytes
    ) -> AbstractAsyncContextManager[aiohttp.ClientResponse]:
        body = content if len(content) <= SMALL_BYTES else Outgoing(content, self.body)
        return self._link.forward(backend.url, self.request, body, self._ticket)

    async def _relay(
        self, reply: aiohttp.ClientResponse, backend: Backend, *, sends_usage: bool, hides_usage: bool
    ) -> web.StreamResponse:
        headers = {name: reply.headers[name] for name in _RESPONSE_HEADERS if name in reply.headers}
        if usage := Usage.parse(reply.headers.get(USAGE_HEADER, "")):
            self._ticket.prompt_tokens = usage.prompt_tokens
        self._events = None
        if reply.status == 200 and reply.content_type == "text/event-stream":
            self._events = EventReader(sends_usage=sends_usage, hides_usage=hides_usage)
            return await self._relay_events(reply, self._events, Stream(headers=headers))
        self._count(usage)
        if reply.status != 200:
            refusal = web.Response(status=reply.status, body=await reply.read(), headers=headers)
            backend.ready &= not _has_code(refusal, NOT_READY)
            return refusal
        scanner, began = UsageScanner(), time.monotonic()
        response: web.StreamResponse
        if (reply.content_length or 0) <= _BUFFERED_BYTES:
            response = web.Response(body=(body := await reply.read()), headers=headers)
            self._count(usage or scanner.scan(body))
        else:
            response = Stream(headers=headers)
            response.content_length = reply.content_length
            # The work is done, so a guess is charged if the client leaves before the usage has passed.
            self._ticket.saw_output(1, began)
            async for data in reply.content.iter_any():
                self._count(usage or scanner.scan(data))
                if not await self._send(response, data, ending="ok" if reply.content.at_eof() else None):
                    break
        if self.usage:
            self._dispatcher.observe_first_output(self._ticket, self.usage.output_tokens, began)
        return response

    async def _relay_events(
        self, reply: aiohttp.ClientResponse, reader: EventReader, response: web.StreamResponse
    ) -> web.StreamResponse:
        while not reader.ending:
            data = reply.content.read_nowait() or await self._wait_for_more(reply, reader, response)
            seen = reader.tokens
            events = reader.take(data) if data else reader.take_rest()
            if not (data or reader.ending):
                raise aiohttp.ClientPayloadError("the stream was cut short")
            if self._started is None and reader.ending == "failed" and not reader.tokens:
                raise _BeganWithErrorError
            if reader.usage:
                self._ticket.prompt_tokens = reader.usage.prompt_tokens
            if reader.tokens > seen:
                self._note_tokens(reader.tokens)
            if reader.ending:
                self._count(reader.usage)
                await _read_to_end(reply)
            if (events or reader.ending) and not await self._send(response, events, ending=reader.ending):
                break
        return response

    async def _wait_for_more(
        self, reply: aiohttp.ClientResponse, reader: EventReader, response: web.StreamResponse
    ) -> bytes:
        """Plain tokens that come meanwhile go straight to the client."""
        ticket, seen = self._ticket, reader.tokens
        try:
            with self._shortcut_if_any(reply, reader, response):
                return await reply.content.readany()
        finally:
            if reader.tokens > seen:
                ticket.saw_output(reader.tokens, time.monotonic())

    def _shortcut_if_any(
        self, reply: aiohttp.ClientResponse, reader: EventReader, response: web.StreamResponse
    ) -> AbstractContextManager[None]:
        engine, client = reply.connection and reply.connection.transport, self.request.transport
        is_chunked = all(each.headers.get("Transfer-Encoding") == "chunked" for each in (reply, response))
        if (
            engine
            and client
            and is_chunked
            and reader.tokens
            and reader.is_between_events
            and not engine.is_closing()
        ):
            self._shortcut = self._shortcut or Shortcut(engine, client, reader, self._ticket.outcome)
            return self._shortcut
        return nullcontext()

    def _note_tokens(self, tokens: int) -> None:
        ticket, outcome, now = self._ticket, self._ticket.outcome, time.monotonic()
        outcome.last_token = now
        if outcome.first_token is None:
            outcome.first_token = now
            self._dispatcher.observe_first_output(ticket, 1, now)
        ticket.saw_output(tokens, now)

    def _count(self, usage: Usage | None) -> None:
        self.usage = usage
        if usage:  # now, so that the headers of a whole answer show what is left after it
            self._ticket.charge(usage.prompt_tokens + usage.output_tokens)

    async def _send(self, response: web.StreamResponse, data: bytes, *, ending: OutcomeEnding | None) -> bool:
        if self._started is None:
            if self._ticket.recall:
                raise self._ticket.recall
            self._ticket.deadline = None  # it is too late to recall
            self._started = response
            self.body.close()
            self._sign(response)
        if ending:
            self.ending = ending  # now, because a client may hang up the moment it reads this
        return await send(self.request, response, data, is_last=ending is not None)

    async def _break_off(self, response: web.StreamResponse) -> web.StreamResponse:
        if self.ending != "abandoned":
            return response
        self._ticket.outcome.reason = "engine_failed"
        if self._events:
            await self._send(
                response, self._events.failure("the engine failed in mid-answer"), ending="failed"
            )
        elif self.request.transport:
            self.ending = "failed"
            self.request.transport.abort()
        return response

    def _sign(self, response: web.StreamResponse) -> None:
        ticket = self._ticket
        ticket.status = response.status
        response.headers.update(ticket.tenant.rate_limit_headers(time.monotonic()))


def _has_code(response: web.StreamResponse, *codes: str) -> bool:
    body = getattr(response, "body", None) if response.status == 503 else None
    return isinstance(body, bytes) and any(f'"code":"{each}"'.encode() in body for each in codes)


async def _read_to_end(reply: aiohttp.ClientResponse) -> None:
    """HTTP's own end may trail the last event, and without it the connection can't be used again."""
    if not reply.content.is_eof():
        with suppress(aiohttp.ClientError, TimeoutError):
            async with asyncio.timeout(_LAST_BYTES_SECONDS):
                await reply.content.wait_eof()
