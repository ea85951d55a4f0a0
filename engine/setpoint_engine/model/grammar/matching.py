"""Holds output to a JSON schema or another grammar, with llguidance."""

import json
import math
import subprocess
import sys
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property, reduce
from threading import Event
from typing import Any
from weakref import WeakSet

import numpy as np
import psutil
from llguidance import LLMatcher, LLTokenizer, TokenizerWrapper
from torch import Tensor

from setpoint_engine.model.grammar import trial
from setpoint_engine.model.grammar.effort import LOOK_UP_SECONDS, Effort
from setpoint_engine.model.grammar.trial import Kind
from setpoint_engine.model.text.tokenizer import Tokenizer

_POLL_SECONDS = 0.02
# A matcher keeps every state that a mask has visited, and llguidance doesn't say how many. They grow by
# about 50 MB for each second that masks take beyond a look-up, so all matchers share a fixed time.
_GROWTH_SECONDS = 0.4
_TOO_COSTLY = "its tokens take too long to check, as an ambiguous grammar's do"
_in_use: "WeakSet[CompiledGrammar]" = WeakSet()
# What to add to eight logits, by the byte of a mask that covers them.
_BIASES = np.where(np.arange(256)[:, None] >> np.arange(8) & 1, 0, -math.inf).astype(np.float32)


class GrammarError(ValueError):
    """What a client sent can't be enforced."""


@dataclass
class Attempt:
    """One compile, as another thread sees it."""

    abandoned: Event = field(default_factory=Event)  # setting it cuts the compile short
    processor_seconds: float = 0.0


class Grammar(ABC):
    """One answer's place in its grammar."""

    size = 0  # in bytes, as compiled

    @abstractmethod
    def copy(self) -> "Grammar":
        """Back at the start."""

    def charged_to(self, effort: Effort) -> "Grammar":
        """A copy whose time, and that of its own copies, counts towards this."""
        return self.copy()

    @abstractmethod
    def allowed_bits(self) -> np.ndarray:
        """One for each token, lowest first, packed in bytes."""

    @abstractmethod
    def accept(self, token: int) -> str | None:
        """Returns what went wrong, if anything."""

    def mask(self, logits: Tensor) -> None:
        values = logits.numpy()
        values += _BIASES.take(self.allowed_bits(), axis=0).ravel()[: len(values)]


class CompiledGrammar(Grammar):
    def __init__(self, start: LLMatcher, first_bits: np.ndarray, size: int, effort: Effort) -> None:
        self.size = size
        self._start, self._first_bits, self._effort = start, first_bits, effort
        self._tokens: list[int] = []
        self._grown_seconds = self._replay_seconds = 0.0
        self._seconds = self._last_seconds = 0.0  # that this token has taken, and the one before

    def copy(self) -> "CompiledGrammar":
        return self.charged_to(self._effort)

    def charged_to(self, effort: Effort) -> "CompiledGrammar":
        return CompiledGrammar(self._start, self._first_bits, self.size, effort)

    @cached_property
    def _matcher(self) -> LLMatcher:
        began, matcher = time.thread_time(), self._start.deep_copy()
        matcher.consume_tokens(self._tokens)
        self._grown_seconds, self._replay_seconds = 0.0, time.thread_time() - began
        _in_use.add(self)
        return matcher

    @property
    def is_complete(self) -> bool:
        return self._matcher.is_accepting()

    def allowed_bits(self) -> np.ndarray:
        if not self._tokens or self._effort.is_too_great:  # then `accept` refuses whichever is drawn
            return self._first_bits
        began = time.thread_time()
        if self._grown_seconds > self._replay_seconds + _GROWTH_SECONDS / max(1, len(_in_use)):
            del self._matcher  # a fresh one has only the states that the tokens so far lead through
        matcher, masking = self._matcher, time.thread_time()
        bits, now = matcher.compute_bitmask(), time.thread_time()
        self._grown_seconds += max(0, now - masking - LOOK_UP_SECONDS)
        self._seconds += now - began
        return np.frombuffer(bits, np.uint8)

    def accept(self, token: int) -> str | None:
        if self._effort.is_too_great:
            return _TOO_COSTLY
        began = time.thread_time()
        self._matcher.consume_token(token)
        self._tokens.append(token)
        self._effort.spend(seconds := self._seconds + time.thread_time() - began, self._last_seconds)
        self._seconds, self._last_seconds = 0.0, seconds
        return _first_line(self._matcher.get_error()) if self._matcher.is_error() else None


class AnyOf(Grammar):
    """Follows each of several for as long as the answer fits it."""

    def __init__(self, options: Sequence[Grammar]) -> None:
        self._all = self._options = options

    def copy(self) -> "AnyOf":
        return AnyOf([each.copy() for each in self._all])

    def allowed_bits(self) -> np.ndarray:
        return reduce(np.bitwise_or, (each.allowed_bits() for each in self._options))

    def accept(self, token: int) -> str | None:
        problems = [each.accept(token) for each in self._options]
        self._options = [each for each, problem in zip(self._options, problems, strict=True) if not problem]
        return None if self._options else problems[0]


class _Exactly(Grammar):
    """These tokens, after which its user must put another in its place."""

    def __init__(self, tokens: Sequence[int], bits_of: Callable[[Iterable[int]], np.ndarray]) -> None:
        self._tokens, self._bits_of, self._written = tokens, bits_of, 0

    def copy(self) -> "_Exactly":
        return _Exactly(self._tokens, self._bits_of)

    def allowed_bits(self) -> np.ndarray:
        return self._bits_of(self._tokens[self._written : self._written + 1])

    def accept(self, token: int) -> str | None:
        self._written += 1
        return None if token in self._tokens[self._written - 1 : self._written] else "another token was due"


class _Avoiding(Grammar):
    def __init__(self, first: np.ndarray, later: np.ndarray) -> None:
        self._first, self._later, self._bits = first, later, first

    def copy(self) -> "_Avoiding":
        return _Avoiding(self._first, self._later)

    def allowed_bits(self) -> np.ndarray:
        return self._bits

    def accept(self, token: int) -> None:
        self._bits = self._later


class _SpellingOut:
    """Encodes the text that a grammar forces. llguidance would make "</s>" in an enum a token it forbids."""

    def __init__(self, whole: LLTokenizer) -> None:
        self._whole = whole
        self.eos_token_id, self.bos_token_id = whole.eos_token, None
        self.tokens = [whole.decode_bytes([token]) for token in range(whole.vocab_size)]
        self.special_token_ids = list(filter(whole.is_special_token, range(whole.vocab_size)))

    def __call__(self, text: bytes) -> list[int]:
        return [each for token in self._whole.tokenize_bytes(text) for each in self._spelled(token)]

    def _spelled(self, token: int) -> list[int]:
        is_special = self._whole.is_special_token(token)
        return self._whole.greedy_tokenize(self.tokens[token].decode()) if is_special else [token]


class GrammarCompiler:
    def __init__(self, tokenizer: Tokenizer, vocab_size: int, eos_token_ids: frozenset[int]) -> None:
        self._tokenizer = tokenizer
        self._vocab_size = max(vocab_size, tokenizer.size)
        self._eos_token_ids = eos_token_ids

    @cached_property
    def _vocabulary(self) -> LLTokenizer:
        ends = sorted(self._eos_token_ids) or None
        whole = LLTokenizer(self._tokenizer.serialised(), n_vocab=self._vocab_size, eos_token=ends, slices=[])
        return LLTokenizer(TokenizerWrapper(_SpellingOut(whole)), eos_token=ends)

    def compile(
        self, text: str, *, kind: Kind = "json", strict: bool = False, attempt: Attempt | None = None
    ) -> CompiledGrammar:
        """Slow, so it is for a worker thread, not for the step."""
        return self._compiled(*_try_apart(kind, text, strict, attempt or Attempt()), kind)

    def compile_calls(
        self, tools: str, lay_out: Callable[[Mapping[str, str]], str], attempt: Attempt | None = None
    ) -> CompiledGrammar:
        """`tools` is JSON: by name, a function's schema and whether it is strict.

        `lay_out` writes the Lark grammar around each function's rule for its arguments.
        """
        (rules, definitions), size = _try_apart("tools", tools, False, attempt or Attempt())
        return self._compiled(lay_out(rules) + definitions, size, "tools")

    def spell(self, text: str) -> list[int]:
        """Tokens that come to just that text, to move a grammar past it."""
        return self._vocabulary.greedy_tokenize(text)

    def exactly(self, tokens: Sequence[int]) -> Grammar:
        return _Exactly(tokens, self._bits_of)

    def avoiding(self, tokens: Collection[int], at_first: Collection[int] = ()) -> Grammar:
        return _Avoiding(~self._bits_of([*tokens, *at_first]), ~self._bits_of(tokens))

    def _compiled(self, grammar: str, size: int, kind: Kind) -> CompiledGrammar:
        try:
            start = trial.compile_grammar(grammar, self._vocabulary, kind)
        except ValueError as error:
            raise GrammarError(_first_line(str(error))) from None
        return CompiledGrammar(start, np.frombuffer(start.compute_bitmask(), np.uint8), size, Effort())

    def _bits_of(self, tokens: Iterable[int]) -> np.ndarray:
        allowed = np.zeros(-(-self._vocab_size // 32) * 32, bool)  # llguidance fills whole words
        allowed[[token for token in tokens if token < self._vocab_size]] = True
        return np.packbits(allowed, bitorder="little")


def _try_apart(kind: Kind, text: str, strict: bool, attempt: Attempt) -> tuple[Any, int]:
    command = [sys.executable, "-P", "-m", trial.__name__, kind, *[trial.STRICT_FLAG] * strict]
    with subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, process_group=0
    ) as process:
        assert process.stdin
        with suppress(BrokenPipeError):  # not by `communicate`, which stops writing once it has timed out
            process.stdin.write(text.encode())
        output = None
        while output is None:
            attempt.processor_seconds = _processor_seconds(process.pid)
            if attempt.abandoned.is_set():
                process.kill()
                raise GrammarError("its request was abandoned")
            with suppress(subprocess.TimeoutExpired):
                output, _ = process.communicate(timeout=_POLL_SECONDS)
    if not output.endswith(b"\n"):
        limits = f"{trial.CPU_SECONDS} s and {trial.MEMORY_BYTES >> 20} MiB"
        raise GrammarError(f"its schema is too deep, or takes more than {limits} to compile")
    if "problem" in (report := json.loads(output)):
        raise GrammarError(_first_line(report["problem"]))
    return report["grammar"], report["bytes"]


def _processor_seconds(pid: int) -> float:
    times = psutil.Process(pid).cpu_times()
    return float(times.user + times.system)


def _first_line(message: str) -> str:
    return message.partition("\n")[0][:600]
