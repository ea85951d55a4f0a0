"""Drafts with a smaller model, whose KV blocks have the same numbers as those of the model that it serves.

So it needs no accounting of its own, and shares prefixes. It computes nothing until a draft is due.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from setpoint_engine.core.plan import Chunk, StepPlan
from setpoint_engine.core.request import Request
from setpoint_engine.kernels.interface import FlatBatch, Span
from setpoint_engine.model.loading.model import LoadedModel
from setpoint_engine.model.memory.host_blocks import BlockStorage
from setpoint_engine.model.sampling.batch import HostSampling
from setpoint_engine.model.sampling.row import Sampler, SamplingError, apply_edits

# A draft ends once the draft model itself gives all of it less than this probability.
_LEAST_CONFIDENCE = 0.2


@dataclass
class _Draft:
    chunk: Chunk
    request: Request
    sampler: Sampler
    confidence: float = 1.0


class ModelDrafter:
    def __init__(self, model: LoadedModel, vocab_size: int, block_size: int, most_blocks: int) -> None:
        """`vocab_size` is that of the model that it serves, which may be padded otherwise."""
        self.model = model
        self._longest = min(model.max_model_len, model.long_rope_after or model.max_model_len)
        self._vocab_size, self._block_size = vocab_size, block_size
        self._cache = BlockStorage(most_blocks, model.shape.block_shape(block_size), model.dtype)
        # Of each block, how many slots from its start are computed for the tokens that it now holds.
        self._filled = np.zeros(most_blocks, np.int64)

    def draft(
        self, plan: StepPlan, requests: Mapping[int, Request], samplers: Mapping[int, Sampler], budget: int
    ) -> None:
        self._forget_what_changes(plan)
        going, spans = [], []
        for chunk in plan.chunks if requests else ():
            request = requests.get(chunk.request_id)
            if not (request and budget and chunk.end + chunk.lookahead <= self._longest):
                continue
            start = self._first_missing(request)
            end = min(chunk.end, start + budget)  # a long prompt takes a few steps to catch up with
            spans.append(self._span(request, request.tokens[start:end], start))
            budget -= end - start
            if end == chunk.end:
                going.append(_Draft(chunk, request, samplers[request.id]))
        while spans:
            going = self._extend(plan, going, spans)
            spans = [self._span(each.request, each.chunk.tokens[-1:], each.chunk.end - 1) for each in going]

    def _forget_what_changes(self, plan: StepPlan) -> None:
        self._cache.give_back(plan.give_back)
        for block in (*plan.give_back, *(block for _, block in plan.swap_in)):
            self._filled[block] = 0
        for chunk in plan.chunks:
            index, slot = divmod(chunk.start, self._block_size)
            first, *others = chunk.blocks[index : (chunk.end + chunk.lookahead - 1) // self._block_size + 1]
            self._filled[first] = min(self._filled[first], slot)
            for block in others:
                self._filled[block] = 0

    def _first_missing(self, request: Request) -> int:
        """There is always one, since the last known token's slot has just been forgotten."""
        filled = self._filled[request.blocks[request.first_block :]]
        index = int((filled < self._block_size).argmax())
        return (request.first_block + index) * self._block_size + int(filled[index])

    def _span(self, request: Request, tokens: Sequence[int], start: int) -> Span:
        """It sees only the blocks that the request still holds, which under a window aren't all."""
        size, end = self._block_size, start + len(tokens)
        for index in range(start // size, (end - 1) // size + 1):
            self._filled[request.blocks[index]] = min(size, end - index * size)
        known = [token if token < self.model.shape.vocab_size else 0 for token in tokens]
        skipped = request.first_block * size
        return Span(known, start - skipped, request.blocks[request.first_block :], rope_offset=skipped)

    def _extend(self, plan: StepPlan, drafts: Sequence[_Draft], spans: Sequence[Span]) -> list[_Draft]:
        """Adds a token to each, from the last row of its span. Returns those that are to go on."""
        batch, decoder = FlatBatch.of(spans), self.model.decoder
        lasts = decoder.forward(batch, self._cache.tensor)[batch.query_starts[1 : len(drafts) + 1] - 1]
        rows = (row for part in lasts.split(HostSampling.rows) if len(part) for row in decoder.logits(part))
        return [each for each, logits in zip(drafts, rows, strict=True) if self._guess(plan, each, logits)]

    def _guess(self, plan: StepPlan, draft: _Draft, logits: Tensor) -> bool:
        """It draws with the random number that the step will use, so models that agree draw alike."""
        chunk, sampler = draft.chunk, draft.sampler
        logits = torch.nn.functional.pad(logits, (0, self._vocab_size - len(logits)), value=-math.inf)
        apply_edits([sampler], logits, torch.from_numpy)
        if sampler.grammar and not chunk.drafts:  # it can't be moved ahead and back again
            sampler.grammar.mask(logits)
        try:
            token = sampler.choose(logits, ahead=chunk.drafts)
        except SamplingError:
            return False
        plan.add_draft(chunk, token)
        draft.confidence *= float(logits.softmax(0)[token])
        return chunk.drafts < chunk.lookahead and draft.confidence >= _LEAST_CONFIDENCE
