"""Builds a request's generations. It may tokenize and compile grammars, so it runs on a worker thread."""

from dataclasses import dataclass, replace
from itertools import count
from typing import Any

from pydantic_core import to_json

from setpoint_engine.core.errors import RequestError
from setpoint_engine.core.request import Request
from setpoint_engine.model.detokenizer import Detokenizer, StopStrings
from setpoint_engine.model.grammar import Grammar
from setpoint_engine.model.loading import LoadedModel
from setpoint_engine.model.sampling import Sampler, SamplingParams
from setpoint_engine.server.engine import Job
from setpoint_engine.server.generation import Generation
from setpoint_engine.server.prompts import checked_ids, encode_conversation, encode_prompt
from setpoint_engine.server.protocol import (
    MAX_CHOICES,
    MAX_SCHEMA_BYTES,
    ChatBody,
    CompletionBody,
    GenerationBody,
)

_COMPLETION_TOKENS = 16  # OpenAI's default for /v1/completions
_request_ids = count()


@dataclass(frozen=True)
class JobBuilder:
    model: LoadedModel
    longest_request: int
    trace_id: str
    arrival: float

    def completion(self, body: CompletionBody) -> Job:
        if len(body.prompt) * body.n > MAX_CHOICES:
            raise RequestError(f"prompts times n must be at most {MAX_CHOICES}", "prompt")
        special = body.add_special_tokens
        prompts = [encode_prompt(self.model, prompt, add_special_tokens=special) for prompt in body.prompt]
        scores_prompt = body.echo and body.logprobs is not None
        params = replace(self._params(body), logprobs=body.logprobs, scores_prompt=scores_prompt)
        # Echo alone needs a step all the same. Its one token is left out of the response.
        max_tokens = 1 if body.echo and asked_tokens(body) == 0 else asked_tokens(body)
        return self._job(body, prompts, params, max_tokens, _COMPLETION_TOKENS)

    def chat(self, body: ChatBody) -> Job:
        if body.top_logprobs and not body.logprobs:
            raise RequestError("top_logprobs needs logprobs to be true", "top_logprobs")
        params = replace(self._params(body), logprobs=body.top_logprobs if body.logprobs else None)
        default = self.model.generation_defaults.get("max_new_tokens", self.longest_request)
        return self._job(body, [encode_conversation(self.model, body)], params, asked_tokens(body), default)

    def _job(
        self,
        body: GenerationBody,
        prompts: list[list[int]],
        params: SamplingParams,
        asked: int | None,
        default: int,
    ) -> Job:
        if asked == 0:
            raise RequestError("max_tokens must be at least 1", "max_tokens")
        grammar = self._grammar(body)
        families = []
        for prompt in prompts:
            max_tokens = asked or max(
                1, min(max(default, body.min_tokens), self.longest_request - len(prompt))
            )
            if body.min_tokens > max_tokens:
                raise RequestError(f"min_tokens must be at most max_tokens ({max_tokens})", "min_tokens")
            samplers = [
                Sampler(params, prompt, choice=choice, grammar=grammar.copy() if grammar else None)
                for choice in range(body.n)
            ]
            families.append([self._generation(body, prompt, max_tokens, sampler) for sampler in samplers])
        return Job(families)

    def _generation(
        self, body: GenerationBody, prompt: list[int], max_tokens: int, sampler: Sampler
    ) -> Generation:
        reads_cache = not sampler.params.scores_prompt
        # A completion goes on from its prompt's text; a chat answer starts afresh.
        after = prompt if isinstance(body, CompletionBody) else []
        return Generation(
            Request(
                next(_request_ids), list(prompt), max_tokens, body.priority, body.cache_salt, reads_cache
            ),
            sampler,
            Detokenizer(self.model.tokenizer, after, skip_special=body.skip_special_tokens),
            StopStrings(body.stop, keep=body.include_stop_str_in_output),
            keeps_stop_token=body.include_stop_str_in_output,
            trace_id=self.trace_id,
            arrival=self.arrival,
        )

    def _params(self, body: GenerationBody) -> SamplingParams:
        defaulted = {"temperature", "top_p", "top_k", "min_p", "repetition_penalty"}
        chosen = self.model.generation_defaults | body.model_dump(include=defaulted, exclude_none=True)
        biased: list[Any] = [
            int(key) if key.isdecimal() and len(key) < 10 else key for key in body.logit_bias
        ]
        stops = frozenset(checked_ids(self.model, body.stop_token_ids, "stop_token_ids"))
        return SamplingParams(
            **{name: value for name, value in chosen.items() if name in defaulted},
            presence_penalty=body.presence_penalty,
            frequency_penalty=body.frequency_penalty,
            logit_bias=dict(
                zip(checked_ids(self.model, biased, "logit_bias"), body.logit_bias.values(), strict=True)
            ),
            seed=body.seed,
            min_tokens=body.min_tokens,
            stop_token_ids=stops if body.ignore_eos else stops | self.model.eos_token_ids,
        )

    def _grammar(self, body: GenerationBody) -> Grammar | None:
        wanted, param = body.response_format, "response_format"
        if wanted is None or wanted.type == "text":
            return None
        if body.ignore_eos or body.min_tokens:
            raise RequestError(
                "response_format decides where the answer ends: drop ignore_eos and min_tokens", param
            )
        if wanted.type == "json_object":
            return self.model.grammars.compile({"type": "object"})
        if wanted.json_schema is None:
            raise RequestError("response_format.json_schema is required with that type", param)
        if len(to_json(wanted.json_schema.definition)) > MAX_SCHEMA_BYTES:
            raise RequestError(
                f"response_format's schema must be at most {MAX_SCHEMA_BYTES >> 10} KiB", param
            )
        return self.model.grammars.compile(wanted.json_schema.definition)


def asked_tokens(body: GenerationBody) -> int | None:
    return body.max_tokens if body.max_completion_tokens is None else body.max_completion_tokens
