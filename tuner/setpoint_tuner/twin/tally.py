"""What a simulated engine's clients saw."""

import math
from dataclasses import dataclass, field

import numpy as np

from setpoint_tuner.slo import Target

_GAP_BIN = 0.004  # in the logarithm


@dataclass
class Tally:
    """Times are in seconds."""

    first_tokens: list[float] = field(default_factory=list)
    latencies: list[float] = field(default_factory=list)
    gaps: list[tuple[float, int]] = field(default_factory=list)  # a length, and how many gaps had it
    preemptions: int = 0
    peak_tokens: int = 0  # in the KV cache, were none of them shared

    def percentiles(self, percentile: float, noise: float) -> dict[Target, float]:
        return {
            Target.LATENCY: _percentile(self.latencies, percentile),
            Target.FIRST_TOKEN: _percentile(self.first_tokens, percentile),
            Target.INTER_TOKEN: _gap_percentile(self.gaps, percentile, noise),
        }


def _percentile(values: list[float], percentile: float) -> float:
    return float(np.percentile(values, percentile, method="inverted_cdf")) if values else math.inf


def _gap_percentile(gaps: list[tuple[float, int]], percentile: float, noise: float) -> float:
    """Steps of one shape vary, so the histogram is blurred by that much."""
    if not gaps:
        return 0.0
    seconds, counts = np.array(gaps).T
    bins = np.rint(np.log(seconds) / _GAP_BIN).astype(int)
    deviation = max(min(noise, 1) / _GAP_BIN, 0.1)
    reach = math.ceil(3.5 * deviation)
    blur = np.exp(-0.5 * (np.arange(-reach, reach + 1) / deviation) ** 2)
    cumulative = np.convolve(np.bincount(bins - bins.min(), counts), blur).cumsum()
    index = np.searchsorted(cumulative, cumulative[-1] * percentile / 100)
    return math.exp((bins.min() - reach + index) * _GAP_BIN - noise**2 / 2)
