"""LoRA on a device: each projection's adapters are stacked, and a step is two grouped multiplies by them."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from setpoint_engine.kernels.device import Device
from setpoint_engine.kernels.gpu.grouped import Grouping, grouped_linear
from setpoint_engine.kernels.interface import FlatBatch
from setpoint_engine.kernels.operations import Gated, Linear, Program
from setpoint_engine.kernels.weights import AdapterWeights, LowRank, Weight


class Adapters:
    def __init__(self, program: Program, device: Device) -> None:
        self._projections, self._dtype, self._device = program.projections, program.dtype, device
        self._attached: dict[int, AdapterWeights] = {}  # on the host, to be stacked again at each change
        self._stacks: dict[Linear | Gated, LowRank] = {}

    def attach(self, adapter: int, weights: AdapterWeights) -> None:
        self._restack(self._attached | {adapter: weights})

    def detach(self, adapter: int) -> None:
        self._stacks = {}  # first, so that there is room for the smaller ones
        self._restack({key: weights for key, weights in self._attached.items() if key != adapter})

    def group(self, batch: FlatBatch) -> Grouping | None:
        """None if no token has an adapter."""
        if not any(adapters := batch.adapters.tolist()):
            return None
        place_of = {adapter: place for place, adapter in enumerate([*self._attached, 0])}
        places = np.array([place_of[adapter] for adapter in adapters])[batch.sequence_of.numpy()]
        return Grouping.of(self._device.upload(places), len(self._attached))

    def add(self, projection: Linear | Gated, x: Tensor, result: Tensor, grouping: Grouping) -> None:
        if stack := self._stacks.get(projection):
            grouped_linear(grouped_linear(x, stack.shrink, grouping), stack.expand, grouping, add_to=result)

    def _restack(self, attached: dict[int, AdapterWeights]) -> None:
        stacks = {}
        for projection in self._projections:
            joined = [self._joined(projection.weights, each) for each in attached.values()]
            if rank := max((len(each.shrink) for each in joined), default=0):
                shrink = torch.stack([pad(a, (0, 0, 0, rank - len(a))) for a, _ in joined])
                expand = torch.stack([pad(b, (0, rank - b.shape[1])) for _, b in joined])
                stacks[projection] = LowRank(shrink.to(self._device.target), expand.to(self._device.target))
        self._attached, self._stacks = attached, stacks

    def _joined(self, weights: Sequence[Weight], adapter: AdapterWeights) -> LowRank:
        """One pair for projections that lie side by side. One that the adapter leaves alone has rank 0."""
        parts = [
            weight.adapted_by(adapter)
            or LowRank(torch.empty(0, weight.inputs), torch.empty(weight.outputs, 0))
            for weight in weights
        ]
        shrinks, expands = zip(*parts, strict=True)
        return LowRank(torch.cat(shrinks).to(self._dtype), torch.block_diag(*expands).to(self._dtype))
