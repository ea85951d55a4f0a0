"""Takes an answer apart as it is written: its thinking, then its text, then its calls.

It holds back what the next token could still turn into a tag, so no cut between tokens changes the result.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from functools import cached_property
from typing import NamedTuple, Protocol

from setpoint_engine.server.chat.dialect import Dialect, without_spaces

_MOST_CALLS_TRIED, _LONGEST_ASIDE = 32, 200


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

    def add_to_call(self, piece: CallPiece) -> None:
        if self.calls and (last := self.calls[-1]).number == piece.number:
            piece = self.calls.pop()._replace(arguments=last.arguments + piece.arguments)
        self.calls.append(piece)


class Phase(Enum):
    MAY_THINK = auto()
    THINKING = auto()
    LEAD = auto()  # the answer proper has shown neither text nor a call
    TEXT = auto()
    CALLS = auto()
    AFTER_CALLS = auto()  # more may follow, but nothing makes them


class Steering(Protocol):
    """Told of each turn that an answer takes, with what is written so far of the new part."""

    def think(self) -> None: ...

    def answer(self, written: str) -> bool:
        """False if the answer may not begin so."""

    def call(self, written: str) -> bool:
        """False if no call begins so."""

    def call_in_thought(self, written: str) -> None:
        """The thought may end the answer with it, or go on."""

    def is_whole_call(self, written: str) -> bool: ...

    def let_go(self) -> bool:
        """False while a call is unfinished."""

    def end(self) -> None: ...


@dataclass(frozen=True)
class Expected:
    """What the answers to one request may hold."""

    dialect: Dialect
    phase: Phase
    functions: Sequence[str] = ()
    must_call: bool = False
    may_call_again: bool = False
    is_structured: bool = False  # then the text is data, whatever tags it holds
    hidden_tags: frozenset[str] = frozenset()

    @cached_property
    def thinking_tags(self) -> list[str]:
        return list(map(self.dialect.as_seen, self.dialect.thinking or ()))

    @cached_property
    def markers(self) -> list[str]:
        return list(map(self.dialect.as_seen, self.dialect.call_format().markers)) if self.functions else []

    @cached_property
    def bare_heads(self) -> tuple[str, ...]:
        """With no marker, only a known name shows that JSON is a call."""
        return tuple(head for name in self.functions for head in self.dialect.call_format().bare_heads(name))

    @cached_property
    def response_tags(self) -> list[str]:
        return [] if self.is_structured else list(map(self.dialect.as_seen, self.dialect.response_tags))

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
        self._markers_in_thought = 0
        self._closing_tags: list[str] = []  # that are due, and aren't text
        self._calls = self._aside = 0  # the second is the length of what it has said since the last
        self._name = self._unnamed_arguments = ""  # of the call that is open, while it lacks the other
        self._arguments: _JsonObject | None = None

    @property
    def has_begun_calls(self) -> bool:
        return self.phase in (Phase.CALLS, Phase.AFTER_CALLS)

    @property
    def is_within_a_call(self) -> bool:
        """Or short of one that it has to make."""
        owes_one = self.phase is Phase.CALLS or self.expected.must_call
        return bool(self._arguments or self._name or self._unnamed_arguments) or (
            owes_one and not self._calls
        )

    def read(self, text: str, *, is_last: bool = False, has_stopped: bool = False) -> Reading:
        """It `has_stopped` if the model ended it, and wasn't cut off."""
        self._held += text
        reading = Reading()
        while _PHASES[self.phase](self, reading) or (has_stopped and self._ends_in_calls(reading)):
            pass
        if is_last and self.phase is Phase.THINKING:
            reading.reasoning += self._take(len(self._held))
        elif is_last and not (self.has_begun_calls or self.expected.must_call):
            reading.text += self._take(len(self._held))
        return reading

    # Each of the next six returns whether there is more to read.

    def _may_think(self, reading: Reading) -> bool:
        lead, (opening, _) = self._held.lstrip(), self.expected.thinking_tags
        if lead.startswith(opening):
            self._held, self.phase = lead.removeprefix(opening), Phase.THINKING
            self._steering.think()
        elif not opening.startswith(lead):
            self.phase = Phase.LEAD
        return self.phase is not Phase.MAY_THINK

    def _thinking(self, reading: Reading) -> bool:
        """From a call on it is held back, since only the end shows whether that was just a thought."""
        end, closing = _first_of(self.expected.thinking_tags[1:], self._held)
        if not closing:
            reading.reasoning += self._take(min(end, _first_of(self.expected.markers, self._held)[0]))
            if len(starts := _starts_of(self.expected.markers, self._held)) > self._markers_in_thought:
                self._markers_in_thought = len(starts)
                self._steering.call_in_thought(self._held[starts[-1] :])
            return False
        reading.reasoning += self._take(end)
        written = self._held.removeprefix(closing).lstrip()
        self._held = written if self._steering.answer(written) else ""
        self.phase, self._has_thought = Phase.LEAD, True
        return True

    def _lead(self, reading: Reading) -> bool:
        lead, expected = self._held.lstrip(), self.expected
        if self._has_thought and not expected.is_structured:
            self._held = lead
        openings = expected.response_tags[: not self._closing_tags]
        if lead.startswith(tuple(openings)):
            self._held, self._closing_tags = lead.removeprefix(openings[0]), expected.response_tags[1:]
            return True
        bare = without_spaces(lead)
        is_call = bare.startswith(expected.bare_heads) or lead.startswith(tuple(expected.markers))
        if is_call and self._begin_calls(lead):
            return True
        may_be_tag = any(tag.startswith(lead) for tag in (*expected.markers, *openings))
        if lead and not may_be_tag and not any(head.startswith(bare) for head in expected.bare_heads):
            self.phase = Phase.TEXT
        return self.phase is Phase.TEXT

    def _text(self, reading: Reading) -> bool:
        tags = [] if self.expected.is_structured else self.expected.markers + self._closing_tags
        end, tag = _first_of(tags, self._held)
        reading.text += self._take(end)
        if tag in self._closing_tags:
            self._held, self._closing_tags = self._held.removeprefix(tag), []
        elif tag and not self._begin_calls(self._held):
            reading.text += self._take(len(tag))
        return bool(tag)

    def _in_calls(self, reading: Reading) -> bool:
        """The grammar has vouched for all of this, so only names and the ends of arguments are looked for."""
        self._held = self._held.translate(self.expected.spelled)
        if self._arguments:
            arguments, self._held = self._arguments.take(self._held)
            if not self._name:
                self._unnamed_arguments += arguments
            elif arguments:
                reading.add_to_call(CallPiece(self._calls - 1, "", arguments))
            if self._arguments.is_closed:
                self._arguments, self._name = None, ""
            return not self._arguments
        if not (found := self.expected.dialect.call_format().landmarks.search(self._held)):
            if self.expected.may_call_again and not self.is_within_a_call and self._steering.let_go():
                self._held, self._aside, self.phase = "", 0, Phase.AFTER_CALLS
            return False
        self._held = self._held[found.end() :]
        if name := found[1]:
            reading.add_to_call(CallPiece(self._calls, name, self._unnamed_arguments))
            self._calls, self._name = self._calls + 1, "" if self._unnamed_arguments else name
            self._unnamed_arguments = ""
        else:
            self._arguments = _JsonObject()
        return True

    def _after_calls(self, reading: Reading) -> bool:
        """Words between calls are dropped. Masking them would lose the next call, or force one."""
        lead, heads = self._held.lstrip(" \t\r\n;,"), () if self._aside else self.expected.bare_heads
        bare = without_spaces(lead)
        if bare.startswith(heads) and self._begin_calls(lead):
            return True
        tag = ""
        if not any(head.startswith(bare) for head in heads):
            end, tag = _first_of(self.expected.markers, self._held)
            self._aside += len(self._take(end))
            if tag and not self._begin_calls(self._held):
                self._aside += len(self._take(len(tag)))
        if self.phase is Phase.AFTER_CALLS and self._aside + len(self._held) - len(bare) > _LONGEST_ASIDE:
            self._steering.end()
        return bool(tag)

    def _ends_in_calls(self, reading: Reading) -> bool:
        """A model may make its calls without closing its thought."""
        starts = _starts_of(self.expected.markers, self._held) if self.phase is Phase.THINKING else ()
        for start in starts[-_MOST_CALLS_TRIED:]:
            if self._steering.is_whole_call(self._held[start:]):
                reading.reasoning += self._take(start)
                self.phase = Phase.CALLS
                return True
        return False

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
    Phase.AFTER_CALLS: Reader._after_calls,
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


def _starts_of(tags: Sequence[str], text: str) -> list[int]:
    return [each.start() for each in re.finditer("|".join(map(re.escape, tags)), text)] if tags else []
