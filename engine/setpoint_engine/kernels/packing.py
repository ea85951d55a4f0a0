"""Lays weight matrices out once, at load, in the order that native/linear.hpp reads them."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import pad


@dataclass(frozen=True)
class Packed:
    # [panel, half, lane, input]: a view whose storage runs input by input within each panel.
    panels: Tensor
    outputs: int

    @property
    def inputs(self) -> int:
        return self.panels.shape[-1]

    def rows(self, indices: Tensor) -> Tensor:
        """Rows of the original matrix, so that a tied embedding needs no second copy."""
        lanes = self.panels.shape[2]
        return self.panels[indices // (2 * lanes), indices // lanes % 2, indices % lanes]


def pack(weight: Tensor, lanes: int) -> Packed:
    return Packed(_lay_out(_padded(weight, 2 * lanes).unflatten(0, (-1, 2, lanes))), len(weight))


def pack_gated(gate: Tensor, up: Tensor, lanes: int) -> Packed:
    """Pairs each vector of the gate with its vector of the up projection, to be combined in registers."""
    halves = [_padded(weight, lanes).unflatten(0, (-1, lanes)) for weight in (gate, up)]
    return Packed(_lay_out(torch.stack(halves, dim=1)), len(gate))


def _padded(weight: Tensor, multiple: int) -> Tensor:
    missing = -len(weight) % multiple
    return pad(weight, (0, 0, 0, missing)) if missing else weight


def _lay_out(panels: Tensor) -> Tensor:
    if panels.dtype == torch.bfloat16:
        return panels.permute(0, 3, 2, 1).contiguous().permute(0, 3, 2, 1)
    return panels.permute(0, 3, 1, 2).contiguous().permute(0, 2, 3, 1)
