"""Builds a request's generations. It tokenizes, so it is work for the workers."""

import sys
from dataclasses import dataclass, field, replace
from itertools import count
from typing import Any

from setpoint_engine.core.errors import RequestError
from setpoint_engine.core.request import Request
from setpoint_engine.model.loading.model import LoadedModel
from setpoint_engine.model.sampling.row import Sampler, SamplingParams
from setpoint_engine.model.text.detokenizer import Detokenizer, StopStrings
from setpoint_engine.server.bodies.chat import ChatBody
from setpoint_engine.server.bodies.generation import CompletionBody, GenerationBody
from setpoint_engine.server.bodies.limits import MAX_CHOICES, MAX_LOGPROB_ENTRIES, MAX_PROMPT_TOKENS
from setpoint_engine.server.chat.dialect import Dialect
from setpoint_engine.server.chat.history import render
from setpoint_engine.server.chat.reader import Expected
from setpoint_engine.server.chat.steering import Grammars, expectation, steered_reader, without_calls
from setpoint_engine.server.generation import Generation
from setpoint_engine.server.jobs.job import Job
from setpoint_engine.server.jobs.prompts import (
    Truncation,
    check_length,
    checked_ids,
    encode_conversation,
    encode_prompt,
)
from setpoint_engine.server.sharing.caller import Caller
from setpoint_engine.server.sharing.workers import Work

_COMPLETION_TOKENS = 16  # OpenAI's default for /v1/completions
_DEFAULTED = {"temperature", "top_p", "top_k", "min_p", "repetition_penalty"}
_request_ids = count()


@dataclass(frozen=True)
class JobBuilder:
    model: LoadedModel
    dialect: Dialect
    grammars: Grammars = field(default_factory=Grammars)
    trace_id: str = ""
    arrival: float = 0.0
    caller: Caller = field(default_factory=Caller)

    def completion(self, body: CompletionBody) -> Work[Job]:
        if len(body.prompt) * body.n > MAX_CHOICES:
            raise RequestError(f"prompts times n must be at most {MAX_CHOICES}", "prompt")
        prompts, tokens, special = [], 0, body.add_special_tokens
        truncation = Truncation.asked_by(body, self.model.max_model_len)
        for prompt in body.prompt:
            prompts.append(
                (yield from encode_prompt(self.model, prompt, truncation, add_special_tokens=special))
            )
            _check_prompt_tokens(tokens := tokens + len(prompts[-1]), body.n)
            yield
        scores_prompt = body.echo and body.logprobs is not None
        params = replace(self._params(body), logprobs=body.logprobs, scores_prompt=scores_prompt)
        max_tokens = _COMPLETION_TOKENS if body.asked_tokens is None else body.asked_tokens
        # Echo alone needs a step all the same. Its one token is left out of the response.
        return (yield from self._job(body, prompts, params, max(max_tokens, body.echo)))

    def chat(self, body: ChatBody) -> Work[Job]:
        if body.top_logprobs and not body.logprobs:
            raise RequestError("top_logprobs needs logprobs to be true", "top_logprobs")
        params = replace(self._params(body), logprobs=body.top_logprobs if body.logprobs else None)
        truncation = Truncation.asked_by(body, most := self.model.max_model_len)
        text = yield from render(self.model.chat_template, self.dialect, body)
        yield
        prompt = yield from encode_conversation(self.model, body, text, most, truncation)
        check_length(self.model, len(prompt), "messages")
        _check_prompt_tokens(len(prompt), body.n)
        default = self.model.generation.max_new_tokens or self.model.max_model_len
        max_tokens = default if body.asked_tokens is None else body.asked_tokens
        expected = expectation(self.model, self.dialect, body, text)
        builder = self
        if body.tools and body.tool_choice.mode == "none" and not self.grammars.answer:
            builder = replace(self, grammars=Grammars(without_calls(self.model, self.dialect)))
        return (yield from builder._job(body, [prompt], params, max_tokens, expected))

    def _job(
        self,
        body: GenerationBody,
        prompts: list[list[int]],
        params: SamplingParams,
        max_tokens: int,
        expected: Expected | None = None,
    ) -> Work[Job]:
        if max_tokens == 0:
            raise RequestError("max_tokens must be at least 1", "max_tokens")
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

        families: list[list[Generation]] = []
        for prompt in prompts:
            leader = Sampler(params, prompt, None if expected else self.grammars.answer)
            families.append([])
            for sampler in [leader, *map(leader.sibling, range(1, body.n))]:
                reads_cache = not (params.scores_prompt and sampler is leader)
                families[-1].append(self._generation(body, prompt, max_tokens, sampler, reads_cache))
                if expected:
                    families[-1][-1].reader = steered_reader(self.model, expected, self.grammars, sampler)
                yield
        return Job(families, length_gives_way=is_default, counts_output=body.asked_tokens != 0)

    def _generation(
        self, body: GenerationBody, prompt: list[int], max_tokens: int, sampler: Sampler, reads_cache: bool
    ) -> Generation:
        # A completion goes on from its prompt's text; a new turn starts afresh.
        after = [] if isinstance(body, ChatBody) and not body.continue_final_message else prompt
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
            effort=self.grammars.effort,
            keeps_stop_token=body.include_stop_str_in_output,
            eos_token_ids=self.model.eos_token_ids,
            caller=self.caller,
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


def _check_prompt_tokens(tokens: int, n: int) -> None:
    if tokens * n > MAX_PROMPT_TOKENS:
        raise RequestError(f"prompt tokens times n must be at most {MAX_PROMPT_TOKENS}", "n")


def _tokens_within_logprob_limit(prompts: list[list[int]], n: int, params: SamplingParams) -> int:
    """How long each answer can be. Log probabilities are held in memory until they are sent."""
    if params.logprobs is None:
        return sys.maxsize
    scored = sum(map(len, prompts)) if params.scores_prompt else 0
    return (MAX_LOGPROB_ENTRIES // (n * (params.logprobs + 1)) - scored) // len(prompts)
