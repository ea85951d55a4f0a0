"""The objective: the most output tokens a second that a setting gives while the SLO holds."""

import math

from setpoint_engine.core.knobs import Knobs
from setpoint_tuner.slo import Slo
from setpoint_tuner.twin.replay import Replay, Replayer

PRECISION = 1.015
_STRAIN_POWER = 4  # among settings that miss, a little more throughput must not pay for a worse miss
_STRIDES = (1.04, 1.1, 1.3, 2, 2, 4, 4, 16, 16, 256)


def capacity(
    replayer: Replayer,
    knobs: Knobs,
    slo: Slo,
    *,
    near: float = 0,
    precision: float = PRECISION,
    least: float = 0,
) -> float:
    """Arrivals are brought closer together until the SLO breaks. `near` is where to start looking.

    It is 0 if the SLO breaks at a load of `least`.
    """
    if replayer.traffic.clients:
        return closed_loop_worth(replayer.replay(knobs, slo), slo)

    load, strides = (near, _STRIDES) if near else (_first_guess(replayer, knobs), _STRIDES[2:])
    rising = replayer.holds(knobs, slo, load)
    for stride in strides:
        if not rising and load <= least:
            return 0.0
        last, load = load, load * stride if rising else max(least, load / stride)
        if replayer.holds(knobs, slo, load) != rising:
            break
    else:
        return load if rising else 0.0
    low, high = sorted((last, load))
    while high / low > precision:
        middle = math.sqrt(low * high)
        low, high = (middle, high) if replayer.holds(knobs, slo, middle) else (low, middle)
    return low


def closed_loop_worth(replay: Replay, slo: Slo) -> float:
    """The clients set the load, so it is their throughput. A miss costs half, and more the worse it is."""
    return replay.tokens_per_second * (
        1 if replay.meets(slo) else 0.5 / max(1, replay.strain(slo)) ** _STRAIN_POWER
    )


def _first_guess(replayer: Replayer, knobs: Knobs) -> float:
    """What steps with a modest batch, and their share of the prompts, would give."""
    decodes, traffic = min(knobs.max_num_seqs, 32), replayer.traffic
    prefill = decodes * int(traffic.rows["prompt"].sum()) / traffic.output_tokens
    return 0.7 * decodes / replayer.clock.seconds(prefill, decodes, decodes, 0, 0)
