"""Sends a job's answer, streamed or whole, and stops the job if the client hangs up."""

import asyncio
import time
import uuid

from fastapi import Response
from pydantic_core import to_json
from starlette.types import Receive, Scope, Send

from setpoint_engine.core.wire import USAGE_COMMENT, USAGE_HEADER, Usage
from setpoint_engine.server.caller import Caller
from setpoint_engine.server.choices import ChoiceWriter, Json
from setpoint_engine.server.engine import Engine
from setpoint_engine.server.errors import ApiError
from setpoint_engine.server.generation import Delta
from setpoint_engine.server.job import Job
from setpoint_engine.server.protocol import GenerationBody

_STREAM_HEADERS = [(b"content-type", b"text/event-stream; charset=utf-8"), (b"cache-control", b"no-cache")]


class Answer(Response):
    def __init__(
        self, engine: Engine, job: Job, body: GenerationBody, writer: ChoiceWriter, caller: Caller
    ) -> None:
        super().__init__()
        self._engine = engine
        self._job = job
        self._body = body
        self._writer = writer
        self._caller = caller
        self._output_tokens = 0
        self._envelope = {
            "id": f"{writer.id_prefix}-{uuid.uuid4().hex}",
            "object": writer.kind,
            "created": int(time.time()),
            "model": body.model or engine.settings.names[0],
        }

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self._engine.submit(self._job)
        # Listening is the only way to notice a hang-up while a request is queued or unstreamed.
        listener = asyncio.create_task(self._cancel_on_disconnect(receive))
        try:
            if self._body.stream:
                await self._stream(send)
            else:
                body = await self._whole()
                response = Response(body, media_type="application/json")
                response.raw_headers += self._usage_headers()
                await response(scope, receive, send)
        finally:
            listener.cancel()
            self._cancel()

    async def _cancel_on_disconnect(self, receive: Receive) -> None:
        while (await receive())["type"] != "http.disconnect":
            pass
        self._cancel()

    def _cancel(self) -> None:
        self._engine.cancel(self._job, ApiError(499, "the client hung up"))

    async def _whole(self) -> bytes:
        choices: list[list[Delta]] = [[] for _ in self._job.generations]
        async for delta in self._job:
            choices[self._job.choice_of[delta.request_id]].append(delta)
            self._output_tokens += 1

        def serialise() -> bytes:
            written = [self._writer.write(index, deltas) for index, deltas in enumerate(choices)]
            return to_json(self._envelope | {"choices": written, "usage": self._usage()})

        # Thousands of tokens with log probabilities would hold up the probes.
        return await asyncio.to_thread(serialise)

    async def _stream(self, send: Send) -> None:
        async def event(data: bytes, *, more: bool = True) -> None:
            body = b"data: %b\n\n" % data
            if not more and self._caller.is_gateway:
                body = USAGE_COMMENT + f"{self._counts()}\n\n".encode() + body  # which it takes out
            await send({"type": "http.response.body", "body": body, "more_body": more})

        # An echoed prompt's log probabilities are thousands of entries in one event.
        is_large = self._job.families[0][0].sampler.params.scores_prompt
        headers = _STREAM_HEADERS + self._usage_headers()
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        try:
            async for delta in self._job:
                self._output_tokens += 1
                await event(await asyncio.to_thread(self._chunk, delta) if is_large else self._chunk(delta))
        except ApiError as error:
            # No [DONE] follows, so that no client takes this for a whole answer.
            await event(to_json(error.body()), more=False)
            return
        if self._body.stream_options.include_usage:
            await event(to_json(self._envelope | {"choices": [], "usage": self._usage()}))
        await event(b"[DONE]", more=False)

    def _chunk(self, delta: Delta) -> bytes:
        options = self._body.stream_options
        chunk: Json = {"choices": [self._writer.write(self._job.choice_of[delta.request_id], [delta])]}
        if options.include_usage:
            chunk["usage"] = self._usage() if options.continuous_usage_stats else None
        return to_json(self._envelope | chunk)

    def _usage_headers(self) -> list[tuple[bytes, bytes]]:
        """So that a gateway can charge for an answer without parsing it."""
        return [(USAGE_HEADER.encode(), str(self._counts()).encode())] if self._caller.is_gateway else []

    def _counts(self) -> Usage:
        prompts = [family[0].request for family in self._job.families]
        return Usage(
            sum(request.prompt_length for request in prompts),
            sum(request.cached_tokens or 0 for request in prompts),
            self._output_tokens if self._writer.counts_output else 0,
        )

    def _usage(self) -> Json:
        counts = self._counts()
        return {
            "prompt_tokens": counts.prompt_tokens,
            "completion_tokens": counts.output_tokens,
            "total_tokens": counts.prompt_tokens + counts.output_tokens,
            "prompt_tokens_details": {"cached_tokens": counts.cached_tokens},
        }
