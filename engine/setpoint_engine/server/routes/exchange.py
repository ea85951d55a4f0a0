"""Carries one request from its first byte to its last, and stops all work for it if the client hangs up."""

import asyncio
import traceback
from collections.abc import Awaitable, Callable, Coroutine
from contextlib import suppress
from typing import Generic, TypeVar

from fastapi import Request, Response
from starlette.requests import ClientDisconnect
from starlette.types import Receive, Scope, Send

from setpoint_engine.core.errors import RequestError
from setpoint_engine.core.wire import REQUEST_ID_HEADER, USAGE_HEADER
from setpoint_engine.server.bodies.base import ModelBody
from setpoint_engine.server.bodies.parsing import parse
from setpoint_engine.server.engine import Engine
from setpoint_engine.server.errors import ApiError, respond_to_error
from setpoint_engine.server.routes.receiving import declared_length, read_body
from setpoint_engine.server.sharing.caller import Caller
from setpoint_engine.server.sharing.visits import SMALL_CLAIM_BYTES, Visit

B = TypeVar("B", bound=ModelBody)
_PARSED_BYTES_PER_BYTE = 10
_INLINE_BODY_BYTES = 4 << 10
_SMALL_BODY_BYTES = SMALL_CLAIM_BYTES // _PARSED_BYTES_PER_BYTE
# Receiving is the event loop's work, even for a body that is refused unread, so it is charged by size.
_RECEIVED_BYTES_PER_SECOND, _MOST_CHARGED_BYTES = 100 << 20, 32 << 20


class Exchange(Response, Generic[B]):
    def __init__(
        self,
        engine: Engine,
        kind: type[B],
        answer: Callable[[Visit, B, Send], Awaitable[None]],
        *,
        needs_steps: bool,
    ) -> None:
        super().__init__()
        self._engine = engine
        self._kind = kind
        self._answer = answer
        self._needs_steps = needs_steps

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request = Request(scope, receive)
        caller, trace_id = Caller.of(request.headers), request.headers.get(REQUEST_ID_HEADER, "")[:64]
        length = min(int(request.headers.get("content-length", 0)), _MOST_CHARGED_BYTES)
        with self._engine.visits.open(caller, trace_id) as visit, suppress(ClientDisconnect):
            try:
                if self._needs_steps:  # before any work is spent on a request that would be refused
                    self._engine.check_room(caller, 1)
                if length > _SMALL_BODY_BYTES:
                    await self._engine.workers.rest(caller)
                await _until_hang_up(self._serve(visit, await self._read(visit, request), send), receive)
            except (ApiError, RequestError) as error:
                response = await respond_to_error(request, error)
                _forget_frames(error)
                if caller.is_gateway and response.status_code < 500 and any(visit.bill()):
                    response.headers[USAGE_HEADER] = str(visit.bill())
                await response(scope, receive, send)
            finally:
                self._engine.workers.charge(caller, length / _RECEIVED_BYTES_PER_SECOND)
                if visit.job:
                    self._engine.cancel(visit.job, ApiError(499, "the client hung up"))

    async def _read(self, visit: Visit, request: Request) -> bytearray:
        async def make_room() -> None:
            await visit.claim(self._engine.visits.bodies, declared_length(request) * _PARSED_BYTES_PER_BYTE)

        return await read_body(request, _SMALL_BODY_BYTES, make_room)

    async def _serve(self, visit: Visit, data: bytearray, send: Send) -> None:
        def parsed() -> B:
            visit.body_bytes = len(data)
            return parse(self._kind, data)

        is_small = len(data) <= _INLINE_BODY_BYTES
        body = parsed() if is_small else await self._engine.workers.call(visit.caller, parsed)
        data.clear()
        body.model = body.model or None
        self._engine.adapter_named(body.model)  # before any work is spent on it
        await self._answer(visit, body, send)


async def _until_hang_up(work: Coroutine[None, None, None], receive: Receive) -> None:
    """Listening is the only way to notice a hang-up while a request is queued or unstreamed."""

    async def listen() -> None:
        while (await receive())["type"] != "http.disconnect":
            pass
        hang_up.reschedule(0)

    try:
        async with asyncio.timeout(None) as hang_up:
            listener = asyncio.create_task(listen())
            try:
                await work
            finally:
                listener.cancel()
    except TimeoutError:
        if not hang_up.expired():
            raise


def _forget_frames(error: BaseException | None) -> None:
    """They hold the parsed body, in a cycle that would wait for Python's next full collection."""
    while error:
        traceback.clear_frames(error.__traceback__)
        error = error.__context__
