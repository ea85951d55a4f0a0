"""Lays weight matrices out once, at load, in the order that native/linear.hpp and int8.hpp read them."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import pad

# Rounding works in float32, a few panels at a time, so that loading never holds a wide copy of a matrix.
_PANELS_AT_ONCE = 64


@dataclass(frozen=True)
class Format:
    lanes: int
    int8_group: int | None = None  # how many inputs share a scale; None keeps the weights as they are


@dataclass(frozen=True)
class Packed:
    # [panel, half, lane, input]: a view whose storage runs input by input within each panel.
    # In int8 it runs pair by pair, and the last axis is split as [pair, 2].
    panels: Tensor
    scales: Tensor | None  # [panel, half, lane, group], likewise a view
    inputs: int
    outputs: int

    def rows(self, indices: Tensor) -> Tensor:
        """Rows of the original matrix, in float32, so that a tied embedding needs no second copy."""
        lanes = self.panels.shape[2]
        at = (indices // (2 * lanes), indices // lanes % 2, indices % lanes)
        rows = self.panels[at].float()
        if self.scales is not None:
            scales = self.scales[at]
            rows = (rows.reshape(*scales.shape, -1) * scales[:, :, None]).flatten(1)[:, : self.inputs]
        return rows.contiguous()


def pack(weight: Tensor, form: Format) -> Packed:
    return _lay_out(_padded(weight, 2 * form.lanes).unflatten(0, (-1, 2, form.lanes)), len(weight), form)


def pack_gated(gate: Tensor, up: Tensor, form: Format) -> Packed:
    """Pairs each vector of the gate with its vector of the up projection, to be combined in registers."""
    halves = [_padded(weight, form.lanes).unflatten(0, (-1, form.lanes)) for weight in (gate, up)]
    return _lay_out(torch.stack(halves, dim=1), len(gate), form)


def round_to_int8(weight: Tensor, group: int) -> tuple[Tensor, Tensor]:
    """[..., input] to int8 [..., group, input] and bfloat16 scales [..., group]."""
    groups = pad(weight.float(), (0, -weight.shape[-1] % group)).unflatten(-1, (-1, group))
    scales = (groups.abs().amax(-1) / 127).clamp_(min=1e-30).bfloat16()
    return (groups / scales[..., None].float()).round_().clamp_(-127, 127).to(torch.int8), scales


def _padded(weight: Tensor, multiple: int) -> Tensor:
    missing = -len(weight) % multiple
    return pad(weight, (0, 0, 0, missing)) if missing else weight


def _lay_out(panels: Tensor, outputs: int, form: Format) -> Packed:
    inputs = panels.shape[-1]
    if form.int8_group:
        parts = [round_to_int8(part, form.int8_group) for part in panels.split(_PANELS_AT_ONCE)]
        values, scales = map(torch.cat, zip(*parts, strict=True))
        pairs = values.flatten(-2).view(torch.int16)
        laid_out = _by_input(pairs).unsqueeze(-1).view(torch.int8)
        return Packed(laid_out, _by_input(scales), inputs, outputs)
    if panels.dtype == torch.bfloat16:
        return Packed(panels.permute(0, 3, 2, 1).contiguous().permute(0, 3, 2, 1), None, inputs, outputs)
    return Packed(_by_input(panels), None, inputs, outputs)


def _by_input(panels: Tensor) -> Tensor:
    return panels.permute(0, 3, 1, 2).contiguous().permute(0, 2, 3, 1)
