"""Holds a model's pool of blocks and its adapters, and carries out the scheduler's plans on them."""

import logging
import math
from array import array
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from operator import attrgetter

from setpoint_engine.core.errors import SettingError
from setpoint_engine.core.memory import MIB
from setpoint_engine.core.plan import Chunk, StepPlan
from setpoint_engine.kernels.interface import Decoder, FlatBatch
from setpoint_engine.kernels.weights import AdapterWeights
from setpoint_engine.model.memory.device_blocks import SlabPool
from setpoint_engine.model.memory.host_blocks import BlockStorage
from setpoint_engine.model.parallel.group import ShardGroup
from setpoint_engine.model.parallel.shard import Shard
from setpoint_engine.model.sampling.batch import Outcome
from setpoint_engine.model.sampling.row import Sampler
from setpoint_engine.model.step import Accept, Step, Workings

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
    def __init__(
        self, shards: ShardGroup, vocab_size: int, workspace_bytes: tuple[int, int] = (0, 0), threads: int = 1
    ) -> None:
        """`workspace_bytes` is what a step needs: for sampling, and for each token."""
        self.shards = shards
        self.ran_out_of_memory = False  # in the last step that was executed, or in the last resize
        self._workings = Workings(shards, vocab_size, workspace_bytes, threads)
        self._tables: dict[int, tuple[Sequence[int], array[int]]] = {}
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
        return self.decoder.layers_run + self._workings.rows_sampled

    def resize(self, blocks: int) -> int:
        """Returns how many there is room for: fewer, if adapters or another process have the memory."""
        self._blocks_allowed = blocks
        blocks = max(1, blocks - sum(self._adapter_blocks.values()))
        granted = min(self.shards.ask(Shard.resize, blocks, sum(self._workings.workspace_bytes)))
        self._short_of_blocks = granted < blocks
        if self._short_of_blocks:
            logger.warning("The device has room for only %d of %d KV blocks.", granted, blocks)
        return granted

    def attach(self, adapter: Adapter) -> None:
        """Its memory comes out of the KV pool at the next `resize`."""
        block_bytes, allowed = self.cache.tensor[0].nbytes, self._blocks_allowed
        needed = math.ceil(_ADAPTER_PADDING * adapter.bytes / block_bytes)
        taken = sum(self._adapter_blocks.values())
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

    def execute(
        self, plan: StepPlan, samplers: Mapping[int, Sampler], accept: Accept | None = None
    ) -> dict[int, Outcome]:
        """Returns, by request id, a result for each chunk that samples. Drafts that hold go to `accept`."""
        step = self.lay_out(plan)
        step.forward()
        step.sample(samplers, accept)
        self.ran_out_of_memory = step.ran_out_of_memory
        return step.finish()

    def lay_out(self, plan: StepPlan) -> Step:
        """Needs nothing of the step before, which may still be running."""
        if plan.swap_out or plan.give_back or plan.swap_in:
            self.shards.run(Shard.move_blocks, plan.swap_out, plan.give_back, plan.swap_in)
        # Neighbours that have the same adapter share the reading of its weights.
        chunks = sorted(plan.chunks, key=attrgetter("adapter")) if self._adapter_blocks else plan.chunks
        batch = FlatBatch.of(chunks, self._packed_tables(chunks))
        return Step(self._workings, chunks, batch, is_short_of_blocks=self._short_of_blocks)

    def _packed_tables(self, chunks: Sequence[Chunk]) -> "list[array[int]]":
        """Kept from step to step, since the same list is the same table with at most more at its end."""
        before, self._tables = self._tables, {}
        for chunk in chunks:
            blocks, entry = chunk.blocks, before.get(chunk.request_id)
            if entry is None or entry[0] is not blocks:
                entry = (blocks, array("q", blocks))
            elif len(blocks) > len(entry[1]):
                entry[1].extend(blocks[len(entry[1]) :])
            self._tables[chunk.request_id] = entry
        return [packed for _, packed in self._tables.values()]
