"""How long a client waited, and whether that meets an SLO. A failure is slower than any success."""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from itertools import pairwise

import numpy as np

from setpoint_tuner.forecast import rounded
from setpoint_tuner.load.client import Sample
from setpoint_tuner.slo import Slo, Target
from setpoint_tuner.stored import Stored
from setpoint_tuner.workload import Workload


class Judgement(Stored):
    met: bool
    percentile: float
    targets: dict[Target, float]
    seconds: dict[Target, float | None]  # None where it falls on a failure, or there was nothing to time
    missed: list[Target]


def waits(samples: Sequence[Sample], until: float = math.inf) -> dict[Target, list[float]]:
    """Gaps that end after `until` are left out."""
    good = [each for each in samples if not each.error]
    gaps = [later - earlier for each in good for earlier, later in pairwise(each.stamps) if later <= until]
    lost = [math.inf] * (len(samples) - len(good))
    return {
        Target.FIRST_TOKEN: [each.stamps[0] - each.sent for each in good] + lost,
        # A lost request weighs as much as a typical one.
        Target.INTER_TOKEN: gaps + lost * max(1, len(gaps) // max(1, len(good))),
        Target.LATENCY: [each.latency for each in samples],
    }


def percentile(values: Sequence[float], share: float) -> float:
    return float(np.percentile(values, share, method="inverted_cdf")) if values else math.inf


def shown(seconds: float) -> float | None:
    return rounded(seconds) if math.isfinite(seconds) else None


def judge(samples: Sequence[Sample], slo: Slo) -> Judgement:
    values = waits(samples)
    seconds = {target: percentile(values[target], slo.percentile) for target in slo.targets}
    missed = [target for target, limit in slo.targets.items() if seconds[target] > limit]
    return Judgement(
        met=not missed,
        percentile=slo.percentile,
        targets=dict(slo.targets),
        seconds={target: shown(value) for target, value in seconds.items()},
        missed=missed,
    )


def is_lost_cause(workload: Workload, slo: Slo) -> Callable[[Sample], bool]:
    """Counts each request that ends, and says when no luck with the others could meet the SLO."""
    misses = Counter[Target]()
    most = dict.fromkeys(Target, len(workload.requests)) | {Target.INTER_TOKEN: workload.output_tokens}

    def count(sample: Sample) -> bool:
        for target, values in waits([sample]).items():
            misses[target] += sum(value > slo.targets.get(target, math.inf) for value in values)
        return any(100 * misses[target] > (100 - slo.percentile) * most[target] for target in slo.targets)

    return count
