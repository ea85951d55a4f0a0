"""Turns one request's logits into its next token. Nothing here depends on the rest of the batch."""

import math
import random
import sys
from array import array
from bisect import bisect_right
from collections.abc import Callable, Iterable, Mapping, Sequence
from copy import copy
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any, overload

import numpy as np
import torch
from torch import Tensor

if TYPE_CHECKING:  # so that a step can run with no more than torch and NumPy installed
    from setpoint_engine.model.grammar.matching import Grammar

Edit = tuple[np.ndarray, np.ndarray]  # token ids, and a float32 for each

# Below this, dividing by the temperature overflows, and the draw is greedy in all but name.
_GREEDY_TEMPERATURE = 1e-5
# Top-k and top-p look only at tokens above the first of these weights that lets enough through.
_FLOORS = (*np.float32(10) ** -np.arange(2, 8, dtype=np.float32), np.float32(0))
_SUMMED_AT_ONCE = 256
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

    @cached_property
    def is_greedy(self) -> bool:
        return self.temperature < _GREEDY_TEMPERATURE or self.top_k == 1

    def ranks(self, vocab_size: int) -> bool:
        """Whether a draw needs the tokens in order of likelihood."""
        return 0 < self.top_k < vocab_size or self.top_p < 1

    @cached_property
    def packed(self) -> bytes:
        """As float64: the temperature, which is 0 if it is greedy, min-p, top-k and top-p."""
        top_k = min(max(0, self.top_k), sys.maxsize)
        return array(
            "d", (0 if self.is_greedy else self.temperature, self.min_p, top_k, self.top_p)
        ).tobytes()

    @cached_property
    def penalises(self) -> bool:
        return bool(self.repetition_penalty != 1 or self.presence_penalty or self.frequency_penalty)

    @cached_property
    def biases(self) -> Edit:
        return _edit(self.logit_bias)

    @cached_property
    def biases_until_min_tokens(self) -> Edit:
        return _edit({**self.logit_bias, **dict.fromkeys(self.stop_token_ids, -math.inf)})


@dataclass(slots=True)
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
        self._prompt_ids = array("q", sorted(set(prompt)) if params.repetition_penalty != 1 else ())
        self._start(grammar, choice=0)

    def sibling(self, choice: int) -> "Sampler":
        """For another choice of the same request, before either has drawn. It shares `prompt_scores`."""
        sibling = copy(self)
        sibling._start(self.grammar, choice)
        return sibling

    def release(self) -> None:
        """Lets go of what only another draw would need."""
        self.grammar: Grammar | None = None
        self._forget_output()

    def _start(self, grammar: "Grammar | None", choice: int) -> None:
        self.grammar = grammar and grammar.copy()
        self._scores_prompt = self.params.scores_prompt and choice == 0
        self._drawn = 0
        self._forget_output()
        self._repeated += self._prompt_ids
        self._random = random.Random(None if self.params.seed is None else f"{self.params.seed}/{choice}")
        # Each token has its own, drawn ahead, so that neither a retried step nor a draft changes a draw.
        self.next_uniform = self._random.random()
        self._later_uniforms: list[float] = []

    def _forget_output(self) -> None:
        # Each different token of the output, with what its logit loses. A step changes one entry.
        self._output_ids, self._penalties = array("q"), array("f")
        self._repeated = array("q")  # each different token of the prompt and the output
        self._places: dict[int, int] = {}
        self._counts: list[int] = []

    def unscored_positions(self, start: int, end: int) -> range:
        """Of these positions, those whose logits are still needed to score the prompt token after them."""
        if not self._scores_prompt:
            return range(0)
        return range(max(start, len(self.prompt_scores) - 1), min(end, len(self.prompt) - 1))

    def score_prompt(self, logits: Tensor) -> None:
        for row in logits:
            self.prompt_scores.append(self.scored(self.prompt[len(self.prompt_scores)], row))

    def sample(self, logits: Tensor) -> Token:
        """Takes [vocab] on the host, and may overwrite it."""
        adjusted = logits if self.params.logprobs is None else logits.clone()
        apply_edits([self], adjusted, torch.from_numpy)
        if self.grammar:
            self.grammar.mask(adjusted)
        self.accept(token := self.choose(adjusted))
        return self.scored(token, logits)

    def choose(self, adjusted: Tensor, ahead: int = 0) -> int:
        """The token that these logits give, as the next or so many after it. It changes nothing."""
        values = adjusted.numpy()
        token = int(values.argmax())  # several times faster than torch's
        self.check_drawable(peak := float(values[token]))
        if self.params.is_greedy:
            return token
        while len(self._later_uniforms) < ahead:
            self._later_uniforms.append(self._random.random())
        weights = (adjusted - peak).div_(self.params.temperature).exp_().numpy()
        return _draw(weights, self.params, self._later_uniforms[ahead - 1] if ahead else self.next_uniform)

    @property
    def biases(self) -> Edit:
        params = self.params
        return params.biases_until_min_tokens if self._drawn < params.min_tokens else params.biases

    def check_drawable(self, peak: float) -> None:
        if peak == -math.inf and (self.grammar or self.params.min_tokens):
            raise SamplingError("no token can be drawn: the request forbids them all")
        if not math.isfinite(peak):
            raise BrokenModelError(
                "the model's logits are not finite: its weights are damaged, or it overflowed its dtype"
            )

    def accept(self, token: int) -> None:
        self._drawn += 1
        if self.params.penalises:
            self._penalise(token)
        self.next_uniform = self._later_uniforms.pop(0) if self._later_uniforms else self._random.random()
        if self.grammar and (problem := self.grammar.accept(token)):
            raise SamplingError(f"the response format can't be followed: {problem}")

    def _penalise(self, token: int) -> None:
        if (place := self._places.setdefault(token, len(self._counts))) == len(self._counts):
            self._output_ids.append(token)
            self._penalties.append(0)
            self._counts.append(0)
            if (ids := self._prompt_ids) and ids[bisect_right(ids, token) - 1] != token:
                self._repeated.append(token)
        self._counts[place] = count = self._counts[place] + 1
        self._penalties[place] = -(self.params.presence_penalty + self.params.frequency_penalty * count)

    def scored(self, token: int, logits: Tensor) -> Token:
        if self.params.logprobs is None:
            return Token(token)
        logprobs = log_probabilities(logits)
        values, ids = logprobs.topk(min(self.params.logprobs, len(logprobs)))
        return Token(token, float(logprobs[token]), list(zip(ids.tolist(), values.tolist(), strict=True)))


def apply_edits(samplers: Sequence[Sampler], logits: Tensor, upload: Callable[[np.ndarray], Tensor]) -> None:
    """In order: adds biases, scales repeated tokens towards less likely, and adds penalties.

    `logits` has a row for each sampler, and is contiguous.
    """
    flat, starts = logits.view(-1), np.arange(len(samplers)) * logits.shape[-1]

    def joined(parts: Sequence[Any], dtype: type) -> np.ndarray:
        return np.frombuffer(bytearray().join(parts), dtype)

    def located(ids: Sequence[Any], lengths: Sequence[int]) -> Tensor:
        return upload(joined(ids, np.int64) + starts.repeat(lengths))

    def add(ids: Sequence[Any], values: Sequence[Any]) -> None:
        if any(lengths := list(map(len, ids))):
            flat.index_add_(0, located(ids, lengths), upload(joined(values, np.float32)))

    if [each for each in samplers if each.params.logit_bias or each.params.min_tokens]:
        add(*zip(*(each.biases for each in samplers), strict=True))
    repeats = [each._repeated for each in samplers]
    if any(lengths := list(map(len, repeats))):
        ids = located(repeats, lengths)
        factors = upload(np.array([each.params.repetition_penalty for each in samplers], np.float32))
        old, factors = flat.index_select(0, ids), factors.index_select(0, ids // logits.shape[-1])
        flat.index_copy_(0, ids, torch.where(old > 0, old / factors, old * factors))
    add([each._output_ids for each in samplers], [each._penalties for each in samplers])


def log_probabilities(logits: Tensor) -> Tensor:
    return logits.log_softmax(-1).nan_to_num_(nan=-9999.0, neginf=-9999.0)


def _edit(values: Mapping[int, float]) -> Edit:
    return np.fromiter(values, np.int64), np.fromiter(values.values(), np.float32)


def _draw(weights: np.ndarray, params: SamplingParams, uniform: float) -> int:
    """Each weight is relative to the likeliest token's."""
    if params.min_p:
        weights[weights < params.min_p] = 0
    if params.ranks(len(weights)):
        return _draw_by_rank(weights, params, uniform)
    # In two levels, because a running sum of the whole vocabulary takes longer than all else here.
    firsts = np.arange(0, len(weights), _SUMMED_AT_ONCE)
    sums = np.add.reduceat(weights, firsts).astype(np.float64)
    cumulative = sums.cumsum()
    part = _falls_in(cumulative, uniform)
    left = 1 - (cumulative[part] - uniform * cumulative[-1]) / sums[part]
    within = weights[firsts[part] : firsts[part] + _SUMMED_AT_ONCE].cumsum(dtype=np.float64)
    return int(firsts[part]) + _falls_in(within, max(0, left))


def _draw_by_rank(weights: np.ndarray, params: SamplingParams, uniform: float) -> int:
    top_k = params.top_k if 0 < params.top_k < len(weights) else None
    mass = math.inf if top_k else params.top_p * float(weights.sum())
    for floor in _FLOORS:
        likely = weights[ids := np.flatnonzero(weights > floor)]
        if len(ids) >= top_k if top_k else likely.sum() >= mass:
            break
    ranked = np.sort(likely)[::-1][:top_k]  # without their ids, which is several times faster
    cumulative = ranked.cumsum(dtype=np.float64)
    kept = cumulative.searchsorted(params.top_p * cumulative[-1] if top_k else mass) + 1
    rank = _falls_in(cumulative[:kept], uniform)
    return int(ids[likely == ranked[rank]][rank - np.count_nonzero(likely > ranked[rank])])


def _falls_in(cumulative: np.ndarray, share: float) -> int:
    """Never an entry that has no weight, however the product rounds."""
    total = float(cumulative[-1])
    return int(cumulative.searchsorted(min(share * total, math.nextafter(total, 0)), "right"))
