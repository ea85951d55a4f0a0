"""The schedule that knows the future: at each moment, the fewest replicas that meet the SLO at that rate.

It starts each engine one start-up early, pays for that time as the autoscaler does, and keeps one through any
lull too short to start another in. Capacities are the stand-in's own, at the spec's knobs.
"""

from dataclasses import replace
from functools import cache, cached_property
from itertools import islice

import numpy as np

from setpoint_engine.core.knobs import Knobs
from setpoint_tuner.twin.capacity import capacity
from setpoint_tuner.twin.replay import Replayer
from setpoint_tuner.twin.traffic import Traffic
from setpoint_tuner.workload import Workload
from testkit.scenarios.control import ControlScenario

_MOST_ENGINES = 8  # a larger fleet's share of arrivals is dealt to so many
_SAMPLES = 8
_SAMPLES_TO_SCORE = 80  # fewer leave errors of several percent, too many to judge a range by


def _drawn(scenario: ControlScenario, samples: int) -> Traffic:
    now, requests = 0.0, []
    for what in islice(scenario.stream(None, seed=99), samples * len(scenario.sample(0).requests)):
        requests.append(replace(what, arrival=(now := now + what.arrival)))
    return Traffic.of(Workload(requests))


class Oracle:
    def __init__(self, scenario: ControlScenario) -> None:
        self._scenario = scenario
        self._traffic = _drawn(scenario, _SAMPLES)
        self.requests_per_second = cache(self._requests_per_second)

    def _requests_per_second(self, replicas: int, slower: float = 1) -> float:
        """That a fleet serves within the SLO."""
        scenario, engines = self._scenario, min(replicas, _MOST_ENGINES)
        traffic = self._traffic.resampled(np.random.default_rng(0), len(self._traffic), engines / replicas)
        replayer = Replayer(
            scenario.config, replace(scenario.stand_in, slowness=slower), traffic, engines=engines
        )
        near = (
            self.requests_per_second(1, slower) * traffic.output_tokens / len(traffic) if replicas > 1 else 0
        )
        each = capacity(replayer, scenario.policy.start, scenario.policy.slo, near=near, precision=1.01)
        return replicas * each * len(traffic) / traffic.output_tokens

    @cached_property
    def _traffic_to_score(self) -> Traffic:
        return _drawn(self._scenario, _SAMPLES_TO_SCORE)

    def tokens_per_second(self, knobs: Knobs, near: float) -> float:
        """That a lone replica serves within the SLO."""
        scenario = self._scenario
        replayer = Replayer(scenario.config, scenario.stand_in, self._traffic_to_score)
        return capacity(replayer, knobs, scenario.policy.slo, near=near, precision=1.004)

    def needed(self) -> np.ndarray | None:
        """By the second. None if no fleet within the bounds meets the SLO throughout."""
        scenario, bounds = self._scenario, self._scenario.specs[0].autoscaling
        most = min(bounds.max_replicas, scenario.room or bounds.max_replicas)
        counts, count = [], 1
        for second, rate in enumerate(scenario.rates()):
            slower = scenario.spell_at(second)
            while count > 1 and self._serves(count - 1, slower) >= rate:
                count -= 1
            while self._serves(count, slower) < rate:
                if (count := count + 1) > most:
                    return None
            counts.append(max(count, bounds.min_replicas))
        return np.array(counts)

    def _serves(self, replicas: int, slower: float) -> float:
        """Past a few, only powers of two are simulated, and what each replica gives is interpolated."""
        if replicas <= 4:
            return self.requests_per_second(replicas, slower)
        sizes = [2 ** (replicas.bit_length() - 1), 2 ** (replicas - 1).bit_length()]
        return replicas * np.interp(replicas, sizes, [self.requests_per_second(n, slower) / n for n in sizes])

    def replica_hours(self) -> float | None:
        if (needed := self.needed()) is None:
            return None
        ahead = round(self._scenario.start_seconds) + 1
        windows = np.lib.stride_tricks.sliding_window_view(np.pad(needed, (0, ahead - 1), "edge"), ahead)
        return float(windows.max(axis=1).sum()) / 3600
