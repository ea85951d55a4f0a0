"""Where to look for the next knobs: near the last good ones, and on the side that the steps point to."""

from setpoint_engine.core.knobs import Knob
from setpoint_tuner.candidates import leaner_memory
from setpoint_tuner.diagnosis import Diagnosis
from setpoint_tuner.policy import Policy
from setpoint_tuner.slo import Target
from setpoint_tuner.state import Goal

Region = dict[Knob, tuple[float, float]]

_COUNTS = (Knob.SEQUENCES, Knob.BUDGET, Knob.CHUNK)
# A knob that kept work out for this share of the busy time is a bottleneck.
_BINDING = 0.2
# Steps are sized to this share of the inter-token target. A prompt's last chunks attend to more than its
# average one, and knobs that only just hold would miss whenever the machine slows.
_GAP_HEADROOM = 0.7


def trust_region(diagnosis: Diagnosis, policy: Policy, *, reach: float) -> Region:
    """At a `reach` of 0.5 it lies half as far from the present knobs, in ratio."""
    knobs = diagnosis.replica.knobs
    wanted = (
        _shorter_steps(diagnosis, policy)
        if diagnosis.goal is Goal.SHORTER_GAPS
        else _more_room(diagnosis, policy)
    )
    # With no bottleneck to aim at, look further to both sides.
    spread = 1.2 if wanted else 2.0
    nearby: Region = {knob: (knobs[knob] / spread, knobs[knob] * spread) for knob in _COUNTS}
    leaner = leaner_memory(knobs, diagnosis.replica.config, diagnosis.window.peak("blocks"))
    nearby[Knob.MEMORY] = (leaner, knobs.gpu_memory_utilization)

    region = {}
    for knob, ends in (nearby | wanted).items():
        low, high = (knobs[knob] * (end / knobs[knob]) ** reach for end in ends)
        digits = 2 if knob is Knob.MEMORY else None
        region[knob] = (policy.clamp(knob, round(low, digits)), policy.clamp(knob, round(high, digits)))
    return region


def _shorter_steps(diagnosis: Diagnosis, policy: Policy) -> Region:
    knobs, window, longest = diagnosis.replica.knobs, diagnosis.window, policy.slo.targets[Target.INTER_TOKEN]
    fitting = window.tokens_within(longest)
    high = _GAP_HEADROOM * min(fitting, knobs.max_num_batched_tokens)
    highs = dict.fromkeys(_COUNTS, high)
    if policy.bounds(Knob.BUDGET)[0] > high:
        # The budget can't come down, so the chunk must, far enough for all the prompts that share a step.
        too_long = window.gap(policy.slo.percentile).value / longest
        highs[Knob.CHUNK] = min(high, _GAP_HEADROOM * knobs.chunk_size / too_long)
    return {knob: (0.8 * high, high) for knob, high in highs.items() if knobs[knob] > high}


def _more_room(diagnosis: Diagnosis, policy: Policy) -> Region:
    knobs, window = diagnosis.replica.knobs, diagnosis.window
    binding = {knob for knob in Knob if window.held_share(knob) >= _BINDING}
    region: Region = {}
    if Knob.MEMORY in binding:
        share = knobs.gpu_memory_utilization
        region[Knob.MEMORY] = (min(1, share + 0.05), min(1, share + 0.25))
        if window.peak("preemptions"):
            region[Knob.SEQUENCES] = (0.6 * window.peak("running"), window.peak("running"))
    elif Knob.SEQUENCES in binding:
        demand = window.peak("running") + window.peak("waiting")
        high: float = min(max(16, 4 * knobs.max_num_seqs), 2 * max(knobs.max_num_seqs, demand))
        region[Knob.SEQUENCES] = (max(knobs.max_num_seqs + 1, 0.7 * high), high)
        if knobs.max_num_batched_tokens < 2 * high:
            binding.add(Knob.BUDGET)

    longest = policy.slo.targets.get(Target.INTER_TOKEN)
    for knob in binding & {Knob.BUDGET, Knob.CHUNK}:
        high = 4 * knobs[knob]
        if longest and Target.INTER_TOKEN in diagnosis.baseline.holding:
            high = max(knobs[knob] + 1, min(high, _GAP_HEADROOM * window.tokens_within(longest)))
        region[knob] = (min(high, 1.5 * knobs[knob]), high)
    return region
