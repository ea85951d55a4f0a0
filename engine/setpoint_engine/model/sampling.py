"""Turns one request's logits into its next token. Nothing here depends on the rest of the batch."""

import math
import random
from array import array
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from copy import copy
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, overload

import numpy as np
import torch
from torch import Tensor

if TYPE_CHECKING:  # so that a step can run with no more than torch and NumPy installed
    from setpoint_engine.model.grammar import Grammar

Edit = tuple[np.ndarray, np.ndarray]  # token ids, and a float32 for each
_NO_EDIT: Edit = (np.empty(0, np.int64), np.empty(0, np.float32))

# Below this, dividing by the temperature overflows, and the draw is greedy in all but name.
_GREEDY_TEMPERATURE = 1e-5
# Nearly all the mass is in this many tokens, which spares top-p a sort of the vocabulary.
_SHORTLIST = 512
_ABSENT = math.inf  # which no log probability is


class SamplingError(Exception):
    """This request can't go on. The others in its step are unharmed."""


class BrokenModelError(SamplingError):
    """The fault is the model's, not the request's."""


@dataclass(frozen=True)
class SamplingParams:
    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int = 0
    min_p: float = 0.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    seed: int | None = None
    min_tokens: int = 0
    stop_token_ids: frozenset[int] = frozenset()
    logprobs: int | None = None  # how many alternatives to report beside each token
    scores_prompt: bool = False

    @property
    def is_greedy(self) -> bool:
        return self.temperature < _GREEDY_TEMPERATURE or self.top_k == 1

    def ranks(self, vocab_size: int) -> bool:
        """Whether a draw needs the tokens in order of likelihood."""
        return 0 < self.top_k < vocab_size or self.top_p < 1

    @cached_property
    def biases(self) -> Edit:
        return _edit(self.logit_bias)

    @cached_property
    def biases_until_min_tokens(self) -> Edit:
        return _edit({**self.logit_bias, **dict.fromkeys(self.stop_token_ids, -math.inf)})


@dataclass(frozen=True, slots=True)
class Token:
    """Log probabilities are the model's own, before penalties and temperature."""

    id: int
    logprob: float | None = None
    alternatives: Sequence[tuple[int, float]] = ()


@dataclass
class PackedTokens(Sequence[Token]):
    """A list of tokens at 8 bytes for each log probability. As objects, each would take over 100."""

    alternatives: int
    _ids: "array[int]" = field(default_factory=lambda: array("i"))
    _logprobs: "array[float]" = field(default_factory=lambda: array("f"))

    def __len__(self) -> int:
        return len(self._logprobs) // (1 + self.alternatives)

    @overload
    def __getitem__(self, index: int) -> Token: ...
    @overload
    def __getitem__(self, index: slice) -> list[Token]: ...
    def __getitem__(self, index: int | slice) -> Token | list[Token]:
        if isinstance(index, slice):
            return [self[each] for each in range(len(self))[index]]
        start = range(len(self))[index] * (1 + self.alternatives)
        row = slice(start, start + 1 + self.alternatives)
        pairs = [pair for pair in zip(self._ids[row], self._logprobs[row], strict=True) if pair[1] != _ABSENT]
        return Token(*pairs[0], pairs[1:]) if pairs else Token(self._ids[start])

    def append(self, token: Token) -> None:
        padding = [(0, _ABSENT)] * (self.alternatives - len(token.alternatives))
        own = (token.id, _ABSENT if token.logprob is None else token.logprob)
        ids, logprobs = zip(own, *token.alternatives, *padding, strict=True)
        self._ids.extend(ids)
        self._logprobs.extend(logprobs)

    def extend(self, tokens: Iterable[Token]) -> None:
        for token in tokens:
            self.append(token)


class Sampler:
    def __init__(
        self, params: SamplingParams, prompt: Sequence[int], grammar: "Grammar | None" = None
    ) -> None:
        self.params = params
        self.prompt = prompt
        self.prompt_scores = PackedTokens(params.logprobs or 0)
        if params.scores_prompt:
            self.prompt_scores.append(Token(prompt[0]))
        self._prompt_ids = np.unique(prompt) if params.repetition_penalty != 1 else None
        self._penalises = self._prompt_ids is not None or params.presence_penalty or params.frequency_penalty
        self._start(grammar, choice=0)

    def sibling(self, choice: int) -> "Sampler":
        """For another choice of the same request, before either has drawn. It shares `prompt_scores`."""
        sibling = copy(self)
        sibling._start(self.grammar, choice)
        return sibling

    def release(self) -> None:
        """Lets go of what only another draw would need."""
        self.grammar: Grammar | None = None
        self._counts.clear()

    def _start(self, grammar: "Grammar | None", choice: int) -> None:
        self.grammar = grammar and grammar.copy()
        self._scores_prompt = self.params.scores_prompt and choice == 0
        self._counts: Counter[int] = Counter()
        self._random = random.Random(None if self.params.seed is None else f"{self.params.seed}/{choice}")
        self.next_uniform = self._random.random()  # drawn ahead, so that a retried step uses it again

    def unscored_positions(self, start: int, end: int) -> range:
        """Of these positions, those whose logits are still needed to score the prompt token after them."""
        if not self._scores_prompt:
            return range(0)
        return range(max(start, len(self.prompt_scores) - 1), min(end, len(self.prompt) - 1))

    def score_prompt(self, logits: Tensor) -> None:
        for row in logits:
            self.prompt_scores.append(self._scored(self.prompt[len(self.prompt_scores)], row))

    def sample(self, logits: Tensor) -> Token:
        """Takes [vocab] on the host, and may overwrite it."""
        adjusted = logits if self.params.logprobs is None else logits.clone()
        if edits := self.edits():
            apply_edits(adjusted, edits, torch.from_numpy)
        if self.grammar:
            self.grammar.mask(adjusted)
        values = adjusted.numpy()
        token = int(values.argmax())  # several times faster than torch's
        self.check_drawable(peak := float(values[token]))
        if not self.params.is_greedy:
            token = self._draw((adjusted - peak) / self.params.temperature)
        self.accept(token)
        return self._scored(token, logits)

    def edits(self) -> Sequence[Edit]:
        """What `apply_edits` is to do to the next logits. Empty if there is nothing."""
        params, biases = self.params, self.params.biases
        if params.min_tokens and self._counts.total() < params.min_tokens:
            biases = params.biases_until_min_tokens
        if not self._penalises:
            return (biases, _NO_EDIT, _NO_EDIT) if len(biases[0]) else ()
        (generated, counts), repeats = _edit(self._counts), _NO_EDIT
        if self._prompt_ids is not None:
            seen = np.concatenate([self._prompt_ids, generated])
            repeats = seen, np.full(len(seen), params.repetition_penalty, np.float32)
        return biases, repeats, (generated, -(params.presence_penalty + params.frequency_penalty * counts))

    def check_drawable(self, peak: float) -> None:
        if peak == -math.inf and (self.grammar or self.params.min_tokens):
            raise SamplingError("no token can be drawn: the request forbids them all")
        if not math.isfinite(peak):
            raise BrokenModelError(
                "the model's logits are not finite: its weights are damaged, or it overflowed its dtype"
            )

    def accept(self, token: int) -> None:
        self._counts[token] += 1
        self.next_uniform = self._random.random()
        if self.grammar and (problem := self.grammar.accept(token)):
            raise SamplingError(f"the response format can't be followed: {problem}")

    def _draw(self, scaled: Tensor) -> int:
        """`scaled` peaks at 0, so each weight is relative to the likeliest token's."""
        weights = scaled.exp_()
        if self.params.min_p:
            weights[weights < self.params.min_p] = 0
        ids = None
        if 0 < self.params.top_k < len(weights):
            weights, ids = weights.topk(self.params.top_k)
        if self.params.top_p < 1:
            weights, kept = _nucleus(weights, self.params.top_p)
            ids = kept if ids is None else ids[kept]
        cumulative = weights.cumsum(0, dtype=torch.float64)
        index = torch.searchsorted(cumulative, cumulative[-1] * self.next_uniform, right=True)
        return int(index if ids is None else ids[index])

    def _scored(self, token: int, logits: Tensor) -> Token:
        if self.params.logprobs is None:
            return Token(token)
        logprobs = log_probabilities(logits)
        values, ids = logprobs.topk(min(self.params.logprobs, len(logprobs)))
        return Token(token, float(logprobs[token]), list(zip(ids.tolist(), values.tolist(), strict=True)))


def apply_edits(logits: Tensor, edits: Sequence[Edit], upload: Callable[[np.ndarray], Tensor]) -> None:
    """In order: adds biases, scales repeated tokens towards less likely, and adds penalties."""
    for (host_ids, host_values), scales in zip(edits, (False, True, False), strict=True):
        if len(host_ids):
            ids, values = upload(host_ids), upload(host_values)
            old = logits.index_select(0, ids)
            logits.index_copy_(
                0, ids, torch.where(old > 0, old / values, old * values) if scales else old + values
            )


def log_probabilities(logits: Tensor) -> Tensor:
    return logits.log_softmax(-1).nan_to_num_(nan=-9999.0, neginf=-9999.0)


def _edit(values: Mapping[int, float]) -> Edit:
    return np.fromiter(values, np.int64), np.fromiter(values.values(), np.float32)


def _nucleus(weights: Tensor, top_p: float) -> tuple[Tensor, Tensor]:
    """The fewest weights that hold `top_p` of the mass, and their indices."""
    mass = weights.sum() * top_p
    top, indices = weights.topk(min(_SHORTLIST, len(weights)))
    if top.sum() < mass:
        top, indices = weights.sort(descending=True)
    size = int(torch.searchsorted(top.cumsum(0), mass)) + 1
    return top[:size], indices[:size]
