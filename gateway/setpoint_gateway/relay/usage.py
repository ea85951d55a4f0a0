"""Reads a server's own count of tokens from its answer, in OpenAI's, Responses' or Anthropic's spelling."""

import json
import re
from contextlib import suppress

from setpoint_engine.core.wire import Usage

_KEY = re.compile(rb'"usage"\s*:\s*(?=\{)')  # inside a string, its quotes would be escaped
_LONGEST_USAGE_BYTES = 4096
_DECODER = json.JSONDecoder()


def read_usage(counts: object) -> Usage | None:
    if not isinstance(counts, dict):
        return None
    output = _count(counts, "completion_tokens") or _count(counts, "output_tokens")
    # Anthropic's input_tokens leaves these two out.
    read, written = _count(counts, "cache_read_input_tokens"), _count(counts, "cache_creation_input_tokens")
    prompt = (
        _count(counts, "prompt_tokens")
        or _count(counts, "input_tokens") + read + written
        or max(0, _count(counts, "total_tokens") - output)
    )
    details = counts.get("prompt_tokens_details") or counts.get("input_tokens_details")
    return Usage(prompt, read or _count(details, "cached_tokens"), output) if prompt or output else None


def largest(known: Usage | None, new: Usage | None) -> Usage | None:
    """A stream may give its counts in parts, and an answer may echo a `usage` that its client wrote."""
    return Usage(*map(max, known, new)) if known and new else known or new


class UsageScanner:
    """For an answer that passes in parts, and is never held whole."""

    def __init__(self) -> None:
        self.usage: Usage | None = None
        self._tail = b""

    def scan(self, part: bytes) -> Usage | None:
        text = self._tail + part
        for key in _KEY.finditer(text):
            with suppress(ValueError, RecursionError):  # the rest of it is in the next part
                value = text[key.end() : key.end() + _LONGEST_USAGE_BYTES].decode("latin-1")
                self.usage = largest(self.usage, read_usage(_DECODER.raw_decode(value)[0]))
        self._tail = text[-_LONGEST_USAGE_BYTES:]
        return self.usage


def _count(counts: object, name: str) -> int:
    value = counts.get(name) if isinstance(counts, dict) else None
    return value if isinstance(value, int) and 0 < value < 2**31 else 0
