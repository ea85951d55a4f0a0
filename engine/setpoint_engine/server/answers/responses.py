"""Writes deltas as a Response: its output items, and the typed events that build them."""

import time
import uuid
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, Literal

from pydantic_core import to_json

from setpoint_engine.core.wire import TOKEN_COMMENT
from setpoint_engine.server.bodies.chat import ChatBody
from setpoint_engine.server.chat.dialect import Dialect
from setpoint_engine.server.chat.history import new_call_id
from setpoint_engine.server.errors import ApiError
from setpoint_engine.server.generation import Delta
from setpoint_engine.server.jobs.job import Job
from setpoint_engine.server.jobs.transcript import Transcript

Json = dict[str, Any]
Kind = Literal["reasoning", "message", "function_call"]

# For each kind of item: how its ids begin, what its events call its content, and that content's field.
_SPELLINGS = {
    "reasoning": ("rs", "reasoning_text", "text"),
    "message": ("msg", "output_text", "text"),
    "function_call": ("fc", "function_call_arguments", "arguments"),
}
_ECHO_BYTES_PER_TOKEN = 4 << 10  # it is only copied


@dataclass
class _Item:
    kind: Kind
    call: Json = field(default_factory=dict)  # a function call's name and call_id
    status: str = "in_progress"
    content: bytearray = field(default_factory=bytearray)

    def __post_init__(self) -> None:
        prefix, self.content_type, self.content_field = _SPELLINGS[self.kind]
        self.id = f"{prefix}_{uuid.uuid4().hex}"

    def part(self) -> Json:
        extras: Json = {"annotations": [], "logprobs": []} if self.kind == "message" else {}
        return {"type": self.content_type, "text": self.content.decode(), **extras}

    def written(self) -> Json:
        item: Json = {"id": self.id, "type": self.kind, "status": self.status}
        if self.kind == "function_call":
            return item | self.call | {"arguments": self.content.decode()}
        item["content"] = [] if self.status == "in_progress" else [self.part()]
        return {**item, "role": "assistant"} if self.kind == "message" else {**item, "summary": []}


class ResponseWriter:
    def __init__(self, body: ChatBody, job: Job, model: str, dialect: Dialect, echo: bytes) -> None:
        """`echo` is the JSON of what a response repeats of its request."""
        self._body = body
        self._job = job
        self._dialect = dialect
        self._echo = echo
        self._envelope: Json = {
            "id": f"resp_{uuid.uuid4().hex}",
            "object": "response",
            "created_at": int(time.time()),
            "model": model,
        }
        self._items: list[_Item] = []
        self._status = "in_progress"
        self._events = self._output_tokens = 0

    def whole(self, transcripts: dict[int, Transcript]) -> Iterator[bytes]:
        """What the stream would have ended with."""
        self._items, self._output_tokens = [], len(transcripts[0])
        for _ in self._add(transcripts[0].joined()):
            yield b""
        yield self._response()

    def events(self, index: int, delta: Delta, *, in_pieces: bool) -> Iterator[bytes]:
        # Not before the first token: until a client has been sent something, a gateway can move its request.
        if not self._events:
            yield self._with_response("created")
            yield self._with_response("in_progress")
        self._output_tokens += 1
        is_shown = False
        for kind, fields in self._add(delta):
            is_shown |= kind.endswith(".delta")
            yield self._event(f"response.{kind}", fields)
        if self._job.caller.is_gateway and not is_shown:
            yield TOKEN_COMMENT + b"\n\n"

    def last_events(self, error: ApiError | None) -> tuple[bytes, bytes]:
        if not error:
            return b"", self._with_response(self._status)
        # With `error` too, which is what makes OpenAI's clients raise.
        return b"", self._event(
            "error", {"code": error.code, "message": str(error), "param": error.param} | error.body()
        )

    def echoed_tokens(self, index: int) -> int:
        return 0 if self._events else len(self._echo) // _ECHO_BYTES_PER_TOKEN

    def _add(self, delta: Delta) -> Iterator[tuple[str, Json]]:
        if delta.reasoning and self._body.include_reasoning:
            yield from self._extend("reasoning", delta.reasoning)
        if delta.text:
            yield from self._extend("message", delta.text)
        for piece in delta.calls:
            if piece.name:
                call = {"name": piece.name, "call_id": new_call_id(self._dialect)}
                yield from self._open(_Item("function_call", call))
            if piece.arguments:
                yield from self._extend("function_call", piece.arguments)
        if delta.ending:
            self._status = "completed" if delta.ending == "stop" else "incomplete"
            if not self._items:
                yield from self._open(_Item("message"))
            yield from self._close(self._status)

    def _open(self, item: _Item) -> Iterator[tuple[str, Json]]:
        if self._items:
            yield from self._close("completed")
        self._items.append(item)
        yield "output_item.added", {"output_index": len(self._items) - 1, "item": item.written()}
        if not item.call:
            yield "content_part.added", self._place() | {"part": item.part()}

    def _extend(self, kind: Kind, text: str) -> Iterator[tuple[str, Json]]:
        if not self._items or self._items[-1].kind != kind:
            yield from self._open(_Item(kind))
        (item := self._items[-1]).content += text.encode()
        yield f"{item.content_type}.delta", self._place() | {"delta": text} | _no_logprobs(item)

    def _close(self, status: str) -> Iterator[tuple[str, Json]]:
        (item := self._items[-1]).status = status
        content = {item.content_field: item.content.decode()} | _no_logprobs(item)
        yield (
            f"{item.content_type}.done",
            self._place() | content | ({"name": item.call["name"]} if item.call else {}),
        )
        if not item.call:
            yield "content_part.done", self._place() | {"part": item.part()}
        yield "output_item.done", {"output_index": len(self._items) - 1, "item": item.written()}

    def _place(self) -> Json:
        place = {"item_id": self._items[-1].id, "output_index": len(self._items) - 1}
        return place if self._items[-1].call else place | {"content_index": 0}

    def _event(self, kind: str, fields: Json, more: bytes = b"") -> bytes:
        data = to_json({"type": kind, "sequence_number": self._events} | fields)
        self._events += 1
        return b"event: %b\ndata: %b%b}\n\n" % (kind.encode(), data[:-1], more)

    def _with_response(self, kind: str) -> bytes:
        return self._event(f"response.{kind}", {}, b',"response":' + self._response())

    def _response(self) -> bytes:
        fields = {
            "status": self._status,
            "error": None,
            "incomplete_details": {"reason": "max_output_tokens"} if self._status == "incomplete" else None,
            "output": [item.written() for item in self._items],
            "usage": None if self._status == "in_progress" else self._usage(),
        }
        return b"%b,%b" % (to_json(self._envelope | fields)[:-1], self._echo[1:])

    def _usage(self) -> Json:
        job = self._job
        return {
            "input_tokens": job.prompt_tokens,
            "input_tokens_details": {"cached_tokens": job.cached_tokens, "cache_write_tokens": 0},
            "output_tokens": self._output_tokens,
            "output_tokens_details": {"reasoning_tokens": job.reasoning_tokens},
            "total_tokens": job.prompt_tokens + self._output_tokens,
        }


def _no_logprobs(item: _Item) -> Json:
    return {"logprobs": []} if item.kind == "message" else {}
