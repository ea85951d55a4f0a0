"""How many KV blocks a setting of the knobs leaves room for."""

import math
from dataclasses import dataclass, replace
from typing import Self

from setpoint_engine.core.errors import SettingError
from setpoint_engine.core.knobs import Knob, Knobs

MIB = 1 << 20


@dataclass(frozen=True)
class MemoryPlan:
    total_bytes: int  # what gpuMemoryUtilization is a share of
    fixed_bytes: int  # the runtime, the weights and the swap pool
    bytes_per_step_token: int
    bytes_per_sequence: int
    bytes_per_block: int
    block_size: int
    max_blocks: int | None = None

    def bytes_needed(self, knobs: Knobs, blocks: int) -> int:
        return (
            self.fixed_bytes
            + knobs.max_num_batched_tokens * self.bytes_per_step_token
            + knobs.max_num_seqs * self.bytes_per_sequence
            + blocks * self.bytes_per_block
        )

    def set_aside_for(self, knobs: Knobs) -> Self:
        """As vLLM does at start: smaller knobs then leave no more room for blocks."""
        fixed = self.bytes_needed(knobs, 0)
        return replace(self, fixed_bytes=fixed, bytes_per_step_token=0, bytes_per_sequence=0)

    def share_needed(self, knobs: Knobs, blocks: int) -> float:
        return math.ceil(100 * self.bytes_needed(knobs, blocks) / self.total_bytes) / 100

    def blocks(self, knobs: Knobs) -> int:
        spare = self.total_bytes * knobs.gpu_memory_utilization - self.bytes_needed(knobs, 0)
        fitting = max(0, int(spare // self.bytes_per_block))
        return min(fitting, self.max_blocks or fitting)

    def blocks_for(self, tokens: int) -> int:
        return -(-tokens // self.block_size)

    def check(self, knobs: Knobs) -> None:
        if self.blocks(knobs) < 1:
            share = self.share_needed(knobs, 1)
            remedy = f"use {share} to 1" if share <= 1 else f"give it more memory, or lower {Knob.BUDGET}"
            raise SettingError(
                f"{Knob.MEMORY} {knobs.gpu_memory_utilization} of {self.total_bytes // MIB} MiB leaves no KV "
                f"cache after {self.bytes_needed(knobs, 0) // MIB} MiB for the model and a step: {remedy}"
            )
