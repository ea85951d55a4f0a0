"""Holds output to a JSON schema, with llguidance."""

import math
from functools import cached_property
from typing import Any

import numpy as np
import torch
from llguidance import LLMatcher, LLTokenizer
from torch import Tensor

from setpoint_engine.core.errors import RequestError
from setpoint_engine.model.tokenizer import Tokenizer


class Grammar:
    """One request's place in its grammar."""

    def __init__(self, matcher: LLMatcher) -> None:
        self._matcher = matcher

    def copy(self) -> "Grammar":
        return Grammar(self._matcher.deep_copy())

    def mask(self, logits: Tensor) -> None:
        bits = np.frombuffer(self._matcher.compute_bitmask(), np.uint8)
        allowed = np.unpackbits(bits, count=len(logits), bitorder="little")
        logits.masked_fill_(torch.from_numpy(allowed == 0), -math.inf)

    def accept(self, token: int) -> str | None:
        """Returns what went wrong, if anything."""
        self._matcher.consume_token(token)
        return _first_line(self._matcher.get_error()) if self._matcher.is_error() else None


class GrammarCompiler:
    def __init__(self, tokenizer: Tokenizer, vocab_size: int, eos_token_ids: frozenset[int]) -> None:
        self._tokenizer = tokenizer
        self._vocab_size = vocab_size
        self._eos_token_ids = eos_token_ids

    @cached_property
    def _vocabulary(self) -> LLTokenizer:
        return LLTokenizer(
            self._tokenizer.serialised(),
            n_vocab=max(self._vocab_size, self._tokenizer.size),
            eos_token=sorted(self._eos_token_ids) or None,
        )

    def compile(self, schema: dict[str, Any]) -> Grammar:
        """Slow for a large schema, so it is for a worker thread, not for the step."""
        try:
            # Free whitespace would let a weak model pad its answer until it runs out of tokens.
            grammar = LLMatcher.grammar_from_json_schema(
                schema, defaults={"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
            )
            matcher = LLMatcher(self._vocabulary, grammar, log_level=0)
            # The first mask is where a schema past llguidance's work limits shows itself.
            matcher.compute_bitmask()
            problem = matcher.get_error() if matcher.is_error() else None
        except ValueError as error:
            problem = str(error)
        if problem:
            raise RequestError(f"response_format can't be used: {_first_line(problem)}", "response_format")
        return Grammar(matcher)


def _first_line(message: str) -> str:
    return message.partition("\n")[0][:300]
