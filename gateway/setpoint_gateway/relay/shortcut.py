"""Passes a stream's plain tokens from one socket to the other, with no parser or task between.

That is most of what a gateway does. The shortcut stands in for aiohttp's protocol only while the relay is
waiting with nothing left to read, and it steps aside at the first data that it isn't sure of.
"""

import asyncio
import re
import time
from typing import NamedTuple, cast

from setpoint_engine.core.wire import OutcomeRecord
from setpoint_gateway.relay.events import EventReader

_EVENT_END, _CHUNK_END = b"\n\n", b"\n\n\r\n"
_TEXT = re.compile(rb'"(?:content|text|reasoning)": ?"((?:[^"\\]|\\[^"])+)"')
_MOST_MOULDS, _LONGEST_MOULD = 32, 1024
_LONGEST_TURN_SECONDS = 10  # then aiohttp gets a token, which renews its timeout


class _Mould(NamedTuple):
    """A chunk of plain tokens, less its text. A stream's others of that length mostly differ only there."""

    before: bytes
    after: bytes
    tokens: int


_NO_MOULD = _Mould(b"", b"", 0)


class Shortcut(asyncio.Protocol):
    def __init__(
        self,
        engine: asyncio.BaseTransport,
        client: asyncio.Transport,
        reader: EventReader,
        outcome: OutcomeRecord,
    ) -> None:
        """Both sides must use chunked encoding, so that the same bytes suit both."""
        self._engine, self._client, self._reader, self._outcome = engine, client, reader, outcome
        self._usual = cast(asyncio.Protocol, engine.get_protocol())
        self._until = 0.0
        self._moulds: dict[int, _Mould] = {}  # by length

    def __enter__(self) -> None:
        self._until = time.monotonic() + _LONGEST_TURN_SECONDS
        self._engine.set_protocol(self)

    def __exit__(self, *_: object) -> None:
        self._step_aside()

    def data_received(self, data: bytes) -> None:
        now, client = time.monotonic(), self._client
        before, after, tokens = self._moulds.get(len(data), _NO_MOULD)
        fits = tokens and data.startswith(before) and data.endswith(after)
        if not fits or data.find(b'"', len(before), -len(after)) >= 0:
            tokens = self._plain_tokens(data)
        if tokens and now < self._until and not (client.get_write_buffer_size() or client.is_closing()):
            client.write(data)
            self._reader.tokens += tokens
            self._outcome.last_token = now
        else:
            self._step_aside().data_received(data)

    def eof_received(self) -> bool | None:
        return self._step_aside().eof_received()

    def connection_lost(self, error: Exception | None) -> None:
        self._until = 0  # a closed transport takes no other protocol
        self._usual.connection_lost(error)

    def pause_writing(self) -> None:
        self._usual.pause_writing()

    def resume_writing(self) -> None:
        self._usual.resume_writing()

    def _step_aside(self) -> asyncio.Protocol:
        """Only once, since the connection may then go on to serve another request."""
        if self._until:
            self._until = 0
            self._engine.set_protocol(self._usual)
        return self._usual

    def _plain_tokens(self, data: bytes) -> int:
        """0 unless it is all whole chunks, each of one whole event of plain tokens."""
        *chunks, rest = data.split(_CHUNK_END)
        total = 0
        for chunk in () if rest else chunks:
            size, _, event = chunk.partition(b"\r\n")
            if size.lower() != b"%x" % (len(event) + len(_EVENT_END)) or _EVENT_END in event:
                return 0
            if not (tokens := self._reader.plain_tokens(event)):
                return 0
            total += tokens
        is_worth_keeping = (
            len(chunks) == 1 and len(data) <= _LONGEST_MOULD and len(self._moulds) < _MOST_MOULDS
        )
        if total and is_worth_keeping and (text := _TEXT.search(data)):
            self._moulds[len(data)] = _Mould(data[: text.start(1)], data[text.end(1) :], total)
        return total
