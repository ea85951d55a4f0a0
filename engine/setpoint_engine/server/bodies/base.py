"""What all bodies share: a field that would change the answer is either obeyed or refused by name."""

from functools import cache
from typing import Annotated, Any, ClassVar, TypeVar

from pydantic import BaseModel, ConfigDict, Field, model_validator

from setpoint_engine.server.bodies.limits import MAX_FIELDS

# These never change an answer.
_IGNORED = {
    *("user", "metadata", "store", "service_tier", "safety_identifier", "request_id", "session_id"),
    *("prompt_cache_key", "prompt_cache_retention", "prompt_cache_options", "cache_control", "cache_prompt"),
    *("parallel_tool_calls", "prediction", "include_reasoning", "keep_alive", "usage", "timeout"),
    *("guided_decoding_backend", "max_tool_calls", "client_metadata", "litellm_metadata"),
}
# Not supported, but clients send them with values that ask for nothing.
_NEUTRAL: dict[str, tuple[object, ...]] = {
    "bad_words": ([],),
    "continue_final_message": (False,),
    "function_call": ("none", "auto"),
    "return_tokens_as_token_ids": (False,),
    "spaces_between_special_tokens": (True,),
    "echo": (False,),
    "suffix": ("",),
    "tools": ([],),
    "verbosity": ("medium",),
    "documents": ([],),
    "early_stopping": (False,),
    "prefix": (False,),
    "partial": (False,),
    "functions": ([],),
    "tool_choice": ("none", "auto"),
    "modalities": (["text"],),
    "use_beam_search": (False,),
    "length_penalty": (1,),
    "background": (False,),
    "context_management": ([],),
    "top_logprobs": (0,),
    "truncation": ("disabled",),
    "return_token_strs": (False,),
}

Item = TypeVar("Item")
# Without fail_fast, a long list of wrong items would make as long a list of errors.
Items = Annotated[list[Item], Field(fail_fast=True)]
Int64 = Annotated[int, Field(ge=-(2**63), lt=2**64)]
TokenCount = Annotated[int, Field(ge=0, lt=2**31)]


class Body(BaseModel):
    model_config = ConfigDict(strict=True, allow_inf_nan=False)
    # The unknown fields that would change the answer. None means any, since it may be a misspelt setting.
    _refused: ClassVar[frozenset[str] | None] = None
    _reasons: ClassVar[dict[str, str]] = {}  # for those that clients are known to send

    @model_validator(mode="before")
    @classmethod
    def _refuse_the_unsupported(cls, fields: Any) -> Any:
        """Also drops nulls, which mean the default."""
        if not isinstance(fields, dict):
            raise ValueError("must be a JSON object")
        if len(fields) > MAX_FIELDS:
            raise ValueError(f"must have at most {MAX_FIELDS} fields")
        known, given = _names_in(cls), {}
        for name, value in fields.items():
            if value is None:
                continue
            if name in known:
                # Some clients write every number as a float.
                given[name] = int(value) if isinstance(value, float) and value.is_integer() else value
            elif cls._would_change_the_answer(name, value):
                reason = cls._reasons.get(name) or f"the fields here are {', '.join(known)}"
                raise UnsupportedFieldError(name[:64], f"is not supported; {reason}")
        return given

    @classmethod
    def _would_change_the_answer(cls, name: str, value: object) -> bool:
        is_suspect = name not in _IGNORED if cls._refused is None else name in cls._refused
        return is_suspect and value not in _NEUTRAL.get(name, ())


@cache
def _names_in(kind: type[BaseModel]) -> dict[str, None]:
    return dict.fromkeys(sorted(field.alias or name for name, field in kind.model_fields.items()))


class UnsupportedFieldError(ValueError):
    def __init__(self, name: str, reason: str) -> None:
        super().__init__(reason)
        self.name = name


class ModelBody(Body):
    model: str | None = None


class DetokenizeBody(ModelBody):
    tokens: Items[int]
