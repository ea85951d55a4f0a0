"""A step's sampling: row by row on the host's threads, or for all rows together where the logits are."""

import math
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from setpoint_engine.kernels.device import Device
from setpoint_engine.model.sampling.row import Sampler, SamplingError, Token, apply_edits, log_probabilities

Outcome = Token | SamplingError

_LOGITS_FOR_A_THREAD = 1 << 18  # fewer take less time to draw from than a thread takes to wake
# Nearly every draw falls among this many tokens, which spares top-p a sort of the vocabulary.
SHORTLIST = 1024
_UNSURE = -1


@cache
def _helpers(threads: int) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(threads, "sampling")


class HostSampling:
    """NumPy and torch release Python's lock, so threads can share the rows."""

    rows = 64  # logits are as wide as the vocabulary, so they are made for this many rows at a time

    def __init__(self, outcomes: dict[int, Outcome], threads: int = 1) -> None:
        self._outcomes = outcomes
        self._threads = threads

    def score_prompt(self, sampler: Sampler, positions: range, logits: Tensor) -> None:
        sampler.score_prompt(logits)

    def draw(self, samplers: Mapping[int, Sampler], logits: Tensor) -> None:
        rows, drawn = iter(list(zip(samplers.items(), logits, strict=True))), dict[int, Outcome]()

        def work() -> None:
            for (request_id, sampler), row in rows:
                try:
                    drawn[request_id] = sampler.sample(row)
                except SamplingError as error:
                    drawn[request_id] = error

        costly = sum(not each.params.is_greedy or bool(each.params.logprobs) for each in samplers.values())
        threads = min(self._threads, costly, costly * logits.shape[1] // _LOGITS_FOR_A_THREAD)
        helping = [_helpers(self._threads - 1).submit(work) for _ in range(threads - 1)]
        work()
        for each in helping:
            each.result()
        self._outcomes.update((request_id, drawn[request_id]) for request_id in samplers)

    def finish(self) -> None:
        pass


class _Draws(NamedTuple):
    samplers: Mapping[int, Sampler]
    # Kept only where top-p may have to be done again: as the model gave them, and after edits.
    logits: tuple[Tensor, Tensor] | None


class DeviceSampling:
    """Queues its work, and reads all the results back at once: the step's one wait for the device.

    No sampler changes before `finish`, so a step that runs out of memory can be tried again.
    """

    rows = 128

    def __init__(self, outcomes: dict[int, Outcome], device: Device) -> None:
        self._outcomes = outcomes
        self._device = device
        self._queued: list[tuple[Tensor, Sampler | _Draws]] = []  # a sampler alone is for its prompt's scores
        self._read: list[tuple[list[list[float]], Sampler | _Draws]] | None = None

    def score_prompt(self, sampler: Sampler, positions: range, logits: Tensor) -> None:
        tokens = self._device.upload(np.array(sampler.prompt[positions.start + 1 : positions.stop + 1]))
        self._queued.append((_scored(tokens, logits, sampler.params.logprobs), sampler))

    def draw(self, samplers: Mapping[int, Sampler], logits: Tensor) -> None:
        batch = list(samplers.values())
        alternatives = max([n for each in batch if (n := each.params.logprobs) is not None], default=None)
        adjusted = logits if alternatives is None else logits.clone()
        apply_edits(batch, adjusted, self._device.upload)
        self._forbid(batch, adjusted)
        peaks, tokens = adjusted.max(dim=1)
        settings = _settings_of(batch, logits.shape[1])
        temperature, _, top_k, top_p, _ = settings.T
        is_ranked = (temperature > 0) & ((top_k > 0) | (top_p < 1))
        for group, draw in (((temperature > 0) & ~is_ranked, _draw), (is_ranked, _draw_by_rank)):
            if group.all():
                tokens = draw(self._weighed(settings, adjusted - peaks[:, None]))
            elif group.any():
                rows = self._device.upload(np.flatnonzero(group))
                shifted = adjusted.index_select(0, rows).sub_(peaks.index_select(0, rows)[:, None])
                tokens.index_copy_(0, rows, draw(self._weighed(settings[group], shifted)))
        table = torch.cat([peaks.double()[:, None], _scored(tokens, logits, alternatives)], dim=1)
        self._queued.append((table, _Draws(samplers, (logits, adjusted) if is_ranked.any() else None)))

    def wait(self) -> dict[int, int]:
        """Each request's token, which is all that the next step needs."""
        tables = [table.flatten() for table, _ in self._queued]
        # With nothing to read it still waits, so that a step's time is its own.
        values = self._device.download(
            torch.cat(tables) if tables else torch.empty(0, device=self._device.target)
        ).numpy()
        self._read, tokens = [], dict[int, int]()
        for table, owner in self._queued:
            rows, values = values[: table.numel()].reshape(table.shape), values[table.numel() :]
            if isinstance(owner, _Draws):
                for row in np.flatnonzero(rows[:, 1] == _UNSURE).tolist():
                    self._draw_on_the_host(owner, row, rows[row])
                tokens.update(zip(owner.samplers, rows[:, 1].astype(int).tolist(), strict=True))
                owner = owner._replace(logits=None)
            self._read.append((rows.tolist(), owner))
        self._queued = []
        return tokens

    def finish(self) -> None:
        if self._read is None:
            self.wait()
        read, self._read = self._read or [], None
        for rows, owner in read:
            if isinstance(owner, _Draws):
                self._accept(owner.samplers, rows)
            else:
                owner.prompt_scores.extend(_token(row, owner) for row in rows)

    def _draw_on_the_host(self, draws: _Draws, row: int, result: np.ndarray) -> None:
        """Mends a row of results, whose draw fell where the shortlist couldn't settle it."""
        assert draws.logits
        sampler, (logits, adjusted) = list(draws.samplers.values())[row], draws.logits
        result[1] = token = (
            sampler.choose(self._device.download(adjusted[row])) if np.isfinite(result[0]) else 0
        )
        if sampler.params.logprobs is not None:
            result[2] = sampler.scored(token, self._device.download(logits[row])).logprob

    def _accept(self, samplers: Mapping[int, Sampler], rows: list[list[float]]) -> None:
        for (request_id, sampler), row in zip(samplers.items(), rows, strict=True):
            try:
                if not math.isfinite(row[0]):
                    sampler.check_drawable(row[0])
                sampler.accept(token := int(row[1]))
                is_bare = sampler.params.logprobs is None
                self._outcomes[request_id] = Token(token) if is_bare else _token(row[1:], sampler)
            except SamplingError as error:
                self._outcomes[request_id] = error

    def _forbid(self, batch: Sequence[Sampler], logits: Tensor) -> None:
        if masks := {row: each.grammar.allowed_bits() for row, each in enumerate(batch) if each.grammar}:
            rows, bits = map(self._device.upload, (np.array(list(masks)), np.stack(list(masks.values()))))
            places = torch.arange(8, dtype=torch.uint8, device=bits.device)
            forbidden = ((bits[:, :, None] >> places) & 1).flatten(1)[:, : logits.shape[1]] == 0
            logits.index_copy_(0, rows, logits.index_select(0, rows).masked_fill_(forbidden, -math.inf))

    def _weighed(self, settings: np.ndarray, shifted: Tensor) -> "_Rows":
        """Each row of `shifted` peaks at 0."""
        temperature, min_p, top_k, top_p, uniform = self._device.upload(
            settings.T[:, :, None].copy()
        ).unbind()
        weights = shifted.div_(temperature.float()).exp_()
        if settings[:, 1].any():
            weights.masked_fill_(weights < min_p.float(), 0)
        ranks = int(np.where(settings[:, 2] > 0, settings[:, 2], min(SHORTLIST, shifted.shape[1])).max())
        return _Rows(weights, top_k if settings[:, 2].any() else None, top_p, uniform, ranks)


def _settings_of(batch: Sequence[Sampler], width: int) -> np.ndarray:
    """For each, its packed parameters and its random number."""
    packed = np.frombuffer(b"".join([each.params.packed for each in batch])).reshape(len(batch), -1)
    settings = np.column_stack([packed, [each.next_uniform for each in batch]])
    settings[settings[:, 2] >= width, 2] = 0
    return settings


class _Rows(NamedTuple):
    weights: Tensor
    top_k: Tensor | None  # a column, as are the next two; 0 for all
    top_p: Tensor
    uniform: Tensor
    ranks: int  # the most that any row needs in order


def _draw(rows: _Rows) -> Tensor:
    cumulative = rows.weights.cumsum(1, dtype=torch.float64)
    index = torch.searchsorted(cumulative, cumulative[:, -1:] * rows.uniform, right=True)
    # Clamped for rows of NaN, whose draw is thrown away but must not index out of bounds.
    return index.clamp_(max=cumulative.shape[1] - 1)[:, 0]


def _draw_by_rank(rows: _Rows) -> Tensor:
    """Exact, or else `_UNSURE`.

    A nucleus that ends past the shortlist has top-p's mass and less than one more token's, whose weight is at
    most the shortlist's last. Nearly always, both ends of that range give the same token.
    """
    weights, top_k, top_p, uniform, ranks = rows
    top, ids = weights.topk(ranks)
    if top_k is not None:
        top.masked_fill_((torch.arange(ranks, device=top.device) >= top_k) & (top_k > 0), 0)
    cumulative = top.cumsum(1, dtype=torch.float64)
    total = cumulative[:, -1:]
    if ranks < weights.shape[1]:
        whole = weights.sum(1, keepdim=True)
        total = whole if top_k is None else torch.where(top_k > 0, total, whole)
    end = torch.searchsorted(cumulative, least := total * top_p)
    listed = cumulative.gather(1, end.clamp(max=ranks - 1))
    masses = torch.where(end < ranks, listed, torch.cat([least, least + top[:, -1:]], dim=1))
    index, other = torch.searchsorted(cumulative, masses * uniform, right=True).unbind(1)
    tokens = ids.gather(1, index.clamp(max=ranks - 1)[:, None])[:, 0]
    return tokens.masked_fill_((index != other) | (index >= ranks), _UNSURE)


def _scored(tokens: Tensor, logits: Tensor, alternatives: int | None) -> Tensor:
    """Rows of float64: the token, and if asked its log probability, the likeliest ids, and theirs."""
    columns = [tokens[:, None]]
    if alternatives is not None:
        logprobs = log_probabilities(logits)
        values, ids = logprobs.topk(min(alternatives, logits.shape[1]))
        columns += [logprobs.gather(1, tokens.clamp(min=0)[:, None]), ids, values]
    return torch.cat([column.double() for column in columns], dim=1)


def _token(row: Sequence[float], sampler: Sampler) -> Token:
    if sampler.params.logprobs is None:
        return Token(int(row[0]))
    ids, values = row[2 : 1 + len(row) // 2], row[1 + len(row) // 2 :]
    return Token(
        int(row[0]), row[1], list(zip(map(int, ids), values, strict=True))[: sampler.params.logprobs]
    )
