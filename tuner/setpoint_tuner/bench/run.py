"""Sends a whole workload, in an open or a closed loop, and sums it up."""

import asyncio
import time
from collections import Counter
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager

import aiohttp
import numpy as np

from setpoint_tuner.bench.client import Client, Sample
from setpoint_tuner.forecast import rounded
from setpoint_tuner.slo import Target
from setpoint_tuner.stored import Stored
from setpoint_tuner.workload import Arrival, Workload


class Summary(Stored):
    requests: int
    failed: int
    failures: dict[str, int]  # by kind
    first_failure: str | None
    seconds: float
    output_tokens: int
    tokens_per_second: float
    # p50, p95 and p99 in seconds. A failure counts as slowest, and a percentile that falls on one is None.
    percentiles: dict[Target, dict[str, float | None]]


@asynccontextmanager
async def open_session(api_key: str | None, patience: float) -> AsyncIterator[aiohttp.ClientSession]:
    async with aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=2),
        timeout=aiohttp.ClientTimeout(total=patience),
        headers={"Authorization": f"Bearer {api_key}"} if api_key else None,
    ) as session:
        yield session


async def send_all(
    client: Client, workload: Workload, on_end: Callable[[], None] = lambda: None
) -> list[Sample]:
    samples, unsent, start = list[Sample](), iter(workload.requests), time.monotonic()

    async def send(what: Arrival, due: float) -> None:
        samples.append(sample := Sample(due))
        await client.send(what, sample)
        on_end()

    async def one_after_another() -> None:
        for what in unsent:
            await send(what, time.monotonic())

    async with asyncio.TaskGroup() as tasks:
        for _ in range(min(workload.clients or 0, len(workload.requests))):
            tasks.create_task(one_after_another())
        for what in () if workload.clients else unsent:
            due = start + what.arrival - workload.requests[0].arrival
            await asyncio.sleep(due - time.monotonic())
            tasks.create_task(send(what, due))
    return samples


def summarise(samples: Sequence[Sample]) -> Summary:
    good, errors = (
        [each for each in samples if not each.error],
        [each.error for each in samples if each.error],
    )
    seconds = max(each.ended or 0 for each in samples) - min(each.sent for each in samples)
    tokens, lost = sum(each.output_tokens for each in good), [np.inf] * len(errors)
    waits = {
        Target.FIRST_TOKEN: [each.stamps[0] - each.sent for each in good] + lost,
        Target.INTER_TOKEN: [gap for each in good for gap in each.gaps],
        Target.LATENCY: [each.latency for each in samples],
    }
    return Summary(
        requests=len(samples),
        failed=len(errors),
        failures=Counter(error.partition(":")[0] for error in errors),
        first_failure=errors[0] if errors else None,
        seconds=rounded(seconds),
        output_tokens=tokens,
        tokens_per_second=rounded(tokens / seconds),
        percentiles={
            name: {f"p{p}": _percentile(values, p) for p in (50, 95, 99)} for name, values in waits.items()
        },
    )


def _percentile(values: Sequence[float], percentile: float) -> float | None:
    value = float(np.percentile(values, percentile, method="inverted_cdf")) if values else np.inf
    return rounded(value) if np.isfinite(value) else None
