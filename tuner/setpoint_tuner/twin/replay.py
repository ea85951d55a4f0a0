"""Runs a workload through the simulated engine at one load, and says what its clients would see.

The workload is replayed in a loop. Once the engine has filled, exactly one lap is measured, so that
neither an empty start nor an emptying end flatters a setting.
"""

import math
from collections import Counter
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace

import numpy as np

from setpoint_engine.core.config import Admission, SchedulerConfig
from setpoint_engine.core.errors import RequestError, SettingError
from setpoint_engine.core.knobs import Knobs
from setpoint_tuner.slo import Slo, Target
from setpoint_tuner.twin.cost import Clock
from setpoint_tuner.twin.drafting import UNMEASURED, Drafting
from setpoint_tuner.twin.replica import SimulatedEngine, boundless, coarsened, name_blocks
from setpoint_tuner.twin.tally import Tally
from setpoint_tuner.workload import Workload

_BACKLOG_TOLERATED = 0.03  # of a lap's requests
_FEW_PREEMPTIONS, _FINE_BLOCKS = 0.03, 32  # each for a request
_ROOMY = 0.85  # of the pool
_CHECK_EVERY = 16
TURNOVERS = 4  # of the batch before a lap is measured, since one that is still growing looks like a backlog


@dataclass(frozen=True)
class Replay:
    tokens_per_second: float
    seconds: Mapping[Target, float]  # each at the SLO's percentile
    keeps_up: bool = True
    progress: float = 1.0  # less if it could no longer meet the SLO, and `seconds` are only so far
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


class _OutgrownError(Exception):
    """A run that took memory to be no limit has found that it is."""


class Replayer:
    def __init__(
        self, config: SchedulerConfig, clock: Clock, workload: Workload, drafting: Drafting = UNMEASURED
    ) -> None:
        self.clock = clock
        self.drafting = drafting
        self.workload = workload
        self._coarse, self._fine = coarsened(config, workload), coarsened(config, workload, _FINE_BLOCKS)
        uses = Counter(name for each in workload.requests for name in each.prefix)
        self._common = {name for name, count in uses.items() if count >= 3 + len(workload.requests) // 50}
        self._config = config
        has_unknown_hits = any(each.prefix and not each.cached_tokens for each in workload.requests)
        self._is_plain = not has_unknown_hits and config.admission is Admission.MAX_UTILIZATION
        self._longest = max(each.prompt_tokens + each.output_tokens for each in workload.requests)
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

        def run(config: SchedulerConfig, most_tokens: float = math.inf) -> Replay:
            engine = SimulatedEngine(config, knobs, self.clock, self.drafting)
            return self._run(engine, slo, stretch, clients, give_up, most_tokens)

        # In ever smaller blocks, which are slower to simulate, for as long as memory may decide the result.
        memory = self._config.memory
        roomy = _ROOMY * memory.blocks(knobs) * memory.block_size
        try:
            if self._is_plain and roomy > self._longest:
                with suppress(_OutgrownError):
                    return run(boundless(self._config), roomy)
            replay = run(
                self._coarse if self._coarse.longest_request(knobs) >= self._longest else self._config
            )
            # Large blocks leave slack that spares requests from preemption, so they flatter a full pool.
            is_pool_full = replay.preemptions > _FEW_PREEMPTIONS * len(self.workload.requests)
            is_finer = self._fine != self._coarse and self._fine.longest_request(knobs) >= self._longest
            if is_pool_full and is_finer and (not give_up or replay.meets(slo)):
                return run(self._fine)
            return replay
        except (SettingError, RequestError):  # the knobs leave too little memory
            return Replay(0.0, {}, keeps_up=False, progress=0.0)

    def _run(
        self,
        engine: SimulatedEngine,
        slo: Slo,
        stretch: float,
        clients: int | None,
        give_up: bool,
        most_tokens: float,
    ) -> Replay:
        workload, size = self.workload, len(self.workload.requests)
        config = engine.scheduler.config
        misses, sent = _Misses(workload, slo, self.clock.noise), 0
        lap_start: tuple[int, float, int] | None = None  # requests sent, the time, and requests open
        while True:
            arrival = self._run_to_arrival(engine, sent, stretch, clients)
            if engine.tally.peak_tokens > most_tokens:
                raise _OutgrownError
            if lap_start and sent == lap_start[0] + size:
                break
            has_filled = engine.scheduler.steps_done >= self._filling_steps
            turnover = 2 * clients if clients else TURNOVERS * len(engine.scheduler.running)
            if not lap_start and has_filled and sent >= size // 10 + turnover:
                lap_start, engine.tally = (sent, arrival, len(engine.arrivals)), Tally()
                misses = _Misses(workload, slo, self.clock.noise)
            if sent % _CHECK_EVERY == 0:
                is_swamped = not clients and engine.scheduler.num_waiting > size
                if is_swamped or (give_up and misses.are_too_many(engine.tally)):
                    delivered = (
                        (1 - engine.scheduler.num_waiting / sent) * workload.tokens_per_second / stretch
                    )
                    progress = sent / (size + (lap_start[0] if lap_start else sent))
                    seconds = engine.tally.percentiles(slo.percentile, self.clock.noise)
                    return Replay(delivered, seconds, keeps_up=False, progress=progress)
            names = self._names(sent, config.memory.block_size) if config.prefix_caching else None
            engine.add(workload.requests[sent % size], arrival, names)
            sent += 1

        tally, backlog = engine.tally, max(0, len(engine.arrivals) - lap_start[2])
        keeps_up = bool(clients) or backlog <= 2 + _BACKLOG_TOLERATED * size
        served = 1 if keeps_up else 1 - backlog / size
        return Replay(
            served * workload.output_tokens / max(1e-9, arrival - lap_start[1]),
            tally.percentiles(slo.percentile, self.clock.noise),
            keeps_up,
            preemptions=tally.preemptions,
            peak_tokens=tally.peak_tokens,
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
