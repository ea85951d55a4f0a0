"""Which knobs may be tried at all, whatever proposes them."""

import math
from collections.abc import Mapping, Sequence

from setpoint_engine.core.config import SchedulerConfig
from setpoint_engine.core.errors import SettingError
from setpoint_engine.core.knobs import Knob, Knobs
from setpoint_tuner.policy import LEAST_MEMORY, Policy
from setpoint_tuner.state import FinishedTrial, Result, TunerState

# A crash is a finished trial with a bounded violation: samplers ignore failed trials, and would repeat it.
VIOLATIONS = {Result.ROLLED_BACK: 1.0, Result.CRASHED: 2.0}
SMALLEST_GAIN = 1.05
_GAIN_ON_MANY, _GAIN_ON_FEW, _LUCKY_REQUESTS = 1.025, 1.25, 30
_LESSONS_LAST_SECONDS = 3600
_SAME_RATIO = 1.1


def least_replayed_gain(requests: int, *, is_urgent: bool) -> float:
    """A short window may be a passing mix of traffic. A long one can show less than two live windows can."""
    most = SMALLEST_GAIN if is_urgent else _GAIN_ON_FEW
    return min(max(1 + _LUCKY_REQUESTS / requests, _GAIN_ON_MANY), most)


def lessons_of(state: TunerState, now: float) -> list[FinishedTrial]:
    since = max(now - _LESSONS_LAST_SECONDS, state.spec_changed_at or 0)
    recent = (trial for trial in state.trials if trial.ended > since)
    return [trial for trial in recent if trial.result is not Result.VOIDED]


def to_knobs(params: Mapping[str, float], present: Knobs, policy: Policy) -> Knobs:
    values = {knob: round(params[knob], 2 if knob is Knob.MEMORY else None) for knob in Knob}
    values = {knob: policy.clamp(knob, value) for knob, value in values.items()}
    for knob in (Knob.SEQUENCES, Knob.CHUNK):
        values[knob] = min(values[knob], values[Knob.BUDGET])
    return policy.fit(present.updated(values), {})


def is_servable(knobs: Knobs, present: Knobs, config: SchedulerConfig) -> bool:
    """The engine must take it, and go on taking every request that it takes now."""
    try:
        config.check(knobs)
    except SettingError:
        return False
    return config.longest_request(knobs) >= config.longest_request(present)


def leaner_memory(knobs: Knobs, config: SchedulerConfig, peak_blocks: int) -> float:
    """Ties go to less memory, a little at a time, so long as the pool stays far larger than its peak use."""
    blocks = max(4 * peak_blocks, 2 * config.memory.blocks_for(config.max_model_len))
    share = knobs.gpu_memory_utilization
    return min(share, max(share - 0.05, config.memory.share_needed(knobs, blocks), LEAST_MEMORY))


def is_new(
    knobs: Knobs, present: Knobs, lessons: Sequence[FinishedTrial], *, least_move: float = _SAME_RATIO
) -> bool:
    def is_like(tried: Knobs, ratio: float = _SAME_RATIO) -> bool:
        # Less of memory that was spare anyway doesn't make it a different experiment.
        *counts, memory = _offset(knobs, tried)
        return max(*map(abs, counts), memory) < math.log(ratio)

    failed = [lesson for lesson in lessons if lesson.result is not Result.PROMOTED]
    # Going back to knobs that were promoted away from would let two goals take turns for ever.
    abandoned = [lesson.against for lesson in lessons]
    if is_like(present, least_move) or any(map(is_like, [*abandoned, *(lesson.knobs for lesson in failed)])):
        return False
    return not any(_goes_as_far(knobs, lesson) for lesson in failed if lesson.result is Result.CRASHED)


def _goes_as_far(knobs: Knobs, crashed: FinishedTrial) -> bool:
    """Any knob that moved far in a trial that crashed its engine may be the cause."""
    steps, crash = _offset(knobs, crashed.against), _offset(crashed.knobs, crashed.against)
    far = max(*map(abs, crash), 1e-9) / 2
    return any(abs(moved) >= far and step / moved >= 0.9 for step, moved in zip(steps, crash, strict=True))


def _offset(knobs: Knobs, origin: Knobs) -> list[float]:
    # A tenth more memory matters far more than a tenth more of a count.
    return [math.log(knobs[knob] / origin[knob]) * (2 if knob is Knob.MEMORY else 1) for knob in Knob]
