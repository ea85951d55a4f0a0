"""One choice's deltas, packed, from when a step makes them until they are sent."""

from array import array
from collections.abc import Iterator
from dataclasses import replace
from itertools import chain, groupby
from operator import attrgetter

from pydantic_core import from_json, to_json

from setpoint_engine.model.sampling import PackedTokens
from setpoint_engine.server.chat.reader import CallPiece
from setpoint_engine.server.generation import Delta

_MORE_THAN_TEXT = b"\xff"  # which no UTF-8 has. JSON follows it.


class Transcript:
    def __init__(self, alternatives: int) -> None:
        self._tokens = PackedTokens(alternatives)
        self._content = bytearray()
        self._content_ends = array("I", [0])
        self.last: Delta

    def __len__(self) -> int:
        return len(self._content_ends) - 1

    def append(self, delta: Delta) -> int:
        """Returns the bytes that it takes."""
        assert delta.token
        self._tokens.append(delta.token)
        if delta.reasoning or delta.calls:
            content = _MORE_THAN_TEXT + to_json((delta.reasoning, delta.text, delta.calls))
        else:
            content = delta.text.encode()
        self._content += content
        self._content_ends.append(len(self._content))
        self.last = delta
        return delta_bytes(self._tokens.alternatives) + len(content)

    def __iter__(self) -> Iterator[Delta]:
        for index in range(len(self) - 1):
            reasoning, text, calls = self._unpacked(index)
            yield Delta(self.last.request_id, text, self._tokens[index], reasoning=reasoning, calls=calls)
        yield self.last

    def joined(self) -> Delta:
        """All of it as one delta, with each call in one piece."""
        if _MORE_THAN_TEXT not in self._content:
            return replace(self.last, text=self._content.decode())
        reasoning, text, pieces = zip(*map(self._unpacked, range(len(self))), strict=True)
        by_call = (list(each) for _, each in groupby(chain(*pieces), attrgetter("number")))
        calls = [each[0]._replace(arguments="".join(piece.arguments for piece in each)) for each in by_call]
        return replace(self.last, reasoning="".join(reasoning), text="".join(text), calls=calls)

    def _unpacked(self, index: int) -> tuple[str, str, list[CallPiece]]:
        content = self._content[self._content_ends[index] : self._content_ends[index + 1]]
        if not content.startswith(_MORE_THAN_TEXT):
            return "", content.decode(), []
        reasoning, text, calls = from_json(content[1:])
        return reasoning, text, [CallPiece(*each) for each in calls]


def delta_bytes(alternatives: int) -> int:
    """Without its text."""
    return 12 + 8 * alternatives
