"""The settings of a request that generates, whichever API it came by, and the body of a completion."""

import sys
from typing import Annotated, Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from setpoint_engine.model.grammar.trial import Kind
from setpoint_engine.server.bodies.base import (
    Body,
    Int64,
    Items,
    ModelBody,
    TokenCount,
    UnsupportedFieldError,
)
from setpoint_engine.server.bodies.limits import (
    MAX_LISTED_TOKENS,
    MAX_LOGPROBS,
    MAX_N,
    MAX_STOP_LENGTH,
    MAX_STOPS,
)
from setpoint_engine.server.bodies.structure import ResponseFormat, Structure, StructuredOutputs

_GUIDED: tuple[Kind, ...] = ("json", "regex", "choice", "grammar")


class StreamOptions(Body):
    _refused = frozenset()

    include_usage: bool = False
    continuous_usage_stats: bool = False


class SamplingBody(ModelBody):
    """Sampling fields left out take the model's own defaults."""

    min_tokens: TokenCount = 0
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
    structured_outputs: StructuredOutputs | None = None
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    priority: Int64 = 0
    cache_salt: str = Field("", max_length=1024)

    @field_validator("stop", mode="before")
    @classmethod
    def _one_stop_is_a_list(cls, stop: object) -> object:
        stops = [stop] if isinstance(stop, str) else stop
        return [each for each in stops if each != ""] if isinstance(stops, list) else stops

    @field_validator("logit_bias", mode="before")
    @classmethod
    def _count_biases_first(cls, biases: object) -> object:
        if isinstance(biases, dict) and len(biases) > MAX_LISTED_TOKENS:
            raise ValueError(f"must have at most {MAX_LISTED_TOKENS} entries")
        return biases


class GenerationBody(SamplingBody):
    """What a job is built from."""

    max_tokens: TokenCount | None = None
    max_completion_tokens: TokenCount | None = None
    best_of: int | None = None
    n: int = Field(1, ge=1, le=MAX_N)
    return_token_ids: bool = False
    truncate_prompt_tokens: int | None = Field(None, ge=-1, lt=2**31)  # -1 keeps all that fits
    truncation_side: Literal["left", "right"] | None = None
    response_format: ResponseFormat | None = None
    # vLLM's older spellings of `structured_outputs`.
    guided_json: Any = None
    guided_regex: str | None = None
    guided_choice: Items[str] | None = None
    guided_grammar: str | None = None

    @model_validator(mode="after")
    def _best_of_adds_nothing(self) -> Self:
        if self.best_of not in (None, self.n):
            raise UnsupportedFieldError("best_of", "is not supported, unless it equals n")
        return self

    @property
    def asked_tokens(self) -> int | None:
        return self.max_tokens if self.max_completion_tokens is None else self.max_completion_tokens

    def structures(self) -> list[Structure]:
        """All that the answer is asked to follow."""
        guided = ((kind, getattr(self, f"guided_{kind}")) for kind in _GUIDED)
        return [
            *(self.response_format.structures() if self.response_format else ()),
            *(self.structured_outputs.structures() if self.structured_outputs else ()),
            *(Structure(f"guided_{kind}", kind, value) for kind, value in guided if value is not None),
        ]

    def forget_input(self) -> int:
        """Lets go of what a job no longer needs once it is built. Returns the bytes of what it must keep."""
        self.response_format = self.structured_outputs = None
        self.guided_json = self.guided_regex = self.guided_choice = self.guided_grammar = None
        self.logit_bias, self.stop_token_ids = {}, []
        return 0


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
        keeps_text = self.echo and self.truncate_prompt_tokens is None
        self.prompt = [each if keeps_text and isinstance(each, str) else None for each in self.prompt]
        return super().forget_input() + sum(map(sys.getsizeof, self.prompt))
