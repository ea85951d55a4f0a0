"""Which requests share which prefixes, from the hashes in their records. Pure."""

from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from setpoint_engine.core.fingerprints import HASH_BYTES, marks
from setpoint_tuner.outcomes import Requests

Counts = NDArray[np.int64]
_MARKS = np.array(list(marks(1 << 24)))


class Spans(NamedTuple):
    """The stretches of tokens that more than one request has, in order of request and then of position."""

    request: Counts
    name: Counts
    end: Counts

    @classmethod
    def of(cls, requests: Requests) -> Self:
        # A request may be there twice, in place of one whose lengths aren't known. That is no reuse.
        is_original = np.zeros(len(requests), bool)
        is_original[np.unique(requests.arrival + 1j * requests.end, return_index=True)[1]] = True
        prefixes = [each * kept for each, kept in zip(requests.prefixes(), is_original.tolist(), strict=True)]
        lengths = np.array([len(each) // HASH_BYTES for each in prefixes], np.int64)
        request = np.arange(len(prefixes)).repeat(lengths)
        place = np.arange(len(request)) - (lengths.cumsum() - lengths)[request]
        hashes = np.frombuffer(b"".join(prefixes), f"<u{HASH_BYTES}")
        _, name, users = np.unique(place << 8 * HASH_BYTES | hashes, return_inverse=True, return_counts=True)
        # A span ends where some of its users part, and where one's prompt ends, since a hit can't pass that.
        is_last = place == lengths[request] - 1
        ends_prompt = place == _MARKS.searchsorted(requests.prompt)[request] - 1
        ends_a_span = np.zeros(len(users), bool)
        ends_a_span[name[is_last | ends_prompt | (np.diff(users[name], append=0) != 0)]] = True
        kept = (ends_a_span & (users > 1))[name]
        return cls(request[kept], name[kept], _MARKS[place[kept]])

    def unexplained(self, cached: Counts) -> Counts:
        """Each request's hit if no earlier request here accounts for it, and otherwise 0."""
        is_repeat = np.ones(len(self.name), bool)
        is_repeat[np.unique(self.name, return_index=True)[1]] = False
        explained = np.zeros(len(cached), np.int64)
        np.maximum.at(explained, self.request[is_repeat], self.end[is_repeat])
        return np.where(cached >= _MARKS[_MARKS.searchsorted(explained, "right")], cached, 0)
