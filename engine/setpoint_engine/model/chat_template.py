"""Renders a conversation with the checkpoint's Jinja template, in a sandbox."""

import json
import re
from collections.abc import Mapping, Sequence
from datetime import datetime
from pathlib import Path
from typing import Any, NoReturn

from jinja2 import Template, TemplateError
from jinja2.sandbox import ImmutableSandboxedEnvironment

from setpoint_engine.core.errors import RequestError, SettingError
from setpoint_engine.model.checkpoint import Checkpoint


class ChatTemplate:
    def __init__(self, checkpoint: Checkpoint) -> None:
        config = checkpoint.json("special_tokens_map.json", optional=True)
        config |= checkpoint.json("tokenizer_config.json", optional=True)
        self._special_tokens = {
            name: token["content"] if isinstance(token, dict) else token
            for name, token in config.items()
            if name.endswith("_token") and isinstance(token, str | dict)
        }
        file = checkpoint.folder / "chat_template.jinja"
        source = _read_text(file) if file.is_file() else config.get("chat_template")
        if isinstance(source, list):
            source = next((named["template"] for named in source if named["name"] == "default"), None)
        try:
            self._template = _compile(source) if source else None
        except TemplateError as error:
            raise SettingError(f"model {checkpoint.model!r}: its chat template is broken: {error}") from None

    def render(self, messages: Sequence[Mapping[str, Any]], variables: Mapping[str, Any]) -> str:
        """The text already holds any BOS, so it is to be encoded without special tokens."""
        if self._template is None:
            raise RequestError("this model has no chat template; use /v1/completions", "messages")
        context = {"tools": None, **variables, **self._special_tokens, "messages": messages}
        try:
            return self._template.render(context)
        except (TemplateError, TypeError, ValueError, LookupError) as error:
            raise RequestError(f"the chat template refuses these messages: {error}", "messages") from None


def _read_text(file: Path) -> str:
    try:
        return file.read_text(json.detect_encoding(file.read_bytes()))
    except UnicodeDecodeError:
        raise SettingError(f"{file} must be saved as UTF-8") from None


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
