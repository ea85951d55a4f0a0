"""Turns one request's logits into its next token. Nothing here depends on the rest of the batch."""

import math
import random
from collections import Counter
from collections.abc import Mapping, Sequence
from copy import copy
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from setpoint_engine.model.grammar import Grammar

# Below this, dividing by the temperature overflows, and the draw is greedy in all but name.
_GREEDY_TEMPERATURE = 1e-5
# Nearly all the mass is in this many tokens, which spares top-p a sort of the vocabulary.
_SHORTLIST = 512


class SamplingError(Exception):
    """This request can't go on. The others in its step are unharmed."""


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


@dataclass(frozen=True, slots=True)
class Token:
    """Log probabilities are the model's own, before penalties and temperature."""

    id: int
    logprob: float | None = None
    alternatives: Sequence[tuple[int, float]] = ()


class Sampler:
    def __init__(self, params: SamplingParams, prompt: Sequence[int], grammar: Grammar | None = None) -> None:
        self.params = params
        self.prompt_scores = [Token(prompt[0])] if params.scores_prompt else []
        self._prompt = prompt
        self._grammar = grammar and grammar.copy()
        self._random = _generator(params.seed, choice=0)
        self._counts: Counter[int] = Counter()
        self._prompt_ids = torch.tensor(prompt).unique() if params.repetition_penalty != 1 else None
        self._biased = torch.tensor(list(params.logit_bias), dtype=torch.int64)
        self._biases = torch.tensor(list(params.logit_bias.values()))

    def sibling(self, choice: int) -> "Sampler":
        """For another choice of the same request, before either has drawn. It shares `prompt_scores`."""
        sibling = copy(self)
        sibling.params = replace(self.params, scores_prompt=False)
        sibling._grammar = self._grammar and self._grammar.copy()
        sibling._random, sibling._counts = _generator(self.params.seed, choice), Counter()
        return sibling

    def unscored_positions(self, start: int, end: int) -> range:
        """Of these positions, those whose logits are still needed to score the prompt token after them."""
        if not self.params.scores_prompt:
            return range(0)
        return range(max(start, len(self.prompt_scores) - 1), min(end, len(self._prompt) - 1))

    def score_prompt(self, logits: Tensor) -> None:
        for row in logits:
            self.prompt_scores.append(self._scored(self._prompt[len(self.prompt_scores)], row))

    def sample(self, logits: Tensor) -> Token:
        """Takes [vocab], and may overwrite it."""
        adjusted = logits if self.params.logprobs is None else logits.clone()
        self._penalise(adjusted)
        self._forbid(adjusted)
        best = int(adjusted.numpy().argmax())  # several times faster than torch's
        if not math.isfinite(adjusted[best]):
            raise SamplingError("no token can be drawn: all are forbidden, or the model overflowed its dtype")
        greedy = self.params.temperature < _GREEDY_TEMPERATURE or self.params.top_k == 1
        token = best if greedy else self._draw((adjusted - adjusted[best]) / self.params.temperature)
        self._counts[token] += 1
        if self._grammar and (problem := self._grammar.accept(token)):
            raise SamplingError(f"the response format can't be followed: {problem}")
        return self._scored(token, logits)

    def _penalise(self, logits: Tensor) -> None:
        params = self.params
        if params.logit_bias:
            logits[self._biased] += self._biases
        if self._prompt_ids is None and not params.presence_penalty and not params.frequency_penalty:
            return
        generated = torch.tensor(list(self._counts), dtype=torch.int64)
        if self._prompt_ids is not None:
            seen, penalty = torch.cat([self._prompt_ids, generated]), params.repetition_penalty
            logits[seen] = torch.where(logits[seen] > 0, logits[seen] / penalty, logits[seen] * penalty)
        counts = torch.tensor(list(self._counts.values()), dtype=torch.float32)
        logits[generated] -= params.presence_penalty + params.frequency_penalty * counts

    def _forbid(self, logits: Tensor) -> None:
        if self._grammar:
            self._grammar.mask(logits)
        if self.params.min_tokens and self._counts.total() < self.params.min_tokens:
            logits[list(self.params.stop_token_ids)] = -math.inf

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
        index = torch.searchsorted(cumulative, cumulative[-1] * self._random.random(), right=True)
        return int(index if ids is None else ids[index])

    def _scored(self, token: int, logits: Tensor) -> Token:
        if self.params.logprobs is None:
            return Token(token)
        logprobs = logits.log_softmax(0).nan_to_num_(nan=-9999.0, neginf=-9999.0)
        values, ids = logprobs.topk(min(self.params.logprobs, len(logprobs)))
        return Token(token, float(logprobs[token]), list(zip(ids.tolist(), values.tolist(), strict=True)))


def _generator(seed: int | None, choice: int) -> random.Random:
    return random.Random(None if seed is None else f"{seed}/{choice}")


def _nucleus(weights: Tensor, top_p: float) -> tuple[Tensor, Tensor]:
    """The fewest weights that hold `top_p` of the mass, and their indices."""
    mass = weights.sum() * top_p
    top, indices = weights.topk(min(_SHORTLIST, len(weights)))
    if top.sum() < mass:
        top, indices = weights.sort(descending=True)
    size = int(torch.searchsorted(top.cumsum(0), mass)) + 1
    return top[:size], indices[:size]
