"""Takes an answer apart as it is written: its thinking, then its text, then its calls.

It holds back what the next token could still turn into a tag, so no cut between tokens changes the result.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from functools import cached_property
from typing import NamedTuple, Protocol

from setpoint_engine.server.chat.dialect import Dialect, without_spaces


class CallPiece(NamedTuple):
    number: int  # of the call in its answer
    name: str  # only in its first piece
    arguments: str


@dataclass(slots=True)
class Reading:
    """What some text came to."""

    reasoning: str = ""
    text: str = ""
    calls: list[CallPiece] = field(default_factory=list)


class Phase(Enum):
    MAY_THINK = auto()
    THINKING = auto()
    LEAD = auto()  # the answer proper has shown neither text nor a call
    TEXT = auto()
    CALLS = auto()


class Steering(Protocol):
    """Told of each turn that an answer takes, with what is written so far of the new part."""

    def think(self) -> None: ...

    def answer(self, written: str) -> bool:
        """False if the answer may not begin so."""

    def call(self, written: str) -> bool:
        """False if no call begins so."""


@dataclass(frozen=True)
class Expected:
    """What the answers to one request may hold."""

    dialect: Dialect
    phase: Phase
    functions: Sequence[str] = ()
    must_call: bool = False
    is_structured: bool = False  # then the text is data, whatever tags it holds
    hidden_tags: frozenset[str] = frozenset()

    @cached_property
    def thinking_tags(self) -> list[str]:
        return list(map(self.dialect.as_seen, self.dialect.thinking or ()))

    @cached_property
    def markers(self) -> list[str]:
        return list(map(self.dialect.as_seen, self.dialect.call_format().markers)) if self.functions else []

    @cached_property
    def bare_heads(self) -> dict[str, str]:
        """By their letters without spaces. With no marker, only a known name shows that JSON is a call."""
        if not (calls := self.dialect.calls) or not calls.may_omit_marker:
            return {}
        return {without_spaces(head := calls.opening + calls.head(name)): head for name in self.functions}

    @cached_property
    def spelled(self) -> dict[int, str]:
        return {ord(self.dialect.as_seen(tag)): tag for tag in self.dialect.tag_tokens}

    @cached_property
    def shown(self) -> dict[int, str]:
        return {sign: "" if tag in self.hidden_tags else tag for sign, tag in self.spelled.items()}


class Reader:
    def __init__(self, expected: Expected, steering: Steering) -> None:
        self.expected = expected
        self.phase = expected.phase
        self._steering = steering
        self._held = ""
        self._has_thought = False
        self._calls = 0
        self._arguments: _JsonObject | None = None

    @property
    def is_within_a_call(self) -> bool:
        """Or short of one that it has to make."""
        owes_one = self.phase is Phase.CALLS or self.expected.must_call
        return self._arguments is not None or (owes_one and not self._calls)

    def read(self, text: str, *, is_last: bool = False) -> Reading:
        self._held += text
        reading = Reading()
        while _PHASES[self.phase](self, reading):
            pass
        if is_last and self.phase is Phase.THINKING:
            reading.reasoning += self._take(len(self._held))
        elif is_last and self.phase is not Phase.CALLS and not self.expected.must_call:
            reading.text += self._take(len(self._held))
        return reading

    # Each of the next five returns whether there is more to read.

    def _may_think(self, reading: Reading) -> bool:
        lead, (opening, _) = self._held.lstrip(), self.expected.thinking_tags
        if lead.startswith(opening):
            self._held, self.phase = lead.removeprefix(opening), Phase.THINKING
            self._steering.think()
        elif not opening.startswith(lead):
            self.phase = Phase.LEAD
        return self.phase is not Phase.MAY_THINK

    def _thinking(self, reading: Reading) -> bool:
        end, closing = _first_of(self.expected.thinking_tags[1:], self._held)
        reading.reasoning += self._take(end)
        if closing:
            written = self._held.removeprefix(closing).lstrip()
            self._held = written if self._steering.answer(written) else ""
            self.phase, self._has_thought = Phase.LEAD, True
        return bool(closing)

    def _lead(self, reading: Reading) -> bool:
        lead, expected = self._held.lstrip(), self.expected
        if self._has_thought and not expected.is_structured:
            self._held = lead
        bare, heads = without_spaces(lead), expected.bare_heads
        for short, head in heads.items():
            if bare.startswith(short) and self._begin_calls(head + _after(len(short), lead)):
                return True
        if lead.startswith(tuple(expected.markers)) and self._begin_calls(lead):
            return True
        may_be_marker = any(marker.startswith(lead) for marker in expected.markers)
        if lead and not may_be_marker and not any(short.startswith(bare) for short in heads):
            self.phase = Phase.TEXT
        return self.phase is Phase.TEXT

    def _text(self, reading: Reading) -> bool:
        end, marker = _first_of(() if self.expected.is_structured else self.expected.markers, self._held)
        reading.text += self._take(end)
        if marker and not self._begin_calls(self._held):
            reading.text += self._take(len(marker))
        return bool(marker)

    def _in_calls(self, reading: Reading) -> bool:
        """The grammar has vouched for all of this, so only names and the ends of arguments are looked for."""
        self._held, name = self._held.translate(self.expected.spelled), ""
        if self._arguments is None:
            if not (head := self.expected.dialect.call_format().head_pattern.search(self._held)):
                return False
            self._held, name = self._held[head.end() :], head[1]
            self._arguments, self._calls = _JsonObject(), self._calls + 1
        arguments, self._held = self._arguments.take(self._held)
        if name or arguments:
            reading.calls.append(CallPiece(self._calls - 1, name, arguments))
        if self._arguments.is_closed:
            self._arguments = None
        return bool(self._held)

    def _begin_calls(self, written: str) -> bool:
        if self._steering.call(written):
            self._held, self.phase = written, Phase.CALLS
        return self.phase is Phase.CALLS

    def _take(self, length: int) -> str:
        taken, self._held = self._held[:length], self._held[length:]
        return taken.translate(self.expected.shown)


_PHASES = {
    Phase.MAY_THINK: Reader._may_think,
    Phase.THINKING: Reader._thinking,
    Phase.LEAD: Reader._lead,
    Phase.TEXT: Reader._text,
    Phase.CALLS: Reader._in_calls,
}


class _JsonObject:
    """Finds the end of valid JSON that comes in pieces."""

    def __init__(self) -> None:
        self.is_closed = False
        self._depth = 0
        self._in_string = self._is_escaped = False

    def take(self, text: str) -> tuple[str, str]:
        """What belongs to the object, and what follows it."""
        text = text if self._depth else text.lstrip()
        for index, letter in enumerate(text):
            if self._in_string:
                self._in_string = self._is_escaped or letter != '"'
                self._is_escaped = letter == "\\" and not self._is_escaped
                continue
            self._in_string = letter == '"'
            self._depth += (letter == "{") - (letter == "}")
            if not self._depth:
                self.is_closed = True
                return text[: index + 1], text[index + 1 :]
        return text, ""


def _first_of(tags: Sequence[str], text: str) -> tuple[int, str]:
    """Where the first tag is, and which. With none, where the text's end could be the start of one."""
    if found := [(start, tag) for tag in tags if (start := text.find(tag)) >= 0]:
        return min(found)
    tails = range(max(0, len(text) - max(map(len, tags), default=0)), len(text))
    return next((at for at in tails if any(tag.startswith(text[at:]) for tag in tags)), len(text)), ""


def _after(letters: int, text: str) -> str:
    """What follows that many letters other than spaces."""
    places = [index for index, letter in enumerate(text) if not letter.isspace()]
    return text[places[letters - 1] + 1 :]
