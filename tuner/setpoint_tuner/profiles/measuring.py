"""Measures an engine's steps, over HTTP so that the cost of serving is in them too."""

import random
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from statistics import fmean, median

from setpoint_engine.core.knobs import Knob, Knobs
from setpoint_engine.core.records import EngineReport, StepRecord
from setpoint_tuner.bench.client import BenchError, Client
from setpoint_tuner.bench.run import send_all
from setpoint_tuner.profiles import Profile
from setpoint_tuner.records import read_report
from setpoint_tuner.twin.fitting import Timings, fit, misfit, with_noise
from setpoint_tuner.workload import Arrival, Workload

_FIRST_SCALE, _LARGEST_SCALE = 8, 512
_ROUNDS_AT_FULL_SCALE = 2


async def measure_profile(
    client: Client, model: str, hardware: str, seconds: float, on_progress: Callable[[float], None]
) -> tuple[Profile, float]:
    """Also returns the share of the measured time that the fit gets wrong.

    Rounds of mixed steps repeat, so that drift in the machine's speed falls on all shapes alike. They double
    in size for as long as the time allows.
    """
    report = await read_report(client.session, client.url)
    rng, steps, scale, start = random.Random(0), list[StepRecord](), _FIRST_SCALE, time.monotonic()
    overheads: list[float] = []
    while (began := time.monotonic()) - start < seconds:
        for knobs, workload in _round(report, scale, rng):
            async with client.session.patch(f"{client.url}/admin/knobs", json=knobs.by_name()) as reply:
                if reply.status != 200:  # the device has no room for so large a step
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
            on_progress(time.monotonic() - start)
        if time.monotonic() - began < seconds / (2 * _ROUNDS_AT_FULL_SCALE):
            scale = min(2 * scale, _LARGEST_SCALE)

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


def _round(report: EngineReport, scale: int, rng: random.Random) -> Iterator[tuple[Knobs, Workload]]:
    """Answers of uneven lengths, so that each batch shrinks through every size on its way to empty."""
    config = report.config
    longest = config.longest_request(report.knobs) // 2

    def batch(count: int, prompt: int, output: int, budget: int) -> tuple[Knobs, Workload]:
        budget = (
            min(budget, config.capacity.max_num_batched_tokens)
            if config.chunked_prefill
            else report.knobs.max_num_batched_tokens
        )
        knobs = {
            Knob.SEQUENCES: min(count, budget, config.capacity.max_num_seqs),
            Knob.BUDGET: budget,
            Knob.CHUNK: budget,
        }
        lengths = [(rng.randint(prompt // 2, prompt), rng.randint(2, output)) for _ in range(count)]
        requests = [Arrival(0, max(1, min(p, longest)), max(1, min(o, longest))) for p, o in lengths]
        return report.knobs.updated(knobs), Workload(requests)

    # Steps are slower while requests come and go, because HTTP takes its share of the processor.
    for clients in (2, rng.choice([4, 8, 12])):
        knobs, workload = batch(8 + 2 * clients, 64, 32, rng.choice([32, 128]))
        yield knobs, replace(workload, clients=clients)
    yield batch(2 * scale, 24, 48, 16 * scale)
    yield batch(max(4, scale // 2), 200, 64, rng.choice([1, 2, 4]) * scale)
    yield batch(max(2, scale // 8), 400 + 24 * scale, 48, rng.choice([8, 32]) * scale)
