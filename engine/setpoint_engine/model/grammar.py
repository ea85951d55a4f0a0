"""Holds output to a JSON schema, with llguidance."""

import json
import math
import subprocess
import sys
import time
from contextlib import suppress
from functools import cached_property
from threading import Event
from weakref import WeakSet

import numpy as np
import torch
from llguidance import LLMatcher, LLTokenizer
from torch import Tensor

from setpoint_engine.core.errors import RequestError
from setpoint_engine.model import schema_trial
from setpoint_engine.model.tokenizer import Tokenizer

_POLL_SECONDS = 0.02
# A matcher keeps every state that a mask has visited, and llguidance doesn't say how many. They grow by
# about 50 MB for each second that masks take beyond a look-up, so all matchers share a fixed time.
_LOOK_UP_SECONDS, _GROWTH_SECONDS = 0.00015, 0.4
_in_use: "WeakSet[Grammar]" = WeakSet()


class Grammar:
    """One request's place in its grammar."""

    def __init__(self, start: LLMatcher, size: int) -> None:
        self.size = size  # in bytes, as compiled
        self._start = start
        self._tokens: list[int] = []
        self._grown_seconds = self._replay_seconds = 0.0

    def copy(self) -> "Grammar":
        """Back at the start."""
        return Grammar(self._start, self.size)

    @cached_property
    def _matcher(self) -> LLMatcher:
        began, matcher = time.thread_time(), self._start.deep_copy()
        matcher.consume_tokens(self._tokens)
        self._grown_seconds, self._replay_seconds = 0.0, time.thread_time() - began
        _in_use.add(self)
        return matcher

    def allowed_bits(self) -> np.ndarray:
        """One for each token, lowest first, packed in bytes."""
        if self._grown_seconds > self._replay_seconds + _GROWTH_SECONDS / max(1, len(_in_use)):
            del self._matcher  # a fresh one has only the states that the tokens so far lead through
        matcher, began = self._matcher, time.thread_time()
        bits = matcher.compute_bitmask()
        self._grown_seconds += max(0, time.thread_time() - began - _LOOK_UP_SECONDS)
        return np.frombuffer(bits, np.uint8)

    def mask(self, logits: Tensor) -> None:
        allowed = np.unpackbits(self.allowed_bits(), count=len(logits), bitorder="little")
        logits.masked_fill_(torch.from_numpy(allowed == 0), -math.inf)

    def accept(self, token: int) -> str | None:
        """Returns what went wrong, if anything."""
        self._matcher.consume_token(token)
        self._tokens.append(token)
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

    def compile(self, schema: str, *, strict: bool = False, abandoned: Event | None = None) -> Grammar:
        """Slow, so it is for a worker thread, not for the step. Setting `abandoned` cuts it short."""
        try:
            narrowed, size = _try_apart(schema, strict, abandoned or Event())
            return Grammar(schema_trial.compile_schema(narrowed, self._vocabulary), size)
        except ValueError as error:
            raise RequestError(
                f"response_format can't be used: {_first_line(str(error))}", "response_format"
            ) from None


def _try_apart(schema: str, strict: bool, abandoned: Event) -> tuple[str, int]:
    command = [sys.executable, "-P", "-m", schema_trial.__name__, *[schema_trial.STRICT_FLAG] * strict]
    with subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, process_group=0
    ) as trial:
        assert trial.stdin
        with suppress(BrokenPipeError):  # not by `communicate`, which stops writing once it has timed out
            trial.stdin.write(schema.encode())
        output = None
        while output is None:
            if abandoned.is_set():
                trial.kill()
                raise ValueError("its request was abandoned")
            with suppress(subprocess.TimeoutExpired):
                output, _ = trial.communicate(timeout=_POLL_SECONDS)
    if not (whole_lines := output.split(b"\n")[:-1]):
        limits = f"{schema_trial.CPU_SECONDS} s and {schema_trial.MEMORY_BYTES >> 20} MiB"
        raise ValueError(f"its schema is too deep, or takes more than {limits} to compile")
    if "problem" in (report := json.loads(whole_lines[-1])):
        raise ValueError(report["problem"])
    return report["schema"], report["bytes"]


def _first_line(message: str) -> str:
    return message.partition("\n")[0][:600]
