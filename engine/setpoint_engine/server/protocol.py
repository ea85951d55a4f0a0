"""The request bodies that the API takes, and their limits."""

from typing import Annotated, Any, Literal, Self, TypeVar

from pydantic import BaseModel, ConfigDict, Field, field_validator, model_validator

MAX_BODY_BYTES = 4 << 20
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
_IGNORED = {"user", "metadata", "store", "service_tier", "safety_identifier", "request_id"} | {
    "prompt_cache_key",
    "prompt_cache_retention",
    "parallel_tool_calls",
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
    "annotations": ([],),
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

    @model_validator(mode="before")
    @classmethod
    def _refuse_the_unsupported(cls, fields: Any) -> Any:
        """Also drops nulls, which mean the default."""
        if not isinstance(fields, dict):
            raise ValueError("must be a JSON object")
        if len(fields) > _MAX_FIELDS:
            raise ValueError(f"must have at most {_MAX_FIELDS} fields")
        known = [field.alias or name for name, field in cls.model_fields.items()]
        for name, value in fields.items():
            if not (name in known or name in _IGNORED or value is None or value in _NEUTRAL.get(name, ())):
                reason = f"is not supported; the fields here are {', '.join(sorted(known))}"
                raise UnsupportedFieldError(name[:64], reason)
        given = {name: value for name, value in fields.items() if name in known and value is not None}
        # Some clients write every number as a float.
        return given | {name: int(x) for name, x in given.items() if isinstance(x, float) and x.is_integer()}


class UnsupportedFieldError(ValueError):
    def __init__(self, name: str, reason: str) -> None:
        super().__init__(reason)
        self.name = name


class StreamOptions(Body):
    include_usage: bool = False
    continuous_usage_stats: bool = False
    include_obfuscation: bool = False


class JsonSchema(Body):
    name: str = ""
    description: str = ""
    strict: bool = True
    definition: dict[str, Any] = Field(alias="schema")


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


class TextPart(Body):
    type: Literal["text"]
    text: str


class Message(Body):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Items[TextPart] = Field([], max_length=MAX_MESSAGES)
    name: str | None = None
    tool_call_id: str | None = None

    @model_validator(mode="after")
    def _needs_content(self) -> Self:
        if self.role != "assistant" and "content" not in self.model_fields_set:
            raise ValueError("must have content")
        return self

    @field_validator("content", mode="before")
    @classmethod
    def _text_is_one_part(cls, content: object) -> object:
        if isinstance(content, str):
            return [{"type": "text", "text": content}]
        if not isinstance(content, list):
            raise ValueError("must be a string or a list of text parts")
        return content

    def for_template(self) -> dict[str, str]:
        return self.model_dump(include={"name", "tool_call_id"}, exclude_none=True) | {
            "role": "system" if self.role == "developer" else self.role,
            "content": "\n".join(part.text for part in self.content),
        }


class Conversation(Body):
    messages: Items[Message] = Field([], max_length=MAX_MESSAGES)
    add_generation_prompt: bool = True
    add_special_tokens: bool | None = None  # by default not to messages, whose template writes them
    chat_template_kwargs: dict[str, Any] = {}


class ChatBody(GenerationBody, Conversation):
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=MAX_LOGPROBS)


class TokenizeBody(ModelBody, Conversation):
    prompt: str | None = None


class DetokenizeBody(ModelBody):
    tokens: Items[int]
