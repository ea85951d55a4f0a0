"""A Lark grammar in the making, in llguidance's dialect. A terminal's name is in capitals."""

from collections.abc import Iterable
from itertools import count

# Whitespace has a bound, or a weak model would pad its answer until it ran out of tokens.
_PUNCTUATION = r"""
SPACE: /[ \t\r\n]{1,16}/ | /[ \t\r\n]{0,16}\n( {1,128}|\t{1,32})/
COMMA: SPACE? "," SPACE?
COLON: SPACE? ":" SPACE?
OPEN_OBJECT: "{" SPACE?
CLOSE_OBJECT: SPACE? "}"
OPEN_ARRAY: "[" SPACE?
CLOSE_ARRAY: SPACE? "]"
"""


class Lark:
    def __init__(self) -> None:
        self._names: dict[tuple[str, str], str] = {}
        self._lines: list[str] = []
        self._numbers = count()

    def __str__(self) -> str:
        return _PUNCTUATION + "\n".join(self._lines) + "\n"

    def terminal(self, expression: str) -> str:
        return self._named("T", expression)

    def rule(self, expression: str) -> str:
        return self._named("r", expression)

    def either(self, symbols: Iterable[str | None]) -> str | None:
        """Here and elsewhere, None stands for what no text can match."""
        if len(names := list(dict.fromkeys(filter(None, symbols)))) < 2:
            return next(iter(names), None)
        return (self.terminal if all(map(str.isupper, names)) else self.rule)(" | ".join(names))

    def both(self, terminals: Iterable[str]) -> str:
        names = list(dict.fromkeys(terminals))
        return self.terminal(" & ".join(names)) if len(names) > 1 else names[0]

    def new_rule(self) -> str:
        """A name to use now, and to define later."""
        return f"r{next(self._numbers)}"

    def define(self, name: str, *alternatives: str) -> None:
        self._lines.append(f"{name}: " + "\n | ".join(alternatives))

    def _named(self, prefix: str, expression: str) -> str:
        if (prefix, expression) not in self._names:
            self._names[prefix, expression] = f"{prefix}{next(self._numbers)}"
            self.define(self._names[prefix, expression], expression)
        return self._names[prefix, expression]


def repeated(symbol: str, least: int, most: int | None) -> str:
    return f"{symbol}{{{least},{'' if most is None else most}}}" if most != 0 else ""
