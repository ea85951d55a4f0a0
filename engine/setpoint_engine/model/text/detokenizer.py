"""Turns tokens into text as they come, holding back what the next token could still change."""

from bisect import bisect_left
from collections.abc import Sequence

from setpoint_engine.model.text.tokenizer import Tokenizer

_UNFINISHED = "\N{REPLACEMENT CHARACTER}"
_CONTEXT_TOKENS = 4
# Text that ends in a broken character for this long is really broken, and is let through.
_MOST_PENDING_TOKENS = 32


class Detokenizer:
    """Decodes new tokens behind the last few, because a token's leading space can depend on them."""

    def __init__(self, tokenizer: Tokenizer, after: Sequence[int] = (), *, skip_special: bool = True) -> None:
        self._tokenizer = tokenizer
        self._skip_special = skip_special
        self._context = list(after[-_CONTEXT_TOKENS:])
        while _UNFINISHED in self._decode(self._context):
            del self._context[0]
        self._pending: list[int] = []

    def push(self, token: int) -> str:
        if self._skip_special and self._tokenizer.is_hidden(token):
            return ""
        if not self._pending and (text := self._tokenizer.whole_text(token)):
            self._context = [token]
            return text
        self._pending.append(token)
        text = self._pending_text()
        if text.endswith(_UNFINISHED) and len(self._pending) < _MOST_PENDING_TOKENS:
            return ""
        self._context, self._pending = self._pending, []
        return text

    def flush(self) -> str:
        text = self._pending_text()
        self._pending = []
        return text

    def _pending_text(self) -> str:
        before, whole = self._decode(self._context), self._decode(self._context + self._pending)
        # Byte fallback spoils a whole run of byte tokens when its end is broken, the context included.
        return whole[len(before) :] if whole.startswith(before) else self._decode(self._pending)

    def _decode(self, tokens: list[int]) -> str:
        return self._tokenizer.decode(tokens, skip_special_tokens=self._skip_special)


class StopStrings:
    """Cuts text at the first stop string, and holds back any tail that could begin one."""

    def __init__(self, stops: Sequence[str], *, keep: bool = False) -> None:
        self._stops = sorted(stops)
        self._keep = keep
        self._held = ""
        self.matched: str | None = None

    def __bool__(self) -> bool:
        return bool(self._stops)

    def push(self, text: str, *, may_stop: bool = True) -> str:
        if not self._stops:
            return text
        seen, text = len(self._held), self._held + text
        starts = ((text.find(stop, max(0, seen - len(stop) + 1)), stop) for stop in self._stops)
        # The one that ends first wins, so that the result doesn't depend on how tokens split the text.
        matches = [(start + len(stop), start, stop) for start, stop in starts if start >= 0]
        if matches and may_stop:
            end, start, self.matched = min(matches)
            self._held = ""
            return text[: end if self._keep else start]
        # What is ruled out is let go and never looked at again, so a token costs about one search.
        cut = next(start for start in range(len(text) + 1) if self._begins_a_stop(text[start:]))
        self._held = text[cut:]
        return text[:cut]

    def flush(self) -> str:
        held, self._held = self._held, ""
        return held

    def _begins_a_stop(self, tail: str) -> bool:
        index = bisect_left(self._stops, tail)
        return index < len(self._stops) and self._stops[index].startswith(tail)
