"""From a shard's kernels to the twin's cost model."""

from dataclasses import dataclass, replace

import numpy as np
from scipy.optimize import nnls

from setpoint_tuner.estimating.shard import Shard
from setpoint_tuner.twin.cost import CostModel

LARGEST_STEP, MOST_DECODES = 16384, 1024
_TOKENS = np.geomspace(1, LARGEST_STEP, 29)
_BENDS = (16, 64, 128, 256, 512, 1024, 4096)
_USUAL_CONTEXT, _USUAL_BATCH = 2048, 128


@dataclass(frozen=True)
class Overheads:
    """What timings of lone kernels can't show. They are fitted to whole runs, and the same on every GPU."""

    layer: float  # seconds: its norms, rotations and routing, and the gaps between its kernels
    request: float  # seconds in each step: the host's work, and sampling
    slowdown: float  # of kernels that run back to back, against one that runs alone
    expert_reach: float  # routing favours some experts, as if only this share of them were there


def cost_of(shard: Shard, overheads: Overheads) -> CostModel:
    model, layers = shard.model, shard.model.num_hidden_layers
    in_use = max(model.num_experts_per_tok, overheads.expert_reach * model.experts)
    expert_share = model.num_experts_per_tok / in_use if model.expert_layers else 0.0
    launch, decode_position = shard.decode_attention()
    seconds = (
        shard.matmul_seconds(_TOKENS)
        + shard.expert_seconds(_TOKENS, in_use)
        + shard.elementwise_seconds(_TOKENS)
        + shard.all_reduce_seconds(_TOKENS)
        + shard.logits_seconds(1)
        + layers * launch
    )
    terms = [np.ones_like(_TOKENS), _TOKENS, 1 - (1 - expert_share) ** _TOKENS]
    terms += [np.maximum(0, _TOKENS - start) for start in _BENDS]
    step, token, experts, *bends = nnls(np.column_stack(terms) / seconds[:, None], terms[0])[0].tolist()

    # A short window is full for nearly every token, and a long one seldom is.
    window = model.sliding_window or 0
    capped = model.windowed_layers if window < _USUAL_CONTEXT else 0
    prefill_position = shard.prefill_position_seconds()
    slowed = CostModel(
        step=max(step, 1e-6),
        token=token + capped * window * prefill_position,
        bends=tuple((start, cost) for start, cost in zip(_BENDS, bends, strict=True) if cost),
        decode=float(capped * window * decode_position),
        sample=float(shard.logits_seconds(_USUAL_BATCH) - shard.logits_seconds(1)) / _USUAL_BATCH,
        prefill_position=(layers - capped) * prefill_position,
        decode_position=float((layers - capped) * decode_position),
        experts=experts,
        expert_share=expert_share,
    ).slowed(overheads.slowdown)
    return replace(
        slowed,
        step=slowed.step + layers * overheads.layer,
        decode=slowed.decode + overheads.request,
    )
