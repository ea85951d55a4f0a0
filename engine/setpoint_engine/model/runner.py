"""Carries out one planned step: moves blocks, runs the decoder on one flat batch, and samples."""

from collections.abc import Mapping
from itertools import accumulate

from torch import Tensor

from setpoint_engine.core.plan import Chunk, StepPlan
from setpoint_engine.kernels.interface import Decoder, FlatBatch, Span
from setpoint_engine.model.sampling import Sampler, SamplingError, Token
from setpoint_engine.model.storage import BlockStorage

# Logits are as wide as the vocabulary, so they are made for this many rows at a time.
LOGIT_ROWS = 48


class Runner:
    def __init__(self, decoder: Decoder, cache: BlockStorage, swap: BlockStorage) -> None:
        self.decoder = decoder
        self.cache = cache
        self._swap = swap
        self._rows_sampled = 0

    @property
    def progress(self) -> int:
        """Rises all through a step that is merely slow."""
        return self.decoder.layers_run + self._rows_sampled

    def execute(self, plan: StepPlan, samplers: Mapping[int, Sampler]) -> dict[int, Token | SamplingError]:
        """Returns, by request id, a result for each chunk that samples."""
        self.cache.copy_to(self._swap, plan.swap_out)
        self.cache.give_back(plan.give_back)
        self._swap.copy_to(self.cache, plan.swap_in)
        if not plan.chunks:
            return {}

        batch = FlatBatch.of([Span(chunk.tokens, chunk.start, chunk.blocks) for chunk in plan.chunks])
        hidden = self.decoder.forward(batch, self.cache.tensor)  # [tokens, hidden]

        last_rows: list[tuple[int, int]] = []
        for chunk, end in zip(plan.chunks, accumulate(len(c.tokens) for c in plan.chunks), strict=True):
            self._score_prompt(chunk, samplers[chunk.request_id], hidden, end - len(chunk.tokens))
            if chunk.samples:
                last_rows.append((chunk.request_id, end - 1))

        results: dict[int, Token | SamplingError] = {}
        for first in range(0, len(last_rows), LOGIT_ROWS):
            ids, rows = zip(*last_rows[first : first + LOGIT_ROWS], strict=True)
            for request_id, logits in zip(ids, self._logits(hidden[list(rows)]), strict=True):
                try:
                    results[request_id] = samplers[request_id].sample(logits)
                except SamplingError as error:
                    results[request_id] = error
        return results

    def _score_prompt(self, chunk: Chunk, sampler: Sampler, hidden: Tensor, first_row: int) -> None:
        if positions := sampler.unscored_positions(chunk.start, chunk.end):
            start = first_row + positions.start - chunk.start
            for rows in hidden[start : start + len(positions)].split(LOGIT_ROWS):
                sampler.score_prompt(self._logits(rows))

    def _logits(self, hidden: Tensor) -> Tensor:
        self._rows_sampled += len(hidden)
        return self.decoder.logits(hidden)
