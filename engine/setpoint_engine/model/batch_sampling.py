"""A step's sampling: row by row on the host, or for all rows together where the logits are."""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor

from setpoint_engine.kernels.device import Device
from setpoint_engine.model.sampling import Sampler, SamplingError, Token, apply_edits, log_probabilities

Outcome = Token | SamplingError


class HostSampling:
    rows = 64  # logits are as wide as the vocabulary, so they are made for this many rows at a time

    def __init__(self, outcomes: dict[int, Outcome]) -> None:
        self._outcomes = outcomes

    def score_prompt(self, sampler: Sampler, positions: range, logits: Tensor) -> None:
        sampler.score_prompt(logits)

    def draw(self, samplers: Mapping[int, Sampler], logits: Tensor) -> None:
        for (request_id, sampler), row in zip(samplers.items(), logits, strict=True):
            try:
                self._outcomes[request_id] = sampler.sample(row)
            except SamplingError as error:
                self._outcomes[request_id] = error

    def finish(self) -> None:
        pass


class DeviceSampling:
    """Queues its work, and reads all the results back in `finish`: the step's one wait for the device.

    No sampler changes before then, so a step that runs out of memory can be tried again.
    """

    rows = 128

    def __init__(self, outcomes: dict[int, Outcome], device: Device) -> None:
        self._outcomes = outcomes
        self._device = device
        self._pending: list[tuple[Tensor, Callable[[list[list[float]]], None]]] = []

    def score_prompt(self, sampler: Sampler, positions: range, logits: Tensor) -> None:
        tokens = self._device.upload(np.array(sampler.prompt[positions.start + 1 : positions.stop + 1]))
        self._pending.append(
            (
                _scored(tokens, logits, sampler.params.logprobs),
                lambda rows: sampler.prompt_scores.extend(_token(row, sampler) for row in rows),
            )
        )

    def draw(self, samplers: Mapping[int, Sampler], logits: Tensor) -> None:
        batch = list(samplers.values())
        alternatives = max((n for each in batch if (n := each.params.logprobs) is not None), default=None)
        adjusted = logits if alternatives is None else logits.clone()
        self._edit(batch, adjusted)
        self._forbid(batch, adjusted)
        peaks, tokens = adjusted.max(dim=1)
        drawing = [(row, each) for row, each in enumerate(batch) if not each.params.is_greedy]
        for ranked in (False, True):
            if group := {row: each for row, each in drawing if each.params.ranks(logits.shape[1]) == ranked}:
                rows = self._device.upload(np.array(list(group)))
                shifted = adjusted.index_select(0, rows).sub_(peaks.index_select(0, rows)[:, None])
                tokens.index_copy_(0, rows, self._draw(list(group.values()), shifted, ranked=ranked))
        table = torch.cat([peaks.double()[:, None], _scored(tokens, logits, alternatives)], dim=1)
        self._pending.append((table, partial(self._accept, samplers)))

    def finish(self) -> None:
        tables = [table.flatten() for table, _ in self._pending]
        # With nothing to read it still waits, so that a step's time is its own.
        values = self._device.download(
            torch.cat(tables) if tables else torch.empty(0, device=self._device.target)
        )
        for part, (table, deliver) in zip(
            values.split([len(each) for each in tables]), self._pending, strict=True
        ):
            deliver(part.view(table.shape).tolist())

    def _accept(self, samplers: Mapping[int, Sampler], rows: list[list[float]]) -> None:
        for (request_id, sampler), (peak, *row) in zip(samplers.items(), rows, strict=True):
            try:
                sampler.check_drawable(peak)
                sampler.accept(int(row[0]))
                self._outcomes[request_id] = _token(row, sampler)
            except SamplingError as error:
                self._outcomes[request_id] = error

    def _edit(self, batch: Sequence[Sampler], logits: Tensor) -> None:
        edited = [(row * logits.shape[1], edits) for row, each in enumerate(batch) if (edits := each.edits())]
        if edited:
            starts, edits_by_row = zip(*edited, strict=True)
            joined = [
                (
                    np.concatenate([start + ids for start, (ids, _) in zip(starts, kind, strict=True)]),
                    np.concatenate([values for _, values in kind]),
                )
                for kind in zip(*edits_by_row, strict=True)
            ]
            apply_edits(logits.view(-1), joined, self._device.upload)

    def _forbid(self, batch: Sequence[Sampler], logits: Tensor) -> None:
        if masks := {row: each.grammar.allowed_bits() for row, each in enumerate(batch) if each.grammar}:
            rows, bits = map(self._device.upload, (np.array(list(masks)), np.stack(list(masks.values()))))
            places = torch.arange(8, dtype=torch.uint8, device=bits.device)
            forbidden = ((bits[:, :, None] >> places) & 1).flatten(1)[:, : logits.shape[1]] == 0
            logits.index_copy_(0, rows, logits.index_select(0, rows).masked_fill_(forbidden, -math.inf))

    def _draw(self, batch: Sequence[Sampler], shifted: Tensor, *, ranked: bool) -> Tensor:
        """Sampler._draw for many rows, each of which peaks at 0."""
        vocab_size = shifted.shape[1]
        kept = [each.params.top_k if 0 < each.params.top_k < vocab_size else vocab_size for each in batch]
        settings = [
            (each.params.temperature, each.params.min_p, top_k, each.params.top_p, each.next_uniform)
            for each, top_k in zip(batch, kept, strict=True)
        ]
        temperature, min_p, top_k, top_p, uniform = self._device.upload(np.array(settings, float)).split(1, 1)
        weights = shifted.div_(temperature.float()).exp_()
        weights.masked_fill_(weights < min_p.float(), 0)
        ids = None
        if ranked:
            weights, ids = (
                weights.topk(max(kept)) if max(kept) < vocab_size else weights.sort(descending=True)
            )
            weights.masked_fill_(torch.arange(max(kept), device=weights.device) >= top_k, 0)
        cumulative = weights.cumsum(1, dtype=torch.float64)
        mass, last = cumulative[:, -1:], weights.shape[1] - 1
        if ranked:
            mass = cumulative.gather(1, torch.searchsorted(cumulative, mass * top_p).clamp_(max=last))
        # Clamped for rows of NaN, whose draw is thrown away but must not index out of bounds.
        index = torch.searchsorted(cumulative, mass * uniform, right=True).clamp_(max=last)
        return (index if ids is None else ids.gather(1, index))[:, 0]


def _scored(tokens: Tensor, logits: Tensor, alternatives: int | None) -> Tensor:
    """Rows of float64: the token, and if asked its log probability, the likeliest ids, and theirs."""
    columns = [tokens[:, None]]
    if alternatives is not None:
        logprobs = log_probabilities(logits)
        values, ids = logprobs.topk(min(alternatives, logits.shape[1]))
        columns += [logprobs.gather(1, tokens[:, None]), ids, values]
    return torch.cat([column.double() for column in columns], dim=1)


def _token(row: Sequence[float], sampler: Sampler) -> Token:
    if sampler.params.logprobs is None:
        return Token(int(row[0]))
    ids, values = row[2 : 1 + len(row) // 2], row[1 + len(row) // 2 :]
    return Token(
        int(row[0]), row[1], list(zip(map(int, ids), values, strict=True))[: sampler.params.logprobs]
    )
