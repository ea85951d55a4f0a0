"""Salted hashes of a request's prefixes. They show how much two requests share, and nothing of what."""

from array import array
from collections.abc import Iterator, Sequence
from hashlib import blake2b

HASH_BYTES = 4
_FINEST, _MARKS_PER_DOUBLING = 16, 32


def marks(length: int) -> Iterator[int]:
    """The lengths at which a prefix is hashed: every 16 tokens, and from 1,024 on about every 2%."""
    mark = 0
    while (mark := next_mark(mark)) <= length:
        yield mark


def next_mark(mark: int) -> int:
    return mark + max(_FINEST, (1 << mark.bit_length()) // (2 * _MARKS_PER_DOUBLING))


def fingerprint(tokens: Sequence[int], scope: bytes, salt: bytes) -> str:
    """One hash for each mark, in hex. Requests share a prefix cache only within a `scope`."""
    digest = blake2b(blake2b(scope).digest(), digest_size=HASH_BYTES, key=salt)
    words, start, hashes = memoryview(array("q", tokens)), 0, []
    for mark in marks(len(tokens)):
        digest.update(words[start:mark])
        hashes.append(digest.hexdigest())
        start = mark
    return "".join(hashes)
