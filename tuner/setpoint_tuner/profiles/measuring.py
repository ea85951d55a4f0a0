"""Measures an engine's steps, over HTTP so that the cost of serving is in them too."""

import random
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from statistics import fmean, median

from setpoint_engine.core.knobs import Knob, Knobs
from setpoint_engine.core.records import PAST_ALL_STEPS, EngineReport, StepRecord
from setpoint_tuner.load.client import BenchError, Client
from setpoint_tuner.load.run import send_all
from setpoint_tuner.offline.records import read_report
from setpoint_tuner.profiles import Profile
from setpoint_tuner.twin.fitting import Timings, expert_share_of, fit, misfit, with_noise
from setpoint_tuner.workload import Arrival, Workload

_FIRST_SCALE, _LARGEST_SCALE = 16, 512
_SHARE_TO_GROW = 1 / 30  # of the time allowed: a batch that took less is doubled


@dataclass(frozen=True)
class _Batch:
    """Lengths are uneven, up to these, so that it shrinks through every size on its way to empty."""

    requests: int
    prompt_tokens: int
    output_tokens: int
    budget: int
    clients: int | None = None


def _many_decodes(scale: int, rng: random.Random) -> _Batch:
    return _Batch(2 * scale, 8, 24, 16 * scale)


def _large_steps(scale: int, rng: random.Random) -> _Batch:
    return _Batch(scale, 64, 8, 64 * scale)


def _long_contexts(scale: int, rng: random.Random) -> _Batch:
    return _Batch(max(2, scale // 16), 200 + 24 * scale, 32, rng.choice([8, 32]) * scale)


def _chunks_beside_decodes(scale: int, rng: random.Random) -> _Batch:
    return _Batch(scale // 2, 128, 48, rng.choice([1, 2, 4]) * scale)


def _coming_and_going(scale: int, rng: random.Random) -> _Batch:
    """Steps are slower while requests come and go, because HTTP takes its share of the processor."""
    clients = rng.choice([1, 2, 4, 8])
    return _Batch(4 + 2 * clients, 64, 32, rng.choice([32, 128]), clients)


_KINDS = (_coming_and_going, _many_decodes, _chunks_beside_decodes, _large_steps, _long_contexts)


@dataclass
class _Series:
    """Batches of one kind. They double for as long as they are quick, and then vary below that size."""

    kind: Callable[[int, random.Random], _Batch]
    scale: int = _FIRST_SCALE
    largest: int | None = None  # once they have stopped growing
    seconds: float = 0.0

    def note(self, *, is_quick: bool, rng: random.Random) -> None:
        if not self.largest and is_quick and self.scale < _LARGEST_SCALE:
            self.scale *= 2
        else:
            self.largest = self.largest or self.scale
            self.scale = self.largest >> rng.randint(1, self.largest.bit_length() - 3)


class Profiler:
    """Kinds of batch share the time evenly and take turns, so that drift in speed falls on all alike."""

    def __init__(self, seconds: float) -> None:
        self._allowed = seconds
        self._rng = random.Random(0)
        self._series = [_Series(kind) for kind in _KINDS]
        self.steps: list[StepRecord] = []
        self._overheads: list[float] = []
        self._report: EngineReport | None = None

    @property
    def seconds(self) -> float:
        return sum(each.seconds for each in self._series)

    @property
    def is_done(self) -> bool:
        return self.seconds >= self._allowed and all(each.seconds for each in self._series)

    async def measure_batch(self, client: Client) -> None:
        """Whatever the engine did since the last batch is left out."""
        series, began = min(self._series, key=lambda each: each.seconds), time.monotonic()
        was_run = await self._run(client, series.kind(series.scale, self._rng))
        series.seconds += (took := time.monotonic() - began)
        series.note(is_quick=was_run and took < _SHARE_TO_GROW * self._allowed, rng=self._rng)

    def profile(self, model: str, hardware: str) -> tuple[Profile, float]:
        """Also returns the share of the measured time that the fit gets wrong."""
        if not (steps := self.steps) or not self._report:
            raise BenchError("the engine refused the knobs of every batch, so nothing was measured")
        timings = [replace(each, seen=0) for each in Timings(steps)]
        cost = fit(timings, expert_share=expert_share_of(self._report.config))
        cost = replace(with_noise(cost, steps), request=median(self._overheads or [0]))
        profile = Profile(
            model=model,
            hardware=hardware,
            measured=True,
            largest_step=max(step.prefill_tokens + step.decodes for step in steps),
            most_decodes=max(1, *(step.decodes for step in steps)),
            cost=cost,
            memory_share=self._report.knobs.gpu_memory_utilization,
            config=self._report.config,
        )
        return profile, misfit(cost, timings)

    async def _run(self, client: Client, batch: _Batch) -> bool:
        before = await read_report(client.session, client.url, PAST_ALL_STEPS)
        knobs, workload = _within_limits(batch, before, self._rng)
        async with client.session.patch(f"{client.url}/admin/knobs", json=knobs.by_name()) as reply:
            if reply.status != 200:  # the device has no room for so large a step
                return False
        samples = await send_all(client, workload)
        if failed := next((each.error for each in samples if each.error), None):
            raise BenchError(f"the engine failed a request: {failed}")
        after = await read_report(client.session, client.url, before.step_cursor)
        self.steps += after.steps
        self._report = after
        if workload.clients:
            outside = fmean(each.stamps[0] - each.sent for each in samples)
            inside = fmean(each.first_token or 0 for each in after.requests[-len(samples) :])
            self._overheads.append(max(0, outside - inside))
        return True


async def measure_profile(
    client: Client, model: str, hardware: str, seconds: float, on_progress: Callable[[float], None]
) -> tuple[Profile, float]:
    profiler = Profiler(seconds)
    while not profiler.is_done:
        await profiler.measure_batch(client)
        on_progress(min(profiler.seconds, seconds))
    return profiler.profile(model, hardware)


def _within_limits(batch: _Batch, report: EngineReport, rng: random.Random) -> tuple[Knobs, Workload]:
    config = report.config
    budget = min(batch.budget, config.capacity.max_num_batched_tokens)
    if not config.chunked_prefill:
        budget = report.knobs.max_num_batched_tokens
    sequences = min(batch.requests, budget, config.capacity.max_num_seqs)
    knobs = report.knobs.updated({Knob.SEQUENCES: sequences, Knob.BUDGET: budget, Knob.CHUNK: budget})

    def length(least: int, most: int) -> int:
        return max(1, min(rng.randint(least, most), config.longest_request(report.knobs) // 2))

    requests = [
        Arrival(0, length(batch.prompt_tokens // 2, batch.prompt_tokens), length(2, batch.output_tokens))
        for _ in range(batch.requests)
    ]
    return knobs, Workload(requests, batch.clients)
