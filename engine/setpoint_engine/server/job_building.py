"""Builds a request's generations. It tokenizes, so it runs on a worker thread."""

import sys
from dataclasses import dataclass, field, replace
from itertools import count
from typing import Any

from setpoint_engine.core.errors import RequestError
from setpoint_engine.core.request import Request
from setpoint_engine.model.detokenizer import Detokenizer, StopStrings
from setpoint_engine.model.grammar import Grammar
from setpoint_engine.model.loading import LoadedModel
from setpoint_engine.model.sampling import Sampler, SamplingParams
from setpoint_engine.server.caller import Caller
from setpoint_engine.server.generation import Generation
from setpoint_engine.server.job import Job
from setpoint_engine.server.prompts import check_length, checked_ids, encode_conversation, encode_prompt
from setpoint_engine.server.protocol import (
    MAX_CHOICES,
    MAX_LOGPROB_ENTRIES,
    MAX_PROMPT_TOKENS,
    ChatBody,
    CompletionBody,
    GenerationBody,
)

_COMPLETION_TOKENS = 16  # OpenAI's default for /v1/completions
_DEFAULTED = {"temperature", "top_p", "top_k", "min_p", "repetition_penalty"}
_request_ids = count()


@dataclass(frozen=True)
class JobBuilder:
    model: LoadedModel
    trace_id: str = ""
    arrival: float = 0.0
    caller: Caller = field(default_factory=Caller)

    def completion(self, body: CompletionBody, grammar: Grammar | None = None) -> Job:
        if len(body.prompt) * body.n > MAX_CHOICES:
            raise RequestError(f"prompts times n must be at most {MAX_CHOICES}", "prompt")
        special = body.add_special_tokens
        prompts = [encode_prompt(self.model, prompt, add_special_tokens=special) for prompt in body.prompt]
        scores_prompt = body.echo and body.logprobs is not None
        params = replace(self._params(body), logprobs=body.logprobs, scores_prompt=scores_prompt)
        max_tokens = _COMPLETION_TOKENS if body.asked_tokens is None else body.asked_tokens
        # Echo alone needs a step all the same. Its one token is left out of the response.
        return self._job(body, prompts, params, grammar, max(max_tokens, body.echo))

    def chat(self, body: ChatBody, grammar: Grammar | None = None) -> Job:
        if body.top_logprobs and not body.logprobs:
            raise RequestError("top_logprobs needs logprobs to be true", "top_logprobs")
        params = replace(self._params(body), logprobs=body.top_logprobs if body.logprobs else None)
        prompt = encode_conversation(self.model, body)
        check_length(self.model, len(prompt), "messages")
        default = self.model.generation.max_new_tokens or self.model.max_model_len
        return self._job(
            body, [prompt], params, grammar, default if body.asked_tokens is None else body.asked_tokens
        )

    def _job(
        self,
        body: GenerationBody,
        prompts: list[list[int]],
        params: SamplingParams,
        grammar: Grammar | None,
        max_tokens: int,
    ) -> Job:
        if max_tokens == 0:
            raise RequestError("max_tokens must be at least 1", "max_tokens")
        if sum(map(len, prompts)) * body.n > MAX_PROMPT_TOKENS:
            raise RequestError(f"prompt tokens times n must be at most {MAX_PROMPT_TOKENS}", "n")
        affordable = _tokens_within_logprob_limit(prompts, body.n, params)
        if is_default := body.asked_tokens is None:
            max_tokens = max(1, body.min_tokens, min(max_tokens, affordable))
        if max_tokens > affordable:
            message = (
                f"a response may hold at most {MAX_LOGPROB_ENTRIES} logprobs: lower logprobs, max_tokens or n"
            )
            raise RequestError(message, "logprobs")
        if body.min_tokens > max_tokens:
            raise RequestError(f"min_tokens must be at most max_tokens ({max_tokens})", "min_tokens")

        families = []
        for prompt in prompts:
            leader = Sampler(params, prompt, grammar)
            samplers = [leader, *map(leader.sibling, range(1, body.n))]
            families.append([self._generation(body, prompt, max_tokens, sampler) for sampler in samplers])
        return Job(families, length_gives_way=is_default)

    def _generation(
        self, body: GenerationBody, prompt: list[int], max_tokens: int, sampler: Sampler
    ) -> Generation:
        reads_cache = not sampler.params.scores_prompt
        # A completion goes on from its prompt's text; a chat answer starts afresh.
        after = prompt if isinstance(body, CompletionBody) else []
        return Generation(
            Request(
                next(_request_ids),
                list(prompt),
                max_tokens,
                priority=body.priority if self.caller.priority is None else self.caller.priority,
                cache_salt=self.caller.cache_salt(body.cache_salt),
                reads_cache=reads_cache,
                displaces=self.caller.priority is not None,
            ),
            sampler,
            Detokenizer(self.model.tokenizer, after, skip_special=body.skip_special_tokens),
            StopStrings(body.stop, keep=body.include_stop_str_in_output),
            keeps_stop_token=body.include_stop_str_in_output,
            eos_token_ids=self.model.eos_token_ids,
            trace_id=self.trace_id,
            arrival=self.arrival,
        )

    def _params(self, body: GenerationBody) -> SamplingParams:
        keys: list[Any] = [int(key) if key.isdecimal() and len(key) < 10 else key for key in body.logit_bias]
        biased = checked_ids(self.model, keys, "logit_bias")
        stops = frozenset(checked_ids(self.model, body.stop_token_ids, "stop_token_ids"))
        defaults = self.model.generation.model_dump(include=_DEFAULTED)
        return SamplingParams(
            **defaults | body.model_dump(include=_DEFAULTED, exclude_none=True),
            presence_penalty=body.presence_penalty,
            frequency_penalty=body.frequency_penalty,
            logit_bias=dict(zip(biased, body.logit_bias.values(), strict=True)),
            seed=body.seed,
            min_tokens=body.min_tokens,
            stop_token_ids=stops if body.ignore_eos else stops | self.model.eos_token_ids,
        )


def _tokens_within_logprob_limit(prompts: list[list[int]], n: int, params: SamplingParams) -> int:
    """How long each answer can be. Log probabilities are held in memory until they are sent."""
    if params.logprobs is None:
        return sys.maxsize
    scored = sum(map(len, prompts)) if params.scores_prompt else 0
    return (MAX_LOGPROB_ENTRIES // (n * (params.logprobs + 1)) - scored) // len(prompts)
