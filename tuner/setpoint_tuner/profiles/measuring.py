"""Measures an engine's steps, over HTTP so that the cost of serving is in them too."""

import random
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import cycle
from statistics import fmean, median

from setpoint_engine.core.knobs import Knob, Knobs
from setpoint_engine.core.records import EngineReport, StepRecord
from setpoint_tuner.bench.client import BenchError, Client
from setpoint_tuner.bench.run import send_all
from setpoint_tuner.profiles import Profile
from setpoint_tuner.records import read_report
from setpoint_tuner.twin.fitting import Timings, fit, misfit, with_noise
from setpoint_tuner.workload import Arrival, Workload

_FIRST_SCALE, _LARGEST_SCALE = 16, 512
_SHARE_TO_GROW = 1 / 20  # of the time allowed: a batch that took less is doubled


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


async def measure_profile(
    client: Client, model: str, hardware: str, seconds: float, on_progress: Callable[[float], None]
) -> tuple[Profile, float]:
    """Also returns the share of the measured time that the fit gets wrong.

    Kinds of batch take turns, so that drift in the machine's speed falls on all shapes alike. Each doubles
    in size for as long as it is quick.
    """
    report = await read_report(client.session, client.url)
    rng, start, scales = random.Random(0), time.monotonic(), dict.fromkeys(_KINDS, _FIRST_SCALE)
    steps: list[StepRecord] = []
    overheads: list[float] = []
    for turn, kind in enumerate(cycle(_KINDS)):
        if (began := time.monotonic()) - start >= seconds and turn >= len(_KINDS):
            break
        knobs, workload = _within_limits(kind(scales[kind], rng), report, rng)
        async with client.session.patch(f"{client.url}/admin/knobs", json=knobs.by_name()) as reply:
            if reply.status != 200:  # the device has no room for so large a step
                scales[kind] = max(2, scales[kind] // 2)
                continue
        samples = await send_all(client, workload)
        if failed := next((each.error for each in samples if each.error), None):
            raise BenchError(f"the engine failed a request: {failed}")
        latest = await read_report(client.session, client.url, report.step_cursor)
        report = replace(report, step_cursor=latest.step_cursor)
        steps += latest.steps
        if workload.clients:
            outside = fmean(each.stamps[0] - each.sent for each in samples)
            inside = fmean(each.first_token or 0 for each in latest.requests[-len(samples) :])
            overheads.append(max(0, outside - inside))
        if time.monotonic() - began < _SHARE_TO_GROW * seconds:
            scales[kind] = min(2 * scales[kind], _LARGEST_SCALE)
        on_progress(time.monotonic() - start)
    if not steps:
        raise BenchError("the engine refused the knobs of every batch, so nothing was measured")

    timings = [replace(each, seen=0) for each in Timings(steps)]
    cost = replace(with_noise(fit(timings), steps), request=median(overheads or [0]))
    profile = Profile(
        model=model,
        hardware=hardware,
        measured=True,
        largest_step=max(step.prefill_tokens + step.decodes for step in steps),
        most_decodes=max(1, *(step.decodes for step in steps)),
        cost=cost,
        config=report.config,
    )
    return profile, misfit(cost, timings)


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
