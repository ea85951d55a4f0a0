"""Carries one request to an engine, and its answer back as it is written."""

import asyncio
import logging
import time

import aiohttp
from aiohttp import web

from setpoint_gateway.errors import error_body, error_response
from setpoint_gateway.fleet import Backend, Fleet
from setpoint_gateway.outcomes import Ending, Outcome

logger = logging.getLogger(__name__)

BODY_SECONDS = 30
_REQUEST_HEADERS = ("Content-Type", "Accept", "Authorization")
_RESPONSE_HEADERS = ("Content-Type", "Cache-Control", "Retry-After", "WWW-Authenticate")
_EVENT_END, _DONE = b"\n\n", b"data: [DONE]\n\n"


class Exchange:
    """Until the client has been sent a byte, a failure just moves the request to another engine."""

    def __init__(
        self, request: web.Request, outcome: Outcome, fleet: Fleet, session: aiohttp.ClientSession
    ) -> None:
        self.ending: Ending = "abandoned"  # what stands if a hang-up cancels us
        self._request = request
        self._outcome = outcome
        self._fleet = fleet
        self._session = session
        self._stream: web.StreamResponse | None = None

    async def run(self) -> web.StreamResponse:
        try:
            async with asyncio.timeout(BODY_SECONDS):
                body = await self._request.read()
        except web.HTTPRequestEntityTooLarge:
            return self._ended(
                error_response(413, f"the body must be at most {self._request.client_max_size >> 20} MiB")
            )
        except TimeoutError:
            return self._ended(error_response(408, f"the body must arrive whole within {BODY_SECONDS} s"))

        response: web.StreamResponse = error_response(503, "no engine is ready")
        tried: list[Backend] = []
        while backend := self._fleet.least_loaded(excluding=tried):
            tried.append(backend)
            try:
                async with backend.serving():
                    response = await self._forward(backend, body)
            except (aiohttp.ClientError, TimeoutError) as error:
                logger.warning("Engine %s failed a request: %s", backend.url, type(error).__name__)
                if self._stream:
                    return await self._break_stream(self._stream)
                response = error_response(502, "the engine failed before it answered")
            if self._stream:
                return self._stream
            if response.status < 500:
                break
        return self._ended(response)

    async def _forward(self, backend: Backend, body: bytes) -> web.StreamResponse:
        request, outcome = self._request, self._outcome
        outcome.engine, outcome.dispatch = backend.url, time.monotonic()
        headers = {name: request.headers[name] for name in _REQUEST_HEADERS if name in request.headers}
        async with self._session.request(
            request.method,
            backend.url + request.rel_url.raw_path,
            data=body,
            headers=headers | {"X-Request-Id": outcome.id},
        ) as reply:
            headers = {name: reply.headers[name] for name in _RESPONSE_HEADERS if name in reply.headers}
            headers["X-Request-Id"] = outcome.id
            if reply.content_type != "text/event-stream":
                return web.Response(status=reply.status, body=await reply.read(), headers=headers)
            return await self._relay(reply, web.StreamResponse(headers=headers))

    async def _relay(self, reply: aiohttp.ClientResponse, response: web.StreamResponse) -> web.StreamResponse:
        """Passes on whole events only, so that an error can always follow as an event of its own."""
        outcome, pending, last = self._outcome, b"", b""
        async for data in reply.content.iter_any():
            events, separator, pending = (pending + data).rpartition(_EVENT_END)
            if not separator:
                continue
            outcome.last_token = time.monotonic()
            outcome.first_token = outcome.first_token or outcome.last_token
            last = events.rpartition(_EVENT_END)[2] + separator
            self._stream = response
            if last == _DONE:
                self.ending = "ok"  # now, because a client may hang up the moment it reads this
            if not await self._send(response, events + separator):
                return response
        if last.startswith(b'data: {"error"'):
            self.ending = "failed" if b'"server_error"' in last else "rejected"
        elif last != _DONE:
            raise aiohttp.ClientPayloadError("the stream was cut short")
        return response

    async def _send(self, response: web.StreamResponse, data: bytes) -> bool:
        try:
            await response.prepare(self._request)
            await response.write(data)
        except ConnectionError:
            return False
        return True

    async def _break_stream(self, response: web.StreamResponse) -> web.StreamResponse:
        if self.ending != "ok":
            self.ending = "failed"
            await self._send(response, b"data: %b\n\n" % error_body(502, "the engine failed in mid-answer"))
        return response

    def _ended(self, response: web.StreamResponse) -> web.StreamResponse:
        if response.status < 500:
            self.ending = "ok" if response.status < 400 else "rejected"
        else:
            self.ending = "shed" if response.status == 503 else "failed"
        return response
