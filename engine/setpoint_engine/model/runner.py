"""Carries out one planned step: moves blocks, runs the decoder on one flat batch, and samples."""

import logging
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate
from operator import attrgetter

import torch
from torch import Tensor

from setpoint_engine.core.errors import SettingError
from setpoint_engine.core.memory import MIB
from setpoint_engine.core.plan import Chunk, StepPlan
from setpoint_engine.kernels.interface import CapturingDecoder, Decoder, FlatBatch, Span
from setpoint_engine.kernels.weights import AdapterWeights
from setpoint_engine.model.batch_sampling import DeviceSampling, HostSampling, Outcome
from setpoint_engine.model.sampling import Sampler
from setpoint_engine.model.shard import Shard
from setpoint_engine.model.shards import Shards
from setpoint_engine.model.slabs import SlabPool
from setpoint_engine.model.storage import BlockStorage

logger = logging.getLogger(__name__)

_ADAPTER_PADDING = 2  # kernels round a rank up to their tiles


@dataclass(frozen=True)
class Adapter:
    id: int  # new for each reading, so that other weights under an old name never hit its cached prefixes
    source: str
    rank: int
    weights: AdapterWeights

    @property
    def bytes(self) -> int:
        return sum(matrix.nbytes for pair in self.weights.values() for matrix in pair)


class Runner:
    def __init__(self, shards: Shards, vocab_size: int, workspace_bytes: tuple[int, int] = (0, 0)) -> None:
        """`workspace_bytes` is what a step needs: for sampling, and for each token."""
        self.shards = shards
        self.ran_out_of_memory = False  # in the last step, or in the last resize
        self._vocab_size = vocab_size
        self._workspace_bytes = workspace_bytes
        self._rows_sampled = 0
        self._short_of_blocks = False
        self._blocks_allowed = 0  # by the knobs, for KV and adapters together
        self._adapter_blocks: dict[int, int] = {}

    @property
    def decoder(self) -> Decoder:
        return self.shards.local.decoder

    @property
    def cache(self) -> BlockStorage | SlabPool:
        return self.shards.local.cache

    @property
    def progress(self) -> int:
        """Rises all through a step that is merely slow."""
        return self.decoder.layers_run + self._rows_sampled

    def resize(self, blocks: int) -> int:
        """Returns how many there is room for: fewer, if adapters or another process have the memory."""
        self._blocks_allowed = blocks
        blocks = max(1, blocks - sum(self._adapter_blocks.values()))
        granted = min(self.shards.ask(Shard.resize, blocks, sum(self._workspace_bytes)))
        self._short_of_blocks = granted < blocks
        if self._short_of_blocks:
            logger.warning("The device has room for only %d of %d KV blocks.", granted, blocks)
        return granted

    def attach(self, adapter: Adapter) -> None:
        """Its memory comes out of the KV pool at the next `resize`."""
        block_bytes, allowed = self.cache.tensor[0].nbytes, self._blocks_allowed
        needed, taken = (
            math.ceil(_ADAPTER_PADDING * adapter.bytes / block_bytes),
            sum(self._adapter_blocks.values()),
        )
        no_room = f"adapter {adapter.source!r} needs {math.ceil(needed * block_bytes / MIB)} MiB"
        if taken + needed > allowed / 2:
            raise SettingError(
                f"{no_room}, but adapters may take only half of the KV cache's "
                f"{allowed * block_bytes // MIB} MiB, and others have {taken * block_bytes // MIB}: "
                "remove one, or give the engine more memory"
            )
        self.resize(allowed - needed)  # a device's pool makes way first
        if not all(self.shards.ask(Shard.attach, adapter.id, adapter.weights)):
            self.shards.run(Shard.detach, adapter.id)
            self.resize(allowed)
            raise SettingError(f"{no_room}, and the device has no room for it")
        self._blocks_allowed, self._adapter_blocks[adapter.id] = allowed, needed

    def detach(self, adapter: int) -> None:
        """No unfinished request may name it."""
        del self._adapter_blocks[adapter]
        self.shards.run(Shard.detach, adapter)

    def execute(self, plan: StepPlan, samplers: Mapping[int, Sampler]) -> dict[int, Outcome]:
        """Returns, by request id, a result for each chunk that samples."""
        self.ran_out_of_memory = self._short_of_blocks
        if plan.swap_out or plan.give_back or plan.swap_in:
            self.shards.run(Shard.move_blocks, plan.swap_out, plan.give_back, plan.swap_in)
        outcomes: dict[int, Outcome] = {}
        # Neighbours that have the same adapter share the reading of its weights.
        parts = [sorted(plan.chunks, key=attrgetter("adapter")) if self._adapter_blocks else plan.chunks]
        while parts:
            chunks = [chunk for chunk in parts.pop() if chunk.request_id not in outcomes]
            if chunks and not self._try(chunks, samplers, outcomes):
                self.ran_out_of_memory = True
                parts += reversed(_halves(chunks))
        return outcomes

    def _try(
        self, chunks: Sequence[Chunk], samplers: Mapping[int, Sampler], outcomes: dict[int, Outcome]
    ) -> bool:
        """False if memory ran out. Running a token again only writes the same KV again."""
        batch = FlatBatch.of(
            [Span(each.tokens, each.start, each.blocks, each.adapter, each.rope_offset) for each in chunks]
        )
        for_sampling, per_token = self._workspace_bytes
        if not all(self.shards.ask(Shard.prepare, batch, for_sampling + per_token * len(batch.token_ids))):
            return False
        try:
            self.shards.run(Shard.forward)
            self._sample(chunks, samplers, outcomes)
        except torch.OutOfMemoryError:
            if self.shards.followers:  # they are midway through the step, and can't be called back
                raise
            return False
        return True

    def _sample(
        self, chunks: Sequence[Chunk], samplers: Mapping[int, Sampler], outcomes: dict[int, Outcome]
    ) -> None:
        on_device = isinstance(self.decoder, CapturingDecoder)
        sampling = DeviceSampling(outcomes, self.shards.local.device) if on_device else HostSampling(outcomes)
        last_rows: list[tuple[int, int]] = []
        for chunk, end in zip(chunks, accumulate(len(chunk.tokens) for chunk in chunks), strict=True):
            sampler, offset = samplers[chunk.request_id], end - chunk.end
            unscored = sampler.unscored_positions(chunk.start, chunk.end)
            for first in range(0, len(unscored), sampling.rows):
                positions = unscored[first : first + sampling.rows]
                logits = self._logits(range(positions.start + offset, positions.stop + offset))
                sampling.score_prompt(sampler, positions, logits)
            if chunk.samples:
                last_rows.append((chunk.request_id, end - 1))
        for first in range(0, len(last_rows), sampling.rows):
            ids, rows = zip(*last_rows[first : first + sampling.rows], strict=True)
            sampling.draw({request_id: samplers[request_id] for request_id in ids}, self._logits(rows))
        sampling.finish()

    def _logits(self, rows: Sequence[int]) -> Tensor:
        self._rows_sampled += len(rows)
        return self.shards.run(Shard.logits, rows)[:, : self._vocab_size].contiguous()


def _halves(chunks: Sequence[Chunk]) -> list[list[Chunk]]:
    """In the order that they must run."""
    if len(chunks) > 1:
        return [list(chunks[: len(chunks) // 2]), list(chunks[len(chunks) // 2 :])]
    (chunk,) = chunks
    if not (half := len(chunk.tokens) // 2):
        raise torch.OutOfMemoryError("the device has no room to run even one token")
    first = replace(chunk, tokens=chunk.tokens[:half], samples=False)
    return [[first], [replace(chunk, tokens=chunk.tokens[half:], start=first.end)]]
