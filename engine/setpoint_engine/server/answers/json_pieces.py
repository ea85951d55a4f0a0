"""Writes JSON a little at a time, so that a large answer is never in memory whole."""

from collections.abc import Iterator
from itertools import islice

from pydantic_core import to_json

_ITEMS_AT_ONCE = 16


class Lazy:
    """A list of large items, each made only when it is written."""

    def __init__(self, items: Iterator[object]) -> None:
        self.items = items


def pieces(value: object) -> Iterator[bytes]:
    """An iterator is taken for a long list of small items."""
    if isinstance(value, dict) and value:
        for index, (key, item) in enumerate(value.items()):
            yield (b"," if index else b"{") + to_json(key) + b":"
            yield from pieces(item)
        yield b"}"
    elif isinstance(value, Lazy):
        yield b"["
        for index, item in enumerate(value.items):
            yield b"," if index else b""
            yield from pieces(item)
        yield b"]"
    elif isinstance(value, Iterator):
        yield b"["
        for index, items in enumerate(iter(lambda: list(islice(value, _ITEMS_AT_ONCE)), [])):
            yield (b"," if index else b"") + to_json(items)[1:-1]
        yield b"]"
    else:
        yield to_json(value)
