"""How each family of models writes its calls and its thinking. A new family is one more description."""

import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

NAME_PATTERN = r"[A-Za-z0-9_.:/-]{1,128}"  # of a function
_TAG = re.compile(r"(<[^<>\s]+>|\[[A-Z_]+\])")


@dataclass(frozen=True, kw_only=True)
class CallFormat:
    """Calls are written as: a marker, `opening`, each `call` with `between` them, and `closing`."""

    markers: tuple[str, ...]
    call: str
    opening: str = ""
    between: str
    closing: str = ""
    may_omit_marker: bool = False  # where calls are the whole answer
    id_length: int | None = None  # in letters and digits, where the template insists on one

    @cached_property
    def tags(self) -> frozenset[str]:
        """Whatever a vocabulary may have a token of its own for."""
        return frozenset(_TAG.findall(" ".join([*self.markers, self.call, self.between, self.closing])))

    def head(self, name: str) -> str:
        """A call as far as its arguments."""
        return self.call.partition("ARGUMENTS")[0].rstrip().replace("NAME", name)

    @cached_property
    def head_pattern(self) -> re.Pattern[str]:
        return re.compile(re.escape(self.head("NAME")).replace("NAME", f"({NAME_PATTERN})"))

    def write(self, calls: Iterable[tuple[str, str]]) -> str:
        """Takes names and arguments."""
        before, _, after = self.call.partition("ARGUMENTS")
        written = (before.replace("NAME", name) + arguments + after for name, arguments in calls)
        return self.markers[0] + self.opening + self.between.join(written) + self.closing

    def grammar(self, arguments: Mapping[str, str], term: Callable[[str], str], *, parallel: bool) -> str:
        """In Lark, given each function's rule for its arguments, and how to write a tag or other text."""

        def terms(text: str) -> str:
            return " ".join(map(term, filter(None, _TAG.split(text))))

        marker = f"(({' | '.join(map(terms, self.markers))}) GAP?)" + "?" * self.may_omit_marker
        more = f"({terms(self.between)} call)*" * parallel
        heads = (f'{terms(self.head(name))} " "? {rule}' for name, rule in arguments.items())
        return (
            f"start: {marker} {terms(self.opening)} call {more} {terms(self.closing)} GAP?\n"
            f"call: ({' | '.join(heads)}) {terms(self.call.partition('ARGUMENTS')[2])}\n"
            "GAP: /[ \\n]{1,2}/\n"
        )


_JSON_CALL = '{"name": "NAME", "arguments": ARGUMENTS}'

HERMES = CallFormat(markers=("<tool_call>",), call=_JSON_CALL + "\n</tool_call>", between="\n<tool_call>\n")
GRANITE = CallFormat(
    markers=("<|tool_call|>", "<tool_call>"),  # its template asks for the first, and 3.1 writes the second
    opening="[",
    call=_JSON_CALL,
    between=", ",
    closing="]",
    may_omit_marker=True,
)
LLAMA3 = CallFormat(
    markers=("<|python_tag|>",),
    call='{"name": "NAME", "parameters": ARGUMENTS}',
    between="; ",
    may_omit_marker=True,
)
MISTRAL_LIST = CallFormat(
    markers=("[TOOL_CALLS]",), opening="[", call=_JSON_CALL, between=", ", closing="]", id_length=9
)
MISTRAL = CallFormat(
    markers=("[TOOL_CALLS]",), call="NAME[ARGS]ARGUMENTS", between="[TOOL_CALLS]", id_length=9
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


_THINK = ThinkingFormat("<think>", "</think>")
THINKING_FORMATS: dict[str, ThinkingFormat | None] = {
    **dict.fromkeys(("qwen3", "deepseek_r1", "deepseek_v3", "olmo3"), _THINK),
    "mistral": ThinkingFormat("[THINK]", "[/THINK]"),
    "granite": ThinkingFormat("Here is my thought process:", "Here is my response:"),
    "none": None,
}
