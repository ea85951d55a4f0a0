"""How each family of models writes its calls and its thinking. A new family is one more description."""

import json
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from itertools import product
from typing import NamedTuple

NAME_PATTERN = r"[A-Za-z0-9_.:/-]{1,128}"  # of a function
_TAG = re.compile(r"(<[^<>\s]+>|\[[A-Z_]+\])")
_KEYS_OF_ARGUMENTS = ("arguments", "parameters")
_NAMED = rf'"name"\s*:\s*"({NAME_PATTERN})"'
_BEFORE_ARGUMENTS = rf'"(?:{"|".join(_KEYS_OF_ARGUMENTS)})"\s*:'
# Whichever its template asks for, a model may use either key, in either order, and add a type or an id.
# With no marker, it must begin as `bare_heads` says.
_AS_OBJECT = rf"""
call: OPEN_OBJECT (extra COMMA)? (named_first | arguments_first | nested) end_of_call
bare_call: OPEN_OBJECT (named_first | TYPE COMMA (named_first | nested)) end_of_call
end_of_call: (COMMA extra)~0..2 CLOSE_OBJECT
nested: "\"function\"" COLON OPEN_OBJECT named_first CLOSE_OBJECT
extra: TYPE | "\"id\"" COLON /"[-_A-Za-z0-9]{{1,64}}"/
TYPE: "\"type\"" COLON "\"function\""
ARGUMENTS: /"({"|".join(_KEYS_OF_ARGUMENTS)})"/ COLON
NAME: "\"name\"" COLON
"""


@dataclass(frozen=True, kw_only=True)
class CallFormat:
    """Calls are written as: a marker, `opening`, each `call` with `between` them, and `closing`."""

    markers: tuple[str, ...]
    call: str  # as its template writes it
    opening: str = ""
    between: tuple[str, ...]  # the first is its template's
    closing: str = ""
    trailing: tuple[str, ...] = ()  # in place of that, since a separator promises no further call
    may_omit_marker: bool = False  # where calls are the whole answer
    id_length: int | None = None  # in letters and digits, where the template insists on one

    @cached_property
    def tags(self) -> frozenset[str]:
        """Whatever a vocabulary may have a token of its own for."""
        return frozenset(_TAG.findall(" ".join([*self.markers, self.call, *self.between, self.closing])))

    @property
    def is_an_object(self) -> bool:
        return self.call.startswith("{")

    def head(self, name: str) -> str:
        """A call as far as its arguments."""
        return self.call.partition("ARGUMENTS")[0].rstrip().replace("NAME", name)

    def bare_heads(self, name: str) -> Iterator[str]:
        """How a call with no marker may begin, without its spaces."""
        for start in ("{", '{"type":"function",', '{"type":"function","function":{') * self.may_omit_marker:
            for key, kind in product(_KEYS_OF_ARGUMENTS, ("", '"type":"function",')):
                yield f'{self.opening}{start}"name":"{name}",{kind}"{key}":'

    @cached_property
    def landmarks(self) -> re.Pattern[str]:
        """Finds a name, as its group, or else where arguments begin."""
        if self.is_an_object:
            return re.compile(f"{_NAMED}|{_BEFORE_ARGUMENTS}")
        after_name = re.escape(self.head(""))
        return re.compile(f"({NAME_PATTERN})(?={after_name})|{after_name}")

    def write(self, calls: Iterable[tuple[str, str]]) -> str:
        """Takes names and arguments."""
        before, _, after = self.call.partition("ARGUMENTS")
        written = (before.replace("NAME", name) + arguments + after for name, arguments in calls)
        return self.markers[0] + self.opening + self.between[0].join(written) + self.closing

    def grammar(self, arguments: Mapping[str, str], term: Callable[[str], str], *, parallel: bool) -> str:
        """In Lark, given each function's rule for its arguments, and how to write a tag or other text."""

        def spaced(*texts: str) -> str:
            """Any one of them, with any space before each of its parts."""
            parts = ([each for part in _TAG.split(text) if (each := part.strip())] for text in texts)
            ways = (" ".join(f"SPACE? {term(each)}" for each in way) or '""' for way in parts)
            return f"({' | '.join(ways)})"

        first = f"{spaced(*self.markers)} {spaced(self.opening)} SPACE? call"
        first += f" | {spaced(self.opening)} SPACE? bare_call" * self.may_omit_marker
        after = spaced(self.call.partition("ARGUMENTS")[2].removeprefix("}"))
        more = f"({spaced(*self.between)} SPACE? call {after})*" * parallel
        start = f"start: ({first}) {after} {more} {spaced(self.closing, *self.trailing)} SPACE?\n"
        if not self.is_an_object:
            heads = (f"{term(name)} {term(self.head(''))} SPACE? {rule}" for name, rule in arguments.items())
            return f"{start}call: {' | '.join(heads)}"
        rules = {json.dumps(f'"{name}"'): rule for name, rule in arguments.items()}
        named_first = " | ".join(
            f"{name} COMMA (TYPE COMMA)? ARGUMENTS {rule}" for name, rule in rules.items()
        )
        named_last = " | ".join(f"{rule} COMMA NAME {name}" for name, rule in rules.items())
        return (
            f"{start}named_first: NAME ({named_first})\narguments_first: ARGUMENTS ({named_last}){_AS_OBJECT}"
        )


_JSON_CALL = '{"name": "NAME", "arguments": ARGUMENTS}'

HERMES = CallFormat(
    markers=("<tool_call>",), call=_JSON_CALL + "\n</tool_call>", between=("\n<tool_call>\n",)
)
GRANITE = CallFormat(
    markers=("<|tool_call|>", "<tool_call>"),  # its template asks for the first, and 3.1 writes the second
    opening="[",
    call=_JSON_CALL,
    between=(", ",),
    closing="]",
    may_omit_marker=True,
)
LLAMA3 = CallFormat(
    markers=("<|python_tag|>",),
    call='{"name": "NAME", "parameters": ARGUMENTS}',
    between=("; ", "\n", ", ", "<|python_tag|>"),
    trailing=(";", ","),
    may_omit_marker=True,
)
MISTRAL_LIST = CallFormat(
    markers=("[TOOL_CALLS]",), opening="[", call=_JSON_CALL, between=(", ",), closing="]", id_length=9
)
MISTRAL = CallFormat(
    markers=("[TOOL_CALLS]",), call="NAME[ARGS]ARGUMENTS", between=("[TOOL_CALLS]",), id_length=9
)

# By vLLM's names for its parsers. Where a name has several, the template decides, or else the first.
CALL_FORMATS = {
    "hermes": (HERMES,),
    "granite": (GRANITE,),
    "granite4": (HERMES,),
    "llama3_json": (LLAMA3,),
    "mistral": (MISTRAL_LIST, MISTRAL),
}


class ThinkingFormat(NamedTuple):
    opening: str
    closing: str


RESPONSE_TAGS = ("<response>", "</response>")  # around what follows Granite 3.3's thinking
_THINK = ThinkingFormat("<think>", "</think>")
THINKING_FORMATS: dict[str, ThinkingFormat | None] = {
    **dict.fromkeys(("qwen3", "deepseek_r1", "deepseek_v3", "olmo3"), _THINK),
    "mistral": ThinkingFormat("[THINK]", "[/THINK]"),
    "granite": ThinkingFormat("Here is my thought process:", "Here is my response:"),
    "none": None,
}
