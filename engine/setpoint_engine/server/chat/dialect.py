"""Finds out which formats a model speaks, by having its own template write a call."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from setpoint_engine.core.errors import RequestError
from setpoint_engine.model.text.chat_template import ChatTemplate
from setpoint_engine.model.text.tokenizer import Tokenizer
from setpoint_engine.server.chat.formats import (
    CALL_FORMATS,
    RESPONSE_TAGS,
    THINKING_FORMATS,
    CallFormat,
    ThinkingFormat,
)

_FIRST_SURROGATE = 0xD800
_OFFERED, _CALLED = "offered_in_a_probe", "called_in_a_probe"
_PARAMETERS = {"type": "object", "properties": {"x": {"type": "string", "description": "x"}}, "required": []}
_TOOL = {"type": "function", "function": {"name": _OFFERED, "description": "x", "parameters": _PARAMETERS}}


@dataclass(frozen=True, kw_only=True)
class Dialect:
    calls: CallFormat | None = None
    thinking: ThinkingFormat | None = None
    response_tags: tuple[str, ...] = ()
    shows_tools: bool = False  # of the template, as are the next two
    writes_calls: bool = False
    writes_parallel_calls: bool = False
    tag_tokens: dict[str, int]  # the formats' tags that the vocabulary has a token for
    control_tags: tuple[str, ...] = ()  # those, and the other tokens that give a prompt its structure

    def call_format(self) -> CallFormat:
        if not self.shows_tools:
            raise RequestError("tools can't be used: this model's chat template has no tools", "tools")
        if not self.calls:
            raise RequestError(
                "tools can't be used: this model's way of writing calls isn't known here; "
                "start the engine with --tool-call-parser, or use `runtime: vllm`",
                "tools",
            )
        return self.calls

    @cached_property
    def signs(self) -> dict[int, str]:
        """What a reader sees for a tag's token. No text has a surrogate, so spelling a tag can't forge it."""
        return {token: chr(_FIRST_SURROGATE + i) for i, token in enumerate(self.tag_tokens.values())}

    def as_seen(self, tag: str) -> str:
        return self.signs[self.tag_tokens[tag]] if tag in self.tag_tokens else tag

    def lark_term(self, text: str) -> str:
        return f"<[{self.tag_tokens[text]}]>" if text in self.tag_tokens else json.dumps(text)


def recognise(
    template: ChatTemplate, tokenizer: Tokenizer, call_parser: str | None, reasoning_parser: str | None
) -> Dialect:
    """The two parsers' names overrule what the template shows."""
    one_call, two_calls = _probe(template, calls=1), _probe(template, calls=2)
    offered = _probe(template, calls=0)
    named = CALL_FORMATS[call_parser] if call_parser else ()
    candidates = named or [each for formats in CALL_FORMATS.values() for each in formats]
    calls = next(_fitting(candidates, one_call if _CALLED in one_call else None, template.source), None)
    calls = calls or next(iter(named), None)

    in_template = (
        each for each in THINKING_FORMATS.values() if each and any(tag in template.source for tag in each)
    )
    thinking = THINKING_FORMATS[reasoning_parser] if reasoning_parser else next(in_template, None)

    response_tags = RESPONSE_TAGS if thinking and RESPONSE_TAGS[0] in template.source else ()

    added = tokenizer.added_tokens
    tags = {*(calls.tags if calls else ()), *(thinking or ()), *response_tags}
    in_prompts = {*tags, *template.special_tokens.values(), *filter(template.source.__contains__, added)}
    return Dialect(
        calls=calls,
        thinking=thinking,
        response_tags=response_tags,
        shows_tools=_OFFERED in offered,
        writes_calls=_CALLED in one_call,
        writes_parallel_calls=two_calls.count(_CALLED) > one_call.count(_CALLED),
        tag_tokens={tag: added[tag] for tag in sorted(tags) if tag in added},
        control_tags=tuple(sorted(tag for tag in in_prompts if tag in added and len(tag.strip()) > 1)),
    )


def _fitting(formats: Sequence[CallFormat], with_call: str | None, source: str) -> Iterator[CallFormat]:
    """Best first. Several formats share a marker, so a call that the template wrote says more."""
    if with_call is None:
        yield from (each for each in formats if each.markers[0] in source)
        return
    written, heads = without_spaces(with_call), {each: each.opening + each.head(_CALLED) for each in formats}
    yield from (each for each in formats if without_spaces(each.markers[0] + heads[each]) in written)
    # One of Mistral's templates puts the call's id between the name and the arguments. Its model doesn't.
    yield from (each for each in formats if not each.is_an_object and each.markers[0] + _CALLED in written)
    yield from (each for each in formats if each.may_omit_marker and without_spaces(heads[each]) in written)


def without_spaces(text: str) -> str:
    return "".join(text.split())


def _probe(template: ChatTemplate, calls: int) -> str:
    """A conversation with a tool and that many calls, or nothing if the template refuses it."""
    function, ids = {"name": _CALLED, "arguments": {"x": "x"}}, [f"{index:09}" for index in range(calls)]
    messages: list[dict[str, Any]] = [{"role": "user", "content": "x"}]
    if calls:
        written = [{"id": each, "type": "function", "function": function} for each in ids]
        messages.append({"role": "assistant", "content": "", "tool_calls": written})
        messages += [{"role": "tool", "content": "x", "tool_call_id": each} for each in ids]
    try:
        return template.render(messages, {"tools": [_TOOL], "add_generation_prompt": True})
    except RequestError:
        return ""
