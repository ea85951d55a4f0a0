"""Runs a workload through the simulated engine at one load, and says what its clients would see.

The workload is replayed in a loop. Once the engine has filled, exactly one lap is measured, so that
neither an empty start nor an emptying end flatters a setting.
"""

import math
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np

from setpoint_engine.core.config import SchedulerConfig
from setpoint_engine.core.errors import RequestError, SettingError
from setpoint_engine.core.knobs import Knobs
from setpoint_tuner.slo import Slo, Target
from setpoint_tuner.twin.cost import Clock
from setpoint_tuner.twin.replica import SimulatedEngine, Tally, coarsened, name_blocks
from setpoint_tuner.workload import Workload

_BACKLOG_TOLERATED = 0.03  # of a lap's requests
_FEW_PREEMPTIONS, _FINE_BLOCKS = 0.03, 32  # each for a request
_CHECK_EVERY = 16
_GAP_BIN = 0.004  # in the logarithm


@dataclass(frozen=True)
class Replay:
    tokens_per_second: float
    seconds: Mapping[Target, float]  # each at the SLO's percentile
    keeps_up: bool = True
    progress: float = 1.0  # less if it was given up, since it could no longer meet the SLO
    preemptions: int = 0
    peak_tokens: int = 0  # in the KV cache

    def strain(self, slo: Slo) -> float:
        """The worst percentile, as a share of its target."""
        return max(
            (self.seconds.get(target, math.inf) / limit for target, limit in slo.targets.items()), default=0
        )

    def missed(self, slo: Slo) -> set[Target]:
        return {target for target, limit in slo.targets.items() if self.seconds.get(target, math.inf) > limit}

    def meets(self, slo: Slo) -> bool:
        return self.keeps_up and self.strain(slo) <= 1


class Replayer:
    def __init__(self, config: SchedulerConfig, clock: Clock, workload: Workload) -> None:
        self.clock = clock
        self.workload = workload
        self._coarse, self._fine = coarsened(config, workload), coarsened(config, workload, _FINE_BLOCKS)
        uses = Counter(name for each in workload.requests for name in each.prefix)
        self._common = {name for name, count in uses.items() if count >= 3 + len(workload.requests) // 50}
        self._filling_steps = np.percentile([each.output_tokens for each in workload.requests], 95)
        self._block_names: dict[int, list[list[bytes]]] = {}

    def replay(
        self,
        knobs: Knobs,
        slo: Slo,
        *,
        load: float | None = None,
        clients: int | None = None,
        give_up: bool = False,
    ) -> Replay:
        """At `load` output tokens a second, or with so many `clients`. By default, as the workload came."""
        clients = clients or (None if load else self.workload.clients)
        stretch = self.workload.tokens_per_second / load if load else 1.0
        try:
            replay = self._run(
                SimulatedEngine(self._coarse, knobs, self.clock), slo, stretch, clients, give_up
            )
            # Large blocks leave slack that spares requests from preemption, so they flatter a full pool.
            is_pool_full = replay.preemptions > _FEW_PREEMPTIONS * len(self.workload.requests)
            if is_pool_full and self._fine != self._coarse and (not give_up or replay.meets(slo)):
                return self._run(
                    SimulatedEngine(self._fine, knobs, self.clock), slo, stretch, clients, give_up
                )
            return replay
        except (SettingError, RequestError):  # the knobs leave too little memory
            return Replay(0.0, {}, keeps_up=False, progress=0.0)

    def _run(
        self, engine: SimulatedEngine, slo: Slo, stretch: float, clients: int | None, give_up: bool
    ) -> Replay:
        workload, size = self.workload, len(self.workload.requests)
        block_size = engine.scheduler.config.memory.block_size
        misses, sent = _Misses(workload, slo, self.clock.noise), 0
        lap_start: tuple[int, float, int] | None = None  # requests sent, the time, and requests open
        while True:
            arrival = self._run_to_arrival(engine, sent, stretch, clients)
            if lap_start and sent == lap_start[0] + size:
                break
            has_filled = engine.scheduler.steps_done >= self._filling_steps
            if not lap_start and has_filled and sent >= size // 10 + 2 * (clients or 0):
                lap_start, engine.tally = (sent, arrival, len(engine.arrivals)), Tally()
                misses = _Misses(workload, slo, self.clock.noise)
            if sent % _CHECK_EVERY == 0:
                is_swamped = not clients and engine.scheduler.num_waiting > size
                if is_swamped or (give_up and misses.are_too_many(engine.tally)):
                    delivered = (
                        (1 - engine.scheduler.num_waiting / sent) * workload.tokens_per_second / stretch
                    )
                    progress = sent / (size + (lap_start[0] if lap_start else sent))
                    return Replay(delivered, {}, keeps_up=False, progress=progress)
            engine.add(workload.requests[sent % size], arrival, self._names(sent, block_size))
            sent += 1

        tally, backlog = engine.tally, max(0, len(engine.arrivals) - lap_start[2])
        seconds = {
            Target.LATENCY: _percentile(tally.latencies, slo.percentile),
            Target.FIRST_TOKEN: _percentile(tally.first_tokens, slo.percentile),
            Target.INTER_TOKEN: _gap_percentile(tally.gaps, slo.percentile, self.clock.noise),
        }
        keeps_up = bool(clients) or backlog <= 2 + _BACKLOG_TOLERATED * size
        served = 1 if keeps_up else 1 - backlog / size
        return Replay(
            served * workload.output_tokens / max(1e-9, arrival - lap_start[1]),
            seconds,
            keeps_up,
            preemptions=tally.preemptions,
            peak_tokens=tally.peak_blocks * block_size,
        )

    def _run_to_arrival(
        self, engine: SimulatedEngine, sent: int, stretch: float, clients: int | None
    ) -> float:
        if clients:
            while len(engine.arrivals) >= clients:
                engine.advance()
            return engine.now
        requests = self.workload.requests
        lap, index = divmod(sent, len(requests))
        arrival = stretch * (lap * self.workload.period + requests[index].arrival - requests[0].arrival)
        engine.run_until(arrival)
        return arrival

    def _names(self, sent: int, block_size: int) -> list[bytes]:
        names = self._block_names.setdefault(block_size, [])
        if sent == len(names):
            lap, index = divmod(sent, len(self.workload.requests))
            what = self.workload.requests[index]
            # Each lap is new text, or all of it would be cached. Only system prompts stay the same.
            prefix = tuple(name if name in self._common else hash((name, lap)) for name in what.prefix)
            names.append(name_blocks(replace(what, prefix=prefix), sent, block_size))
        return names[sent]


class _Misses:
    """Counts them as they come, against what a whole lap may have."""

    def __init__(self, workload: Workload, slo: Slo, noise: float) -> None:
        self._limits = {target: slo.targets.get(target, math.inf) for target in Target}
        self._limits[Target.INTER_TOKEN] *= 1 + noise
        self._share = 1 - slo.percentile / 100
        self._requests = len(workload.requests)
        self._gaps_per_request = workload.output_tokens / self._requests
        self._read = (0, 0, 0)
        self._late_starts = self._late_ends = self._long_gaps = 0

    def are_too_many(self, tally: Tally) -> bool:
        starts, ends, gaps = self._read
        self._read = (len(tally.first_tokens), len(tally.latencies), len(tally.gaps))
        latency, first_token, gap = self._limits.values()
        self._late_starts += sum([wait > first_token for wait in tally.first_tokens[starts:]])
        self._late_ends += sum([wait > latency for wait in tally.latencies[ends:]])
        self._long_gaps += sum([count for seconds, count in tally.gaps[gaps:] if seconds > gap])
        worst = max(self._late_starts, self._late_ends, self._long_gaps / self._gaps_per_request)
        return worst > self._share * max(self._requests, len(tally.first_tokens)) + 1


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
