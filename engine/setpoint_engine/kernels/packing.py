"""Lays weight matrices out once, at load, in the order that the products in native/ read them."""

from dataclasses import dataclass, field

import torch
from torch import Tensor
from torch.nn.functional import pad

from setpoint_engine.kernels.arena import Arena

# Rounding works in float32, a few panels at a time, so that loading never holds a wide copy of a matrix.
_PANELS_AT_ONCE = 8


@dataclass(frozen=True)
class Format:
    lanes: int
    int8_group: int | None = None  # how many inputs share a scale; None keeps the weights as they are
    pairs_bfloat16: bool = False
    arena: Arena = field(default_factory=Arena)


@dataclass(frozen=True)
class Packed:
    panels: Tensor  # [panel, input, half, lane], where an int8 or paired "input" is two of them
    scales: Tensor | None  # [panel, group, half, lane]
    inputs: int
    outputs: int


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
    """Takes [panel, half, lane, input]."""
    count, _, lanes, inputs = panels.shape
    if not form.int8_group:
        if panels.dtype != torch.bfloat16:
            ordered = panels.permute(0, 3, 1, 2)
        elif form.pairs_bfloat16:
            ordered = pad(panels, (0, inputs % 2)).unflatten(-1, (-1, 2)).permute(0, 3, 1, 2, 4)
        else:  # its halves are interleaved: see load_panel_row
            ordered = panels.permute(0, 3, 2, 1)
        return Packed(
            form.arena.empty(*ordered.shape, dtype=panels.dtype).copy_(ordered), None, inputs, outputs
        )
    groups = -(-inputs // form.int8_group)
    pairs = form.arena.empty(count, groups * form.int8_group // 2, 2, lanes, dtype=torch.int16)
    scales = form.arena.empty(count, groups, 2, lanes, dtype=torch.bfloat16)
    for first in range(0, count, _PANELS_AT_ONCE):
        part = slice(first, first + _PANELS_AT_ONCE)
        values, part_scales = round_to_int8(panels[part], form.int8_group)
        pairs[part] = values.flatten(-2).view(torch.int16).permute(0, 3, 1, 2)
        scales[part] = part_scales.permute(0, 3, 1, 2)
    return Packed(pairs, scales, inputs, outputs)
