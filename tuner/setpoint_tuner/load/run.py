"""Sends a whole workload, in an open or a closed loop, and sums it up."""

import asyncio
import time
from collections import Counter
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from contextlib import asynccontextmanager
from itertools import takewhile

import aiohttp

from setpoint_engine.core.wire import bearer
from setpoint_tuner.forecast import rounded
from setpoint_tuner.load.client import Client, Sample
from setpoint_tuner.load.waits import Judgement, judge, percentile, shown, waits
from setpoint_tuner.slo import Slo, Target
from setpoint_tuner.stored import Stored
from setpoint_tuner.workload import Arrival, Workload

_BUNCHED = 1.5  # tokens a chunk; fewer are a character in two tokens, or an end of text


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
    warnings: list[str] = []  # where the figures aren't of the traffic that was asked for
    slo: Judgement | None = None


@asynccontextmanager
async def open_session(api_key: str | None, patience: float) -> AsyncIterator[aiohttp.ClientSession]:
    async with aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=2),
        timeout=aiohttp.ClientTimeout(total=patience),
        headers=bearer(api_key) if api_key else None,
    ) as session:
        yield session


async def send_all(
    client: Client,
    workload: Workload,
    on_end: Callable[[], None] = lambda: None,
    *,
    give_up: Callable[[Sample], bool] = lambda _: False,
) -> list[Sample]:
    """`give_up` sees each request as it ends. Once it agrees, no more are sent."""
    samples, start, has_given_up = list[Sample](), time.monotonic(), False
    unsent = takewhile(lambda _: not has_given_up, workload.requests)

    async def send(what: Arrival, due: float) -> None:
        nonlocal has_given_up
        samples.append(sample := Sample(due))
        await client.send(what, sample)
        has_given_up |= give_up(sample)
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


def summarise(samples: Sequence[Sample], slo: Slo | None = None) -> Summary:
    good = [each for each in samples if not each.error]
    errors = [each.error for each in samples if each.error]
    seconds = max(each.ended or 0 for each in samples) - min(each.sent for each in samples)
    tokens = sum(each.output_tokens for each in good)
    return Summary(
        requests=len(samples),
        failed=len(errors),
        failures=Counter(error.partition(":")[0] for error in errors),
        first_failure=errors[0] if errors else None,
        seconds=rounded(seconds),
        output_tokens=tokens,
        tokens_per_second=rounded(tokens / seconds),
        percentiles={
            target: {f"p{p}": shown(percentile(values, p)) for p in (50, 95, 99)}
            for target, values in waits(samples).items()
        },
        warnings=list(_warnings(good)),
        slo=judge(samples, slo) if slo else None,
    )


def _warnings(answers: Sequence[Sample]) -> Iterator[str]:
    if short := sum(each.is_short for each in answers):
        yield f"{short} of {len(answers)} answers were shorter than asked for, so the load was lighter."
    if uncounted := sum(not each.has_usage for each in answers):
        yield f"{uncounted} of {len(answers)} answers had no usage, so each chunk is counted as one token."
    tokens, chunks = sum(each.output_tokens for each in answers), sum(len(each.stamps) for each in answers)
    if tokens >= _BUNCHED * chunks > 0:
        yield f"{tokens} tokens came in {chunks} chunks, and {Target.INTER_TOKEN} is between chunks."
