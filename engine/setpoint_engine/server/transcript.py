"""One choice's deltas, packed, from when a step makes them until they are sent."""

from array import array
from collections.abc import Iterator

from setpoint_engine.model.sampling import PackedTokens
from setpoint_engine.server.generation import Delta


class Transcript:
    def __init__(self, alternatives: int) -> None:
        self._tokens = PackedTokens(alternatives)
        self._text = bytearray()
        self._text_ends = array("I", [0])
        self.last: Delta

    def __len__(self) -> int:
        return len(self._text_ends) - 1

    def append(self, delta: Delta) -> int:
        """Returns the bytes that it takes."""
        assert delta.token
        self._tokens.append(delta.token)
        self._text += (text := delta.text.encode())
        self._text_ends.append(len(self._text))
        self.last = delta
        return delta_bytes(self._tokens.alternatives) + len(text)

    def __iter__(self) -> Iterator[Delta]:
        for index in range(len(self) - 1):
            text = self._text[self._text_ends[index] : self._text_ends[index + 1]].decode()
            yield Delta(self.last.request_id, text, self._tokens[index])
        yield self.last

    @property
    def text(self) -> str:
        return self._text.decode()


def delta_bytes(alternatives: int) -> int:
    """Without its text."""
    return 12 + 8 * alternatives
