"""Sends a job's answer, streamed or whole. All but small parts of it are written by the workers."""

import asyncio
from collections.abc import Iterable, Iterator
from typing import Protocol

from starlette.requests import ClientDisconnect
from starlette.types import Send

from setpoint_engine.core.wire import USAGE_COMMENT, USAGE_HEADER
from setpoint_engine.server.errors import ApiError
from setpoint_engine.server.generation import Delta
from setpoint_engine.server.jobs.job import Job
from setpoint_engine.server.jobs.transcript import Transcript
from setpoint_engine.server.sharing.visits import Visit
from setpoint_engine.server.sharing.workers import Work, Workers

_STREAM_HEADERS = [(b"content-type", b"text/event-stream; charset=utf-8"), (b"cache-control", b"no-cache")]
_INLINE_ENTRIES = 128  # tokens and their alternatives
_PART_BYTES, _KEPT_BYTES = 64 << 10, 1 << 20
UNREAD_SECONDS = 60


class Writer(Protocol):
    """One API's spelling of a job's deltas."""

    def whole(self, transcripts: dict[int, Transcript]) -> Iterator[bytes]:
        """It may be asked twice, and must come to the same length."""

    def events(self, index: int, delta: Delta, *, in_pieces: bool) -> Iterable[bytes]: ...

    def last_events(self, error: ApiError | None) -> tuple[bytes, bytes]:
        """Those that follow the deltas, and apart from them the one that ends the stream."""

    def echoed_tokens(self, index: int) -> int:
        """How many the next part of that choice has beside its deltas."""


class Answer:
    def __init__(self, workers: Workers, visit: Visit, job: Job, writer: Writer, send: Send) -> None:
        self._workers = workers
        self._visit = visit
        self._job = job
        self._writer = writer
        self._send = send

    async def send_whole(self) -> None:
        transcripts = await self._job.take(whole=True)
        if self._is_small(transcripts):
            body = b"".join(self._writer.whole(transcripts))
            length = len(body)
        else:
            # One that is too large to keep is written twice, since a proxy would hold all of it for a length.
            body, length = await self._workers.run(
                self._visit.caller, _measure(self._writer.whole(transcripts))
            )
        await self._start([(b"content-type", b"application/json"), (b"content-length", b"%d" % length)])
        if not body:
            await self._write_in_parts(self._writer.whole(transcripts))
        await self._write(body, more=False)

    async def stream(self) -> None:
        await self._start(_STREAM_HEADERS)
        failure = None
        try:
            while not self._job.is_read:
                if self._is_small(transcripts := await self._job.take()):
                    await self._write(b"".join(self._events(transcripts, in_pieces=False)))
                else:
                    await self._write_in_parts(self._events(transcripts, in_pieces=True))
        except ApiError as error:
            failure = error
        closing, last = self._writer.last_events(failure)
        comment = USAGE_COMMENT + f"{self._visit.bill()}\n\n".encode()  # which a gateway takes out
        await self._write(closing + comment * self._visit.caller.is_gateway + last, more=False)

    def _is_small(self, transcripts: dict[int, Transcript]) -> bool:
        tokens = sum(len(each) + self._writer.echoed_tokens(index) for index, each in transcripts.items())
        return tokens * (1 + (self._job.params.logprobs or 0)) <= _INLINE_ENTRIES

    def _events(self, transcripts: dict[int, Transcript], *, in_pieces: bool) -> Iterator[bytes]:
        for index, transcript in transcripts.items():
            for delta in transcript:
                yield from self._writer.events(index, delta, in_pieces=in_pieces)

    async def _start(self, headers: list[tuple[bytes, bytes]]) -> None:
        if self._visit.caller.is_gateway:  # so that it can charge for an answer without parsing it
            headers = [*headers, (USAGE_HEADER.encode(), str(self._visit.bill(whole_prompt=True)).encode())]
        await self._send({"type": "http.response.start", "status": 200, "headers": headers})

    async def _write_in_parts(self, source: Iterator[bytes]) -> None:
        while part := await self._workers.run(self._visit.caller, _next_part(source)):
            await self._write(part)

    async def _write(self, body: bytes, *, more: bool = True) -> None:
        sending = self._send({"type": "http.response.body", "body": body, "more_body": more})
        if not self._visit.claimed_bytes:
            return await sending
        try:
            async with asyncio.timeout(UNREAD_SECONDS):  # others may be waiting for the memory
                return await sending
        except TimeoutError:
            raise ClientDisconnect from None


def _next_part(source: Iterator[bytes]) -> Work[bytes]:
    part = bytearray()
    for piece in source:
        part += piece
        if len(part) >= _PART_BYTES:
            break
        yield
    return bytes(part)


def _measure(source: Iterator[bytes]) -> Work[tuple[bytes, int]]:
    """The whole, unless it is too large to keep, and its length."""
    kept, length = bytearray(), 0
    for piece in source:
        if (length := length + len(piece)) <= _KEPT_BYTES:
            kept += piece
        yield
    return bytes(kept) if length <= _KEPT_BYTES else b"", length
