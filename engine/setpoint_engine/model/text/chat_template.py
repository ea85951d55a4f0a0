"""Renders a conversation with the checkpoint's Jinja template, in a sandbox."""

import json
import re
from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import Any, NoReturn

from jinja2 import Template, TemplateError
from jinja2.sandbox import ImmutableSandboxedEnvironment

from setpoint_engine.core.errors import RequestError, SettingError

_OPEN_END = "\ufdd2"  # which Unicode keeps for a program's own use


class ChatTemplate:
    def __init__(
        self, source: str | None, special_tokens: Mapping[str, str], tool_source: str | None = None
    ) -> None:
        """Some checkpoints have a second template for requests with tools."""
        self.default_source = source
        self.source = f"{source or ''}{tool_source or ''}"
        self.special_tokens = {name: each for name, each in special_tokens.items() if isinstance(each, str)}
        self._variables = special_tokens
        try:
            self._template = _compile(source) if source else None
            self._tool_template = _compile(tool_source) if tool_source else self._template
        except (TemplateError, TypeError) as error:
            raise SettingError(f"the model's chat template is broken: {error}") from None

    def render(self, messages: Sequence[Mapping[str, Any]], variables: Mapping[str, Any]) -> str:
        """The text already holds any BOS, so it is to be encoded without special tokens."""
        if (template := self._tool_template if variables.get("tools") else self._template) is None:
            raise RequestError("this model has no chat template; use /v1/completions", "messages")
        context = {"tools": None, "documents": None, **variables, **self._variables, "messages": messages}
        try:
            return template.render(context)
        except Exception as error:  # a template is a program, and can raise anything
            raise RequestError(f"the chat template refuses these messages: {error}", "messages") from None

    def render_open(self, messages: Sequence[Mapping[str, Any]], variables: Mapping[str, Any]) -> str:
        """Up to the end of the last message's content, for the model to go on from."""
        *earlier, last = messages
        marked = {**last, "content": f"{last['content']}{_OPEN_END} "}
        text, found, rest = self.render([*earlier, marked], variables).rpartition(_OPEN_END)
        if not found:
            problem = "the chat template leaves out the last message's end, so it can't be continued"
            raise RequestError(problem, "continue_final_message")
        return text if rest.startswith(" ") else text.rstrip()  # a template that trims would have


def _compile(source: str) -> Template:
    """With the options and helpers that templates on the hub are written against."""
    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    environment.filters["tojson"] = lambda value, **options: json.dumps(
        value, **{"ensure_ascii": False, **options}
    )
    environment.globals["raise_exception"] = _refuse
    environment.globals["strftime_now"] = lambda pattern: datetime.now().strftime(pattern)
    # `generation` blocks mark text for training, and print as they are.
    source = re.sub(
        r"({%[-+]?\s*)(end)?generation\b", lambda tag: tag[1] + ("endif" if tag[2] else "if true"), source
    )
    return environment.from_string(source)


def _refuse(message: str) -> NoReturn:
    raise TemplateError(message)
