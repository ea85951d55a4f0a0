"""Sends a job's answer, streamed or whole. All but small parts of it are written by the workers."""

import asyncio
import time
import uuid
from collections.abc import Iterator

from pydantic_core import to_json
from starlette.requests import ClientDisconnect
from starlette.types import Send

from setpoint_engine.core.wire import USAGE_COMMENT, USAGE_HEADER
from setpoint_engine.server.choices import ChoiceWriter, Json
from setpoint_engine.server.engine import Engine
from setpoint_engine.server.errors import ApiError
from setpoint_engine.server.generation import Delta
from setpoint_engine.server.job import Job
from setpoint_engine.server.json_pieces import Lazy, pieces
from setpoint_engine.server.protocol import GenerationBody
from setpoint_engine.server.transcript import Transcript
from setpoint_engine.server.visits import Visit
from setpoint_engine.server.workers import Work

_STREAM_HEADERS = [(b"content-type", b"text/event-stream; charset=utf-8"), (b"cache-control", b"no-cache")]
_INLINE_ENTRIES = 128  # tokens and their alternatives
_PART_BYTES, _KEPT_BYTES = 64 << 10, 1 << 20
UNREAD_SECONDS = 60


class Answer:
    def __init__(
        self, engine: Engine, visit: Visit, job: Job, body: GenerationBody, writer: ChoiceWriter, send: Send
    ) -> None:
        self._workers = engine.workers
        self._visit = visit
        self._job = job
        self._body = body
        self._writer = writer
        self._send = send
        self._output_tokens = 0
        self._envelope = {
            "id": f"{writer.id_prefix}-{uuid.uuid4().hex}",
            "object": writer.kind,
            "created": int(time.time()),
            "model": body.model or engine.settings.names[0],
        }

    async def send(self) -> None:
        await (self._stream() if self._body.stream else self._whole())

    async def _whole(self) -> None:
        transcripts = await self._job.take(whole=True)
        self._output_tokens = sum(map(len, transcripts.values()))

        def written() -> Iterator[bytes]:
            self._writer.rewind()
            ordered = sorted(transcripts.items())
            choices = (self._writer.write(index, each, each.text, each.last) for index, each in ordered)
            return pieces(self._envelope | {"choices": Lazy(choices), "usage": self._usage()})

        if self._is_small(transcripts):
            body = b"".join(written())
            length = len(body)
        else:
            # One that is too large to keep is written twice, since a proxy would hold all of it for a length.
            body, length = await self._workers.run(self._visit.caller, _measure(written()))
        await self._start([(b"content-type", b"application/json"), (b"content-length", b"%d" % length)])
        if not body:
            await self._write_in_parts(written())
        await self._write(body, more=False)

    async def _stream(self) -> None:
        await self._start(_STREAM_HEADERS)
        try:
            while not self._job.is_read:
                if self._is_small(transcripts := await self._job.take()):
                    chunks = (
                        self._chunk(index, delta) for index, each in transcripts.items() for delta in each
                    )
                    await self._write(b"".join(_event(to_json(chunk)) for chunk in chunks))
                else:
                    await self._write_in_parts(self._events(transcripts))
        except ApiError as error:
            # No [DONE] follows, so that no client takes this for a whole answer.
            await self._end_stream(to_json(error.body()))
            return
        if self._body.stream_options.include_usage:
            await self._write(_event(to_json(self._envelope | {"choices": [], "usage": self._usage()})))
        await self._end_stream(b"[DONE]")

    def _is_small(self, transcripts: dict[int, Transcript]) -> bool:
        tokens = sum(len(each) + self._writer.echoed_tokens(index) for index, each in transcripts.items())
        return tokens * (1 + (self._job.params.logprobs or 0)) <= _INLINE_ENTRIES

    def _events(self, transcripts: dict[int, Transcript]) -> Iterator[bytes]:
        for index, transcript in transcripts.items():
            for delta in transcript:
                chunk = self._chunk(index, delta)
                yield b"data: "
                yield from pieces(chunk | {"choices": Lazy(iter(chunk["choices"]))})
                yield b"\n\n"

    def _chunk(self, index: int, delta: Delta) -> Json:
        self._output_tokens += 1
        options = self._body.stream_options
        chunk: Json = {"choices": [self._writer.write(index, [delta], delta.text, delta)]}
        if options.include_usage:
            chunk["usage"] = self._usage() if options.continuous_usage_stats else None
        return self._envelope | chunk

    def _usage(self) -> Json:
        prompt_tokens, cached_tokens = self._job.prompt_tokens, self._job.cached_tokens
        output_tokens = self._output_tokens * self._job.counts_output
        return {
            "prompt_tokens": prompt_tokens,
            "completion_tokens": output_tokens,
            "total_tokens": prompt_tokens + output_tokens,
            "prompt_tokens_details": {"cached_tokens": cached_tokens},
        }

    async def _start(self, headers: list[tuple[bytes, bytes]]) -> None:
        if self._visit.caller.is_gateway:  # so that it can charge for an answer without parsing it
            headers = [*headers, (USAGE_HEADER.encode(), str(self._visit.bill(whole_prompt=True)).encode())]
        await self._send({"type": "http.response.start", "status": 200, "headers": headers})

    async def _end_stream(self, data: bytes) -> None:
        comment = USAGE_COMMENT + f"{self._visit.bill()}\n\n".encode()  # which a gateway takes out
        await self._write(comment * self._visit.caller.is_gateway + _event(data), more=False)

    async def _write_in_parts(self, source: Iterator[bytes]) -> None:
        while part := await self._workers.run(self._visit.caller, _next_part(source)):
            await self._write(part)

    async def _write(self, body: bytes, *, more: bool = True) -> None:
        try:
            # Others may be waiting for the memory that it claimed.
            async with asyncio.timeout(UNREAD_SECONDS if self._visit.claimed_bytes else None):
                await self._send({"type": "http.response.body", "body": body, "more_body": more})
        except TimeoutError:
            raise ClientDisconnect from None


def _event(data: bytes) -> bytes:
    return b"data: %b\n\n" % data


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
