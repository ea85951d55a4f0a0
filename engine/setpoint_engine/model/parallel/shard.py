"""One rank's part of the model, with its KV cache. Every rank is given the same calls, in the same order."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from setpoint_engine.core.errors import SettingError
from setpoint_engine.kernels.device import Device, Usage
from setpoint_engine.kernels.interface import CapturingDecoder, Decoder, DecoderShape, FlatBatch
from setpoint_engine.kernels.ranks import ALONE, Ranks
from setpoint_engine.kernels.weights import AdapterWeights
from setpoint_engine.model.memory.device_blocks import SLAB_BYTES, SlabPool
from setpoint_engine.model.memory.host_blocks import BlockStorage

Pairs = Sequence[tuple[int, int]]


@dataclass
class Shard:
    decoder: Decoder
    shape: DecoderShape  # of this part
    dtype: torch.dtype
    device: Device
    ranks: Ranks = ALONE
    slab_bytes: int = SLAB_BYTES

    def __post_init__(self) -> None:
        self.cache: BlockStorage | SlabPool
        self._swap: BlockStorage
        self._batch: FlatBatch
        self._hidden = torch.empty(0)
        self._slabs: SlabPool | None = None
        self._reserved_bytes = 0

    @property
    def queues_work(self) -> bool:
        """Then the host is free while a step runs."""
        return isinstance(self.decoder, CapturingDecoder)

    def capture(self, block_size: int, sequences: int) -> None:
        """For kernels that run as graphs. Their pool is made once, here, because graphs hold its address."""
        if isinstance(self.decoder, CapturingDecoder):
            self._slabs = SlabPool(
                self.shape.block_shape(block_size), self.dtype, self.device, self.slab_bytes
            )
            self.decoder.capture(self._slabs.tensor, sequences)

    def open_pools(self, block_size: int, most_blocks: int, swap_blocks: int) -> None:
        block_shape = self.shape.block_shape(block_size)
        self.cache = self._slabs or BlockStorage(most_blocks, block_shape, self.dtype)
        self._swap = BlockStorage(swap_blocks, block_shape, self.dtype)
        try:
            self.device.pin(self._swap, self._swap.tensor)
        except MemoryError as error:
            raise SettingError(f"{error}: lower --swap-space") from None

    def resize(self, blocks: int, workspace_bytes: int) -> int:
        """On a device that is too full for all these blocks, a step's workspace comes first."""
        if not self._slabs:
            return blocks
        self._reserved_bytes = 0
        self.device.release_unused()
        held = []
        with suppress(torch.OutOfMemoryError):
            held.append(self.device.reserve(workspace_bytes))
        granted = self._slabs.resize(blocks)
        held.clear()
        self.device.release_unused()
        return granted

    def attach(self, adapter: int, weights: AdapterWeights) -> bool:
        """Whether there was room for it."""
        try:
            self.decoder.attach(adapter, weights)
        except torch.OutOfMemoryError:
            return False
        return True

    def detach(self, adapter: int) -> None:
        with suppress(KeyError):  # this rank had no room for it
            self.decoder.detach(adapter)

    def move_blocks(self, swap_out: Pairs, give_back: list[int], swap_in: Pairs) -> None:
        """The copies and the step share one stream, so none has to be waited for."""
        for block, spare in swap_out:
            self._swap.block(spare).copy_(self.cache.block(block), non_blocking=True)
        self.cache.give_back(give_back)
        for spare, block in swap_in:
            self.cache.block(block).copy_(self._swap.block(spare), non_blocking=True)

    def prepare(self, batch: FlatBatch, workspace_bytes: int) -> bool:
        """Whether there is room for it. A rank that found out later would leave the others waiting."""
        self._hidden = torch.empty(0)
        try:
            self._batch = self._slabs.locate(batch) if self._slabs else batch
            if self.ranks.size > 1:
                self._reserve(workspace_bytes)
        except torch.OutOfMemoryError:
            self._reserved_bytes = 0
            return False
        return True

    def forward(self) -> None:
        self._hidden = self.decoder.forward(self._batch, self.cache.tensor)

    def logits(self, rows: Sequence[int]) -> Tensor:
        """For these rising rows of the last batch. May have columns past the vocabulary."""
        if rows[-1] - rows[0] == len(rows) - 1:
            hidden = self._hidden[rows[0] : rows[-1] + 1]
        else:
            hidden = self._hidden.index_select(0, self.device.upload(np.array(rows)))
        return self.ranks.join_columns(self.decoder.logits(hidden))

    def usage(self) -> Usage:
        self._hidden = torch.empty(0)
        return self.device.usage()

    def _reserve(self, workspace_bytes: int) -> None:
        if workspace_bytes > self._reserved_bytes:
            # Or torch would keep each smaller reservation beside the new one, until the device was full.
            self.device.release_unused()
            self._reserved_bytes = workspace_bytes
        self.device.reserve(self._reserved_bytes)
