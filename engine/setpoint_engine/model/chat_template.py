"""Renders a conversation with the checkpoint's Jinja template, in a sandbox."""

import json
import re
from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import Any, NoReturn

from jinja2 import Template, TemplateError
from jinja2.sandbox import ImmutableSandboxedEnvironment

from setpoint_engine.core.errors import RequestError, SettingError


class ChatTemplate:
    def __init__(self, source: str | None, special_tokens: Mapping[str, str]) -> None:
        self._special_tokens = special_tokens
        try:
            self._template = _compile(source) if source else None
        except (TemplateError, TypeError) as error:
            raise SettingError(f"the model's chat template is broken: {error}") from None

    def render(self, messages: Sequence[Mapping[str, Any]], variables: Mapping[str, Any]) -> str:
        """The text already holds any BOS, so it is to be encoded without special tokens."""
        if self._template is None:
            raise RequestError("this model has no chat template; use /v1/completions", "messages")
        context = {
            "tools": None,
            "documents": None,
            **variables,
            **self._special_tokens,
            "messages": messages,
        }
        try:
            return self._template.render(context)
        except (TemplateError, TypeError, ValueError, LookupError) as error:
            raise RequestError(f"the chat template refuses these messages: {error}", "messages") from None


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
