"""A schema's `pattern`, as a terminal for the inside of a JSON string."""

from array import array
from collections.abc import Iterator, Sequence
from functools import cache
from typing import NamedTuple

import regex

from setpoint_engine.model.grammar.json_schema.characters import EVERY_CHARACTER, spellings
from setpoint_engine.model.grammar.json_schema.lark import Lark

_TOKEN = regex.compile(
    r"""(?P<flags>\(\?[aisu]+\))
    | (?P<opening>\((\?([=!]|[aisu]*:|P?<\w+>))?(?!\?))
    | (?P<repeat>([*+?]|\{\d+(,\d*)?\}|\{,\d+\}))\??
    | (?P<anchor>[$^]|\\[AZz])
    | (?P<unknown>\(|\\[bBGKk1-9])
    | (?P<characters>\[\^?\]?(\[:\w+:\]|\\.|[^\]\\])*\]
        | \\([pPxu]\{[^}]*\}|[pP]\w|u\w{4}|U\w{8}|x\w\w|.) | [^|)])
    | (?P<closing>[|)])""",
    regex.VERBOSE | regex.DOTALL,
)
_NESTED_CLASS = regex.compile(r"(&&|--|~~)\[")  # which dialects read in different ways
_START, _LOOK_AHEAD, _NOT_AHEAD = ("^", r"\A"), "(?=", "(?!"
_EMPTY = '""'
MOST_REPEATS = 1024  # one mask takes time as their square
_PYDANTICS_DECIMAL = "^(?!^[-+.]*$)"


class PatternError(ValueError):
    pass


class _Item(NamedTuple):
    text: str  # a terminal, an anchor, or what opens a group
    branches: Sequence[Sequence["_Item"]] = ()
    looks_around: bool = False  # so it depends on what is beside it


def matching(lark: Lark, pattern: str) -> str:
    """As in JSON Schema, a match may be anywhere in the string."""
    if pattern.startswith(_PYDANTICS_DECIMAL):  # it lacks a $, but pydantic takes only a number
        pattern = f"({pattern})$"
    if sum(each.lastgroup == "repeat" for each in _TOKEN.finditer(pattern)) > MOST_REPEATS:
        raise PatternError(f"its pattern has over {MOST_REPEATS} quantifiers")
    tokens = _TOKEN.finditer(pattern + ")")
    try:
        whole = _group(lark, "(", tokens, "")
    except regex.error as error:
        raise PatternError(f"its pattern can't be read: {error}") from None
    if next(tokens, None):
        raise PatternError("its pattern closes a group that it never opened")
    return _Writer(lark).before([whole], None, is_first=True, may_skip=True)


def _group(lark: Lark, opening: str, tokens: Iterator[regex.Match[str]], flags: str) -> _Item:
    branches: list[list[_Item]] = [[]]
    for token in tokens:
        items, text = branches[-1], token[0]
        match token.lastgroup:
            case "flags":
                flags += text[2:-1]
            case "opening":
                items.append(_group(lark, text, tokens, flags + text[2:-1] * text.endswith(":")))
            case "repeat" if items and not items[-1].looks_around:
                times = token["repeat"].replace("{,", "{0,")
                if (bounds := list(map(int, regex.findall(r"\d+", times)))) != sorted(bounds):
                    raise PatternError(f"its pattern has {times:.20}, whose bounds are the wrong way round")
                items[-1] = _Item(_EMPTY if times in ("{0}", "{0,0}") else f"({items[-1].text}){times}")
            case "anchor":
                items.append(_Item(text, looks_around=True))
            case "characters" if not _NESTED_CLASS.search(text):
                items.append(_Item(lark.terminal(spellings(*_spans_of(text, flags)))))
            case "closing" if text == "|":
                branches.append([])
            case "closing":
                if opening in (_LOOK_AHEAD, _NOT_AHEAD) or any(i.looks_around for b in branches for i in b):
                    return _Item(opening, branches, looks_around=True)
                texts = (" ".join(item.text for item in each) or _EMPTY for each in branches)
                return _Item(lark.terminal(" | ".join(texts)))
            case _:
                raise PatternError(f"its pattern can't be followed at {token.string[token.start() : -1]:.20}")
    raise PatternError("its pattern leaves a group open")


@cache
def _spans_of(characters: str, flags: str) -> list[range]:
    if len(characters) == 1 and characters != "." and "i" not in flags:
        return [range(ord(characters), ord(characters) + 1)]
    # Only Python takes the digits of other scripts for \d, and only JavaScript writes \u{...}.
    spelled = regex.sub(r"\\u\{(\w+)\}|\\.", _in_common, characters)
    found = regex.finditer(f"(?{flags}V0){spelled}++", _every_character())
    return [range(*each.span()) for each in found]


def _in_common(escape: regex.Match[str]) -> str:
    digits = {r"\d": r"\p{Posix_Digit}", r"\D": r"\P{Posix_Digit}"}
    return f"\\U{escape[1]:0>8}" if escape[1] else digits.get(escape[0], escape[0])


@cache
def _every_character() -> str:
    return array("I", EVERY_CHARACTER).tobytes().decode("utf-32", "surrogatepass")


class _Writer:
    """It goes from the end to the start, since an anchor or a look-ahead bears on all that follows it."""

    def __init__(self, lark: Lark) -> None:
        self._lark = lark
        self._anything = lark.terminal(f"{spellings(EVERY_CHARACTER)}*")

    def before(self, items: Sequence[_Item], rest: str | None, *, is_first: bool, may_skip: bool) -> str:
        """`rest` is None for any text. If it `may_skip`, so is what comes before, unless that is anchored."""
        lark, skipped = self._lark, f"{self._anything} " * may_skip
        plain = next((index for index, each in enumerate(items) if each.looks_around), len(items))
        if not items:
            return lark.terminal(skipped + rest) if rest else self._anything
        if plain:
            following = self.before(items[plain:], rest, is_first=False, may_skip=False)
            return lark.terminal(f"{skipped}{' '.join(each.text for each in items[:plain])} {following}")
        (text, branches, _), *others = items
        if text in _START and not is_first:
            raise PatternError("its pattern has ^ after its start")
        if text in _START:
            return self.before(others, rest, is_first=True, may_skip=False)
        looks_ahead = text in (_LOOK_AHEAD, _NOT_AHEAD)
        following = self.before(others, rest, is_first=is_first and looks_ahead, may_skip=False)
        if not branches:
            return lark.terminal(skipped + (f"({_EMPTY} & {following})" if others or rest else _EMPTY))
        if not looks_ahead:
            then = following if others else rest
            ways = (self.before(each, then, is_first=is_first, may_skip=may_skip) for each in branches)
            return lark.terminal(" | ".join(ways))
        ahead = " | ".join(self.before(each, None, is_first=is_first, may_skip=False) for each in branches)
        is_anchored = any(each.text in _START for each in others)
        return lark.terminal(
            f"{skipped * (not is_anchored)}({following} & {'~' * (text == _NOT_AHEAD)}({ahead}))"
        )
