"""One choice's deltas, packed, from when a step makes them until they are sent."""

from array import array
from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import chain, groupby, pairwise
from operator import attrgetter

from pydantic_core import from_json, to_json

from setpoint_engine.model.sampling.row import PackedTokens
from setpoint_engine.server.chat.reader import CallPiece
from setpoint_engine.server.generation import Delta

_MORE_THAN_TEXT = b"\xff"  # which no UTF-8 has. JSON follows it.
_MOST_LOOSE = 8


class Transcript:
    """Its last few deltas stay as they came, since a stream that keeps up takes them at once."""

    __slots__ = ("_alternatives", "_loose", "_packed")

    def __init__(self, alternatives: int) -> None:
        self._alternatives = alternatives
        self._loose: list[Delta] = []
        self._packed: _Packed | None = None

    def __len__(self) -> int:
        return len(self._loose) + (len(self._packed.tokens) if self._packed else 0)

    def append(self, delta: Delta) -> int:
        """Returns the bytes that it takes once it is packed."""
        if len(self._loose) >= (1 if self._alternatives else _MOST_LOOSE):
            self._packed = self._packed or _Packed(self._alternatives)
            self._packed.extend(self._loose)
            self._loose.clear()
        self._loose.append(delta)
        return delta_bytes(self._alternatives) + len(_content_of(delta))

    def __iter__(self) -> Iterator[Delta]:
        if not self._packed:
            return iter(self._loose)
        return chain(self._packed.deltas(self._loose[-1].request_id), self._loose)

    def joined(self) -> Delta:
        """All of it as one delta, with each call in one piece."""
        last, packed = self._loose[-1], self._packed.content if self._packed else b""
        if _MORE_THAN_TEXT not in (content := packed + b"".join(map(_content_of, self._loose))):
            return replace(last, text=content.decode())
        reasoning, text, pieces = zip(*map(attrgetter("reasoning", "text", "calls"), self), strict=True)
        by_call = (list(each) for _, each in groupby(chain(*pieces), attrgetter("number")))
        calls = [each[0]._replace(arguments="".join(piece.arguments for piece in each)) for each in by_call]
        return replace(last, reasoning="".join(reasoning), text="".join(text), calls=calls)


class _Packed:
    def __init__(self, alternatives: int) -> None:
        self.tokens = PackedTokens(alternatives)
        self.content = bytearray()
        self._content_ends = array("I", [0])

    def extend(self, deltas: Iterable[Delta]) -> None:
        for delta in deltas:
            assert delta.token
            self.tokens.append(delta.token)
            self.content += _content_of(delta)
            self._content_ends.append(len(self.content))

    def deltas(self, request_id: int) -> Iterator[Delta]:
        for index, (start, end) in enumerate(pairwise(self._content_ends)):
            content, token = self.content[start:end], self.tokens[index]
            if content.startswith(_MORE_THAN_TEXT):
                reasoning, text, pieces = from_json(content[1:])
                calls = [CallPiece(*each) for each in pieces]
                yield Delta(request_id, text, token, reasoning=reasoning, calls=calls)
            else:
                yield Delta(request_id, content.decode(), token)


def _content_of(delta: Delta) -> bytes:
    if delta.reasoning or delta.calls:
        return _MORE_THAN_TEXT + to_json((delta.reasoning, delta.text, delta.calls))
    return delta.text.encode()


def delta_bytes(alternatives: int) -> int:
    """Without its text."""
    return 12 + 8 * alternatives
