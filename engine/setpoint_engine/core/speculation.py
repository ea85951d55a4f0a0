"""Where drafts come from, as vLLM's `--speculative-config` says it."""

import json
from dataclasses import dataclass
from enum import StrEnum
from typing import Any, Self

from setpoint_engine.core.errors import SettingError


class Method(StrEnum):
    NGRAM = "ngram"
    DRAFT = "draft"


_METHODS = {
    "ngram": Method.NGRAM,
    "[ngram]": Method.NGRAM,
    "draft": Method.DRAFT,
    "draft_model": Method.DRAFT,
}
_KEYS: dict[Method, dict[str, type]] = {
    Method.NGRAM: {"prompt_lookup_min": int, "prompt_lookup_max": int},
    Method.DRAFT: {"model": str, "revision": str},
}
_EXAMPLE = '{"method": "ngram"} or {"method": "draft_model", "model": "ID"}'
_SHORTEST_MATCH, _LONGEST_MATCH = 2, 8


@dataclass(frozen=True)
class Speculation:
    method: Method
    model: str | None = None
    revision: str | None = None
    # The lengths of the run of tokens that is looked up.
    prompt_lookup_min: int = _SHORTEST_MATCH
    prompt_lookup_max: int = _LONGEST_MATCH
    num_speculative_tokens: int | None = None  # the knob's starting value

    @classmethod
    def parse(cls, text: str) -> Self:
        try:
            given = {key: value for key, value in json.loads(text).items() if value is not None}
        except (ValueError, AttributeError, RecursionError):
            raise SettingError(f"--speculative-config must be a JSON object, such as {_EXAMPLE}") from None
        if given.get("model") in ("ngram", "[ngram]"):
            given.setdefault("method", given.pop("model"))
        if not (method := _METHODS.get(name := str(given.pop("method", "draft_model")))):
            raise SettingError(
                f"--speculative-config: method must be ngram or draft_model; for {name[:64]!r}, "
                "set `runtime: vllm` in a manifest"
            )
        _check_keys(method, given)
        given.setdefault("prompt_lookup_max", max(_LONGEST_MATCH, given.get("prompt_lookup_min", 1)))
        given.setdefault("prompt_lookup_min", min(_SHORTEST_MATCH, given["prompt_lookup_max"]))
        if not 1 <= given["prompt_lookup_min"] <= given["prompt_lookup_max"]:
            raise SettingError("--speculative-config: prompt_lookup_min must be from 1 to prompt_lookup_max")
        if method is Method.DRAFT and not given.get("model"):
            raise SettingError(f"--speculative-config needs a method or a model, as in {_EXAMPLE}")
        return cls(method, **given)


def _check_keys(method: Method, given: dict[str, Any]) -> None:
    kinds = _KEYS[method] | {"num_speculative_tokens": int}
    for key, value in given.items():
        if key not in kinds:
            raise SettingError(f"--speculative-config: {method} takes {', '.join(kinds)}, not {key[:64]!r}")
        if type(value) is not kinds[key]:
            kind = "a whole number" if kinds[key] is int else "a string"
            raise SettingError(f"--speculative-config: {key} must be {kind}, not {value!r:.64}")
