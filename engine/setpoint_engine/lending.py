"""Lends an engine to a probe, and takes it back for the first user. Only the standard library, for vLLM."""

import asyncio
import json
import math
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, field
from typing import Any

from setpoint_engine.core.errors import RequestError
from setpoint_engine.core.lease import Lease
from setpoint_engine.core.wire import A_USER_CAME, REQUEST_ID_HEADER, LoanTerms, is_probe
from setpoint_engine.tracing import App, Message, Receive, Send

SetKnobs = Callable[[dict[str, float], Lease], Awaitable[None]]
_LONGEST_LOAN_SECONDS = 60
_CLEARING_SECONDS = 0.05  # the most that a user's request waits for the probe's to be dropped


class LoanEndedError(Exception):
    """The message says why."""


@dataclass
class _Loan:
    terms: LoanTerms
    expiry: asyncio.TimerHandle | None = None
    end: asyncio.Future[str] = field(default_factory=asyncio.Future)  # its result is the cause
    requests: set[asyncio.Future[None]] = field(default_factory=set)  # each is done once it has left


class Lender:
    def __init__(self, set_knobs: SetKnobs) -> None:
        self._set_knobs = set_knobs
        self._loan: _Loan | None = None  # the latest, which may have ended
        self._users = 0

    @property
    def crowd(self) -> float | None:
        return self._loan.terms.crowd if self._loan and not self._loan.end.done() else None

    async def lend(self, terms: LoanTerms) -> dict[str, int]:
        """Says how many users' requests are open. Knobs go back by their own lease."""
        if not (self._loan and self._loan.terms.name == terms.name):
            self._end("another probe began")
            self._loan = _Loan(terms)
        if terms.knobs and self._users:
            self._end(A_USER_CAME)
        if (loan := self._loan).end.done():
            raise LoanEndedError(loan.end.result())
        if loan.expiry:
            loan.expiry.cancel()
        loan.terms = terms
        loan.expiry = asyncio.get_running_loop().call_later(terms.seconds, self._end, "its lease ran out")
        if terms.knobs:
            await self._set_knobs(terms.knobs, Lease(terms.name, terms.seconds))
        return {"users": self._users}

    @asynccontextmanager
    async def serving_a_user(self) -> AsyncIterator[None]:
        self._users += 1
        try:
            if (loan := self._loan) and loan.terms.knobs and not loan.end.done():
                self._end(A_USER_CAME)
                await self._set_knobs({}, Lease(loan.terms.name, 0))
            if loan and loan.requests:
                await asyncio.wait(set(loan.requests), timeout=_CLEARING_SECONDS)
            yield
        finally:
            self._users -= 1

    @asynccontextmanager
    async def serving_a_probe(self, request_id: str) -> AsyncIterator[asyncio.Future[str]]:
        """The request must be dropped once the future is done."""
        loan = self._loan
        if not (loan and loan.terms.knobs and request_id.startswith(f"{loan.terms.name}/")):
            raise LoanEndedError("the engine isn't lent to that probe")
        if loan.end.done():
            raise LoanEndedError(loan.end.result())
        loan.requests.add(has_left := asyncio.Future[None]())
        try:
            yield loan.end
        finally:
            loan.requests.remove(has_left)
            has_left.set_result(None)

    def _end(self, why: str) -> None:
        if (loan := self._loan) and not loan.end.done():
            loan.end.set_result(why)
            if loan.expiry:
                loan.expiry.cancel()


def terms_in(body: Any) -> LoanTerms:
    with suppress(TypeError):
        terms = LoanTerms(**body)
        is_timed = 0 <= terms.seconds <= _LONGEST_LOAN_SECONDS and 0 <= terms.crowd < math.inf
        if is_probe(str(terms.name)) and is_timed and isinstance(terms.knobs, dict | None):
            return terms
    raise RequestError("the body must have a probe's name, seconds and crowd, and may have knobs")


def lendable(app: App, lender: Lender) -> App:
    """An engine's ASGI app. A probe's request is dropped as if its client had hung up."""

    async def call(scope: Message, receive: Receive, send: Send) -> None:
        if scope.get("method") != "POST" and scope["type"] != "websocket":
            return await app(scope, receive, send)
        request_id = dict(scope["headers"]).get(REQUEST_ID_HEADER.encode(), b"").decode("latin-1")
        if not is_probe(request_id):
            async with lender.serving_a_user():
                return await app(scope, receive, send)
        try:
            async with lender.serving_a_probe(request_id) as end:
                await app(
                    scope, lambda: _receive_until(end, receive), lambda each: _send_until(end, send, each)
                )
            if end.done():
                raise LoanEndedError(end.result())
        except LoanEndedError as error:
            await _refuse(send, str(error))

    return call


async def _receive_until(end: asyncio.Future[str], receive: Receive) -> Message:
    receiving: asyncio.Future[Any] = asyncio.ensure_future(receive())
    try:
        await asyncio.wait([receiving, end], return_when=asyncio.FIRST_COMPLETED)
        return {"type": "http.disconnect"} if end.done() else receiving.result()
    finally:
        receiving.cancel()


async def _send_until(end: asyncio.Future[str], send: Send, message: Message) -> None:
    if not end.done():
        await send(message)


async def _refuse(send: Send, why: str) -> None:
    body = json.dumps({"error": {"message": why, "type": "invalid_request_error"}}).encode()
    with suppress(RuntimeError):  # its answer had just been sent
        await send(
            {
                "type": "http.response.start",
                "status": 409,
                "headers": [(b"content-type", b"application/json")],
            }
        )
        await send({"type": "http.response.body", "body": body})
