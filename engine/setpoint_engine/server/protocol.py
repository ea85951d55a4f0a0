"""The request bodies that the API takes, and their limits."""

import sys
from functools import cache
from typing import Annotated, Any, ClassVar, Literal, Self, TypeVar

from pydantic import BaseModel, ConfigDict, Field, field_validator, model_validator

from setpoint_engine.core.wire import TEXT_BODY_BYTES

MAX_BODY_BYTES = TEXT_BODY_BYTES
MAX_BODY_CONTAINERS, MAX_BODY_STRINGS = 1 << 15, 1 << 17
MAX_UNSENT_BYTES = 32 << 20  # of one answer, packed
MAX_N = 128
MAX_CHOICES = 1024  # prompts times n
MAX_PROMPT_TOKENS = 1 << 21  # over all choices
MAX_LOGPROB_ENTRIES = 1 << 21  # in one response
MAX_STOPS = 64
MAX_STOP_LENGTH = 1024
MAX_LISTED_TOKENS = 4096  # in logit_bias and stop_token_ids
MAX_LOGPROBS = 20
MAX_MESSAGES = 4096
MAX_SCHEMA_BYTES = 128 << 10
_MAX_FIELDS = 64

# These never change an answer.
_IGNORED = {
    *("user", "metadata", "store", "service_tier", "safety_identifier", "request_id", "session_id"),
    *("prompt_cache_key", "prompt_cache_retention", "prompt_cache_options", "cache_control", "cache_prompt"),
    *("parallel_tool_calls", "prediction", "include_reasoning", "keep_alive", "usage", "timeout"),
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
    "tool_calls": ([],),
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

    @model_validator(mode="before")
    @classmethod
    def _refuse_the_unsupported(cls, fields: Any) -> Any:
        """Also drops nulls, which mean the default."""
        if not isinstance(fields, dict):
            raise ValueError("must be a JSON object")
        if len(fields) > _MAX_FIELDS:
            raise ValueError(f"must have at most {_MAX_FIELDS} fields")
        known, given = _names_in(cls), {}
        for name, value in fields.items():
            if value is None:
                continue
            if name in known:
                # Some clients write every number as a float.
                given[name] = int(value) if isinstance(value, float) and value.is_integer() else value
            elif cls._would_change_the_answer(name, value):
                raise UnsupportedFieldError(
                    name[:64], f"is not supported; the fields here are {', '.join(known)}"
                )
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


class StreamOptions(Body):
    _refused = frozenset()

    include_usage: bool = False
    continuous_usage_stats: bool = False


class JsonSchema(Body):
    name: str = ""
    description: str = ""
    strict: bool = False
    definition: dict[str, Any] = Field({"type": "object"}, alias="schema")


class ResponseFormat(Body):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None


class ModelBody(Body):
    model: str | None = None


class GenerationBody(ModelBody):
    """Sampling fields left out take the model's own defaults."""

    max_tokens: TokenCount | None = None
    max_completion_tokens: TokenCount | None = None
    min_tokens: TokenCount = 0
    best_of: int | None = None
    n: int = Field(1, ge=1, le=MAX_N)
    temperature: float | None = Field(None, ge=0, le=100)
    top_p: float | None = Field(None, ge=0, le=1)
    top_k: int | None = Field(None, ge=-1, lt=2**31)
    min_p: float | None = Field(None, ge=0, le=1)
    presence_penalty: float = Field(0, ge=-2, le=2)
    frequency_penalty: float = Field(0, ge=-2, le=2)
    repetition_penalty: float | None = Field(None, ge=0.01, le=100)
    logit_bias: dict[str, Annotated[float, Field(ge=-100, le=100)]] = {}
    seed: Int64 | None = None
    stop: Items[Annotated[str, Field(max_length=MAX_STOP_LENGTH)]] = Field([], max_length=MAX_STOPS)
    stop_token_ids: Items[int] = Field([], max_length=MAX_LISTED_TOKENS)
    include_stop_str_in_output: bool = False
    ignore_eos: bool = False
    skip_special_tokens: bool = True
    response_format: ResponseFormat | None = None
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    return_token_ids: bool = False
    priority: Int64 = 0
    cache_salt: str = Field("", max_length=1024)

    @field_validator("stop", mode="before")
    @classmethod
    def _one_stop_is_a_list(cls, stop: object) -> object:
        stops = [stop] if isinstance(stop, str) else stop
        return [each for each in stops if each != ""] if isinstance(stops, list) else stops

    @model_validator(mode="after")
    def _best_of_adds_nothing(self) -> Self:
        if self.best_of not in (None, self.n):
            raise UnsupportedFieldError("best_of", "is not supported, unless it equals n")
        return self

    @property
    def asked_tokens(self) -> int | None:
        return self.max_tokens if self.max_completion_tokens is None else self.max_completion_tokens

    def forget_input(self) -> int:
        """Lets go of what a job no longer needs once it is built. Returns the bytes of what it must keep."""
        self.response_format, self.logit_bias, self.stop_token_ids = None, {}, []
        return 0

    @field_validator("logit_bias", mode="before")
    @classmethod
    def _count_biases_first(cls, biases: object) -> object:
        if isinstance(biases, dict) and len(biases) > MAX_LISTED_TOKENS:
            raise ValueError(f"must have at most {MAX_LISTED_TOKENS} entries")
        return biases


class CompletionBody(GenerationBody):
    prompt: list[Any]  # each a string or a list of token ids
    echo: bool = False
    logprobs: int | None = Field(None, ge=0, le=MAX_LOGPROBS)
    add_special_tokens: bool = True

    @field_validator("prompt", mode="before")
    @classmethod
    def _one_prompt_is_a_list(cls, prompt: object) -> object:
        if not isinstance(prompt, str | list):
            raise ValueError("must be a string, a list of token ids, or a list of either")
        return (
            prompt if isinstance(prompt, list) and prompt and isinstance(prompt[0], str | list) else [prompt]
        )

    def forget_input(self) -> int:
        self.prompt = [each if self.echo and isinstance(each, str) else None for each in self.prompt]
        return super().forget_input() + sum(map(sys.getsizeof, self.prompt))


class Message(Body):
    """Clients send back what they were given, with whatever they or another server added to it."""

    _refused = frozenset({"tool_calls", "function_call", "audio", "images", "prefix", "partial"})

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | None = None
    refusal: str | None = None
    reasoning_content: Any = None
    name: str | None = None
    tool_call_id: str | None = None

    @model_validator(mode="after")
    def _needs_content(self) -> Self:
        if self.role != "assistant" and self.content is None:
            raise ValueError("must have content")
        return self

    @field_validator("content", mode="before")
    @classmethod
    def _parts_are_joined(cls, content: object) -> object:
        if isinstance(content, list):
            return "\n".join(text for part in content if (text := _text_of(part)) is not None)
        if not isinstance(content, str):
            raise ValueError("must be a string or a list of text parts")
        return content

    def for_template(self) -> dict[str, str]:
        optional = {
            "name": self.name,
            "tool_call_id": self.tool_call_id,
            "reasoning_content": self.reasoning_content,
        }
        return {key: value for key, value in optional.items() if isinstance(value, str)} | {
            "role": "system" if self.role == "developer" else self.role,
            "content": self.content or self.refusal or "",
        }


def _text_of(part: object) -> str | None:
    match part:
        case {"type": "text" | "input_text" | "output_text", "text": str(text)}:
            return text
        case {"type": "refusal", "refusal": str(text)}:
            return text
        case {"type": "thinking" | "redacted_thinking" | "reasoning"}:
            return None
        case {"type": str(kind)} if kind != "text":
            raise UnsupportedFieldError(kind[:64], "is not supported; a part must be text")
    raise ValueError('must have parts such as {"type": "text", "text": "Hello"}')


class Conversation(Body):
    messages: Items[Message] = Field([], max_length=MAX_MESSAGES)
    add_generation_prompt: bool = True
    add_special_tokens: bool | None = None  # by default not to messages, whose template writes them
    chat_template_kwargs: dict[str, Any] = {}
    reasoning_effort: str | None = Field(None, max_length=64)

    def template_variables(self) -> dict[str, Any]:
        """A template that has no use for a variable ignores it."""
        effort = {
            "reasoning_effort": self.reasoning_effort,
            "enable_thinking": self.reasoning_effort != "none",
        }
        variables = (effort if self.reasoning_effort else {}) | self.chat_template_kwargs
        return variables | {"add_generation_prompt": self.add_generation_prompt}


class ChatBody(GenerationBody, Conversation):
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=MAX_LOGPROBS)

    def forget_input(self) -> int:
        self.messages, self.chat_template_kwargs = [], {}
        return super().forget_input()


class TokenizeBody(ModelBody, Conversation):
    prompt: str | None = None


class DetokenizeBody(ModelBody):
    tokens: Items[int]
