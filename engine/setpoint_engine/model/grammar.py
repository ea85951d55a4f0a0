"""Holds output to a JSON schema, with llguidance."""

import math
import subprocess
import sys
from functools import cached_property

import numpy as np
import torch
from llguidance import LLMatcher, LLTokenizer
from torch import Tensor

from setpoint_engine.core.errors import RequestError
from setpoint_engine.model import schema_trial
from setpoint_engine.model.tokenizer import Tokenizer


class Grammar:
    """One request's place in its grammar."""

    def __init__(self, matcher: LLMatcher) -> None:
        self._matcher = matcher

    def copy(self) -> "Grammar":
        return Grammar(self._matcher.deep_copy())

    def allowed_bits(self) -> np.ndarray:
        """One for each token, lowest first, packed in bytes."""
        return np.frombuffer(self._matcher.compute_bitmask(), np.uint8)

    def mask(self, logits: Tensor) -> None:
        allowed = np.unpackbits(self.allowed_bits(), count=len(logits), bitorder="little")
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

    def compile(self, schema: str) -> Grammar:
        """Slow, so it is for a worker thread, not for the step."""
        try:
            _try_apart(schema)
            return Grammar(schema_trial.compile_schema(schema, self._vocabulary))
        except ValueError as error:
            raise RequestError(
                f"response_format can't be used: {_first_line(str(error))}", "response_format"
            ) from None


def _try_apart(schema: str) -> None:
    command = [sys.executable, "-P", schema_trial.__file__]
    trial = subprocess.run(
        command, input=schema, capture_output=True, encoding="utf-8", start_new_session=True
    )
    if trial.returncode:
        limits = f"{schema_trial.CPU_SECONDS} s and {schema_trial.MEMORY_BYTES >> 20} MiB"
        raise ValueError(f"its schema is too deep, or takes more than {limits} to compile")
    if trial.stdout:
        raise ValueError(trial.stdout)


def _first_line(message: str) -> str:
    return message.partition("\n")[0][:300]
