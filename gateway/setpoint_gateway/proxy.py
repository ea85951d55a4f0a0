"""Carries one request to an engine, and its answer back as it is written."""

import asyncio
import logging
import time
from contextlib import suppress

import aiohttp
from aiohttp import web

from setpoint_gateway.client import Stream, send
from setpoint_gateway.dispatcher import Dispatcher
from setpoint_gateway.errors import RefusalError, error_body, error_response
from setpoint_gateway.fleet import Backend
from setpoint_gateway.link import NOT_READY, USAGE_COMMENT, USAGE_HEADER, Link, Usage
from setpoint_gateway.outcomes import Ending
from setpoint_gateway.ticket import Ticket

logger = logging.getLogger(__name__)

_RESPONSE_HEADERS = ("Content-Type", "Cache-Control", "Retry-After", "WWW-Authenticate")
_EVENT_END, _DONE, _ERROR = b"\n\n", b"data: [DONE]\n\n", b'data: {"error"'
_BUFFERED_BYTES = 64 << 10  # a longer answer passes in parts, at the client's pace
_LAST_BYTES_SECONDS = 0.05


class Exchange:
    """Until the client has been sent a byte, a failure just moves the request to another engine."""

    def __init__(self, request: web.Request, ticket: Ticket, dispatcher: Dispatcher, link: Link) -> None:
        self.body = b""
        self.ending: Ending = "abandoned"  # what stands if a hang-up cancels us
        self.usage: Usage | None = None  # the engine's own count, of a whole answer
        self.retries = 0
        self._request = request
        self._ticket = ticket
        self._dispatcher = dispatcher
        self._link = link
        self._started: web.StreamResponse | None = None

    async def run(self) -> web.StreamResponse:
        failure: web.StreamResponse | None = None
        while True:
            try:
                backend = await self._dispatcher.place(self._ticket)
                self.retries += failure is not None
                response = await self._try(backend)
            except RefusalError as refusal:
                return self.ended(refusal.response() if failure is None or self._ticket.is_held else failure)
            finally:
                self._dispatcher.release(self._ticket)
            if self._started is not None:
                return self._started
            if response.status < 500:
                return self.ended(response)
            failure = response

    def ended(self, response: web.StreamResponse) -> web.StreamResponse:
        if response.status < 500:
            self.ending = "ok" if response.status < 400 else "rejected"
        else:
            self.ending = "shed" if response.status == 503 else "failed"
        response.headers.update(self._own_headers())
        return response

    async def _try(self, backend: Backend) -> web.StreamResponse:
        ticket = self._ticket
        try:
            async with backend.serving() as ticket.deadline:
                return await self._forward(backend)
        except (aiohttp.ClientError, TimeoutError) as error:
            if ticket.recall:
                raise ticket.recall from None
            logger.warning("Engine %s failed a request: %s", backend.url, type(error).__name__)
            if self._has_left(error):
                backend.ready = False  # until a probe finds otherwise
            if self._started is not None:
                return await self._break_off(self._started)
            self.usage = None  # an attempt that gave the client nothing is free
            return error_response(502, "the engine failed before it answered")
        finally:
            ticket.deadline = None

    def _has_left(self, error: Exception) -> bool:
        """A dropped connection proves less than a refused one, but is enough where requests can be held."""
        can_hold = self._dispatcher.shedder.waking is not None
        return isinstance(error, aiohttp.ClientConnectionError if can_hold else aiohttp.ClientConnectorError)

    async def _forward(self, backend: Backend) -> web.StreamResponse:
        async with self._link.forward(backend.url, self._request, self.body, self._ticket) as reply:
            headers = {name: reply.headers[name] for name in _RESPONSE_HEADERS if name in reply.headers}
            if usage := Usage.parse(reply.headers.get(USAGE_HEADER, "")):
                self._ticket.prompt_tokens = usage.prompt_tokens
            if reply.content_type == "text/event-stream":
                return await self._relay_events(reply, backend, Stream(headers=headers))
            self._count(usage)
            if reply.status != 200 or (reply.content_length or 0) <= _BUFFERED_BYTES:
                body = await reply.read()
                if reply.status == 503 and NOT_READY in body:
                    backend.ready = False
                return web.Response(status=reply.status, body=body, headers=headers)
            response = Stream(headers=headers)
            response.content_length = reply.content_length
            async for data in reply.content.iter_any():
                if not await self._send(response, data, ending="ok" if reply.content.at_eof() else None):
                    break
            return response

    async def _relay_events(
        self, reply: aiohttp.ClientResponse, backend: Backend, response: web.StreamResponse
    ) -> web.StreamResponse:
        """Passes on whole events only, so that an error can always follow as an event of its own."""
        ticket, outcome, pending, tokens = self._ticket, self._ticket.outcome, b"", 0
        async for data in reply.content.iter_any():
            events, separator, pending = (pending + data).rpartition(_EVENT_END)
            events += separator
            if USAGE_COMMENT in events:
                events = self._take_usage(events)
            if not events:
                continue
            ending = _ending_of(events) if events.endswith(_DONE) or _ERROR in events else None
            if self._started is None and ending == "failed" and events.startswith(_ERROR):
                raise aiohttp.ClientPayloadError("the stream began with an error")
            outcome.last_token = time.monotonic()
            if outcome.first_token is None:
                outcome.first_token = outcome.last_token
                backend.saw_first_token(ticket)
            tokens += events.count(_EVENT_END) - (ending is not None)
            ticket.saw_output(tokens, outcome.last_token)
            if ending:
                await _read_to_end(reply)
            if not await self._send(response, events, ending=ending) or ending:
                return response
        raise aiohttp.ClientPayloadError("the stream was cut short")

    def _take_usage(self, events: bytes) -> bytes:
        # A token's text can't pass for the comment, because JSON escapes line ends.
        before, found, rest = (b"\n" + events).partition(b"\n" + USAGE_COMMENT)
        if not found:
            return events
        counts, _, after = rest.partition(_EVENT_END)
        self._count(Usage.parse(counts.decode("latin-1")))
        return (before + b"\n")[1:] + after

    def _count(self, usage: Usage | None) -> None:
        self.usage = usage
        if usage:  # now, so that the headers of a whole answer show what is left after it
            self._ticket.charge(usage.prompt_tokens + usage.output_tokens)

    async def _send(self, response: web.StreamResponse, data: bytes, *, ending: Ending | None) -> bool:
        if self._started is None:
            if self._ticket.recall:
                raise self._ticket.recall
            self._ticket.deadline = None  # it is too late to recall
            self._started, self.body = response, b""
            response.headers.update(self._own_headers())
        if ending:
            self.ending = ending  # now, because a client may hang up the moment it reads this
        return await send(self._request, response, data, is_last=ending is not None)

    async def _break_off(self, response: web.StreamResponse) -> web.StreamResponse:
        if self.ending != "abandoned":
            return response
        if response.content_length is None:
            event = b"data: %b\n\n" % error_body(502, "the engine failed in mid-answer")
            await self._send(response, event, ending="failed")
        elif self._request.transport:
            self.ending = "failed"
            self._request.transport.abort()
        return response

    def _own_headers(self) -> dict[str, str]:
        ticket = self._ticket
        return {"X-Request-Id": ticket.outcome.id} | ticket.tenant.rate_limit_headers(time.monotonic())


async def _read_to_end(reply: aiohttp.ClientResponse) -> None:
    """HTTP's own end may trail the last event, and without it the connection can't be used again."""
    if not reply.content.is_eof():
        with suppress(aiohttp.ClientError, TimeoutError):
            async with asyncio.timeout(_LAST_BYTES_SECONDS):
                await reply.content.wait_eof()


def _ending_of(events: bytes) -> Ending | None:
    last = events[: -len(_EVENT_END)].rpartition(_EVENT_END)[2] + _EVENT_END
    if last.startswith(_ERROR):
        return "failed" if b'"server_error"' in last else "rejected"
    return "ok" if last == _DONE else None
