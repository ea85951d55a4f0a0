"""Follows a stream of server-sent events: its tokens, its usage, and how it ends.

Completions end with `[DONE]`. Responses and Messages name their events, and end with one of `_ENDINGS`.
"""

import re
from typing import Any

from pydantic_core import from_json

from setpoint_engine.core.wire import TOKEN_COMMENT, USAGE_COMMENT, OutcomeEnding, Usage
from setpoint_gateway.demand import BYTES_PER_TOKEN
from setpoint_gateway.errors import error_body
from setpoint_gateway.relay.usage import largest, read_usage

_EVENT_END = b"\n\n"
_PLAIN_CHUNK = b'data: {"id"'
_PLAIN_EVENTS = (_PLAIN_CHUNK, b"event: response.output_text.delta\n")
_DELTAS = (".delta", "block_delta")
_ENDINGS: dict[str, OutcomeEnding] = {
    "response.completed": "ok",
    "response.incomplete": "ok",
    "message_stop": "ok",
    "response.failed": "failed",
}
_CLIENTS_FAULTS = ("invalid_request_error", "BadRequestError")
_WRAPPED_4XX = re.compile(r"'code': 4\d\d\}")  # vLLM's /v1/messages quotes it in an internal_error
_NOT_OUTPUT = ("role", "type", "id", "signature")


class EventReader:
    def __init__(self, *, sends_usage: bool, hides_usage: bool) -> None:
        """An engine that `sends_usage` has one token in each chunk. `hides_usage` if only we asked for it."""
        self.tokens = 0  # a guess, where an event may hold several
        self.usage: Usage | None = None
        self.ending: OutcomeEnding | None = None
        self.has_finish_reason = False  # some servers close after that, with no [DONE]
        self._sends_usage = sends_usage
        self._hides_usage = hides_usage
        self._has_named_events = False
        self._pending = b""

    def take(self, data: bytes) -> bytes:
        """What the client is to get. Whole events only, so that an error can always follow as one."""
        *events, self._pending = (self._pending + data).replace(b"\r\n", b"\n").split(_EVENT_END)
        return b"".join([event + _EVENT_END for event in events if not self.ending and self._read(event)])

    def take_rest(self) -> bytes:
        """At the end of the answer, whose last event may lack its blank line."""
        is_whole = self._pending.rstrip().endswith((b"[DONE]", b"}"))
        rest, self._pending = self._pending.rstrip(), b""
        passed = self.take(rest + _EVENT_END) if is_whole else b""
        if self.has_finish_reason:
            self.ending = self.ending or "ok"
        return passed if self.ending else b""

    @property
    def is_between_events(self) -> bool:
        return not self._pending

    def plain_tokens(self, event: bytes) -> int:
        """Of an event that says nothing but some output. 0 for any other, which is for `take`."""
        if self._sends_usage:
            return event.startswith(_PLAIN_EVENTS)
        try:
            fields = from_json(event.rpartition(b"\n")[2].removeprefix(b"data:"), cache_strings="keys")
            if fields.get("usage") or fields.get("error"):
                return 0
            if str(fields.get("type")).endswith(_DELTAS):
                return _tokens_in(fields["delta"])
            (choice,) = fields["choices"]
            return 0 if choice.get("finish_reason") else _tokens_in(choice.get("delta") or choice.get("text"))
        except (ValueError, TypeError, AttributeError, LookupError):
            return 0

    def failure(self, message: str) -> bytes:
        return b"event: error\n" * self._has_named_events + b"data: %b\n\n" % error_body(502, message)

    def _read(self, event: bytes) -> bool:
        """Whether it is to be passed on."""
        if self._sends_usage and event.startswith(_PLAIN_CHUNK):
            self.tokens += 1
            return True
        if event == TOKEN_COMMENT:
            self.tokens += 1
            return False
        if event.startswith(USAGE_COMMENT):
            self.usage = Usage.parse(event.removeprefix(USAGE_COMMENT).decode("latin-1"))
            return False
        self._has_named_events |= event.startswith(b"event:")
        data = b"\n".join(line[5:].strip() for line in event.split(b"\n") if line.startswith(b"data:"))
        if data == b"[DONE]":
            self.ending = "ok"
            return True
        try:
            return self._read_fields(from_json(data, cache_strings="keys"))
        except (ValueError, TypeError, AttributeError):  # a comment, or nothing that we know
            return True

    def _read_fields(self, fields: dict[str, Any]) -> bool:
        kind, choices = str(fields.get("type")), fields.get("choices") or ()
        if (error := fields.get("error")) or kind == "error":
            self.ending = "rejected" if _is_clients_fault(error) else "failed"
            return True
        self.ending = _ENDINGS.get(kind)
        holder = fields.get("response") or fields.get("message") or fields
        self.usage = largest(self.usage, read_usage(holder.get("usage")))
        if kind.endswith(_DELTAS):
            self.tokens += 1 if self._sends_usage else _tokens_in(fields.get("delta"))
        for choice in choices:
            self.tokens += _tokens_in(choice.get("delta") or choice.get("text"))
            self.has_finish_reason |= bool(choice.get("finish_reason"))
        return not (self._hides_usage and fields.get("usage") and not choices)


def _is_clients_fault(error: object) -> bool:
    if not isinstance(error, dict):
        return False
    is_wrapped = _WRAPPED_4XX.search(str(error.get("message")))
    return bool(is_wrapped) or error.get("type") in _CLIENTS_FAULTS or error.get("code") in range(400, 500)


def _tokens_in(output: object) -> int:
    if isinstance(output, str):
        return max(bool(output), len(output.encode(errors="replace")) // BYTES_PER_TOKEN)
    if isinstance(output, dict):
        return sum(_tokens_in(value) for name, value in output.items() if name not in _NOT_OUTPUT)
    return sum(map(_tokens_in, output)) if isinstance(output, list) else 0
