"""Measures capacity at an SLO: sends slices of traffic until the bracket is narrow, or the time is up."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, replace

from setpoint_tuner.load.bracket import TELLING
from setpoint_tuner.load.client import Client, Sample
from setpoint_tuner.load.run import send_all, summarise
from setpoint_tuner.load.script import Script, primers
from setpoint_tuner.load.search import Order, Search
from setpoint_tuner.load.slices import Slice
from setpoint_tuner.load.waits import is_lost_cause
from setpoint_tuner.workload import Workload

_PRIMING_CLIENTS = 16


@dataclass(frozen=True)
class Subject:
    """A server, or one of its settings. Each needs its own client, whose prompts no other has cached."""

    client: Client
    script: Script
    search: Search
    take_turn: Callable[[], Awaitable[None]] | None = None


async def measure(subjects: Sequence[Subject], on_slice: Callable[[Subject, list[Sample]], None]) -> None:
    """Several take turns, so that a machine's drift falls on all of them."""
    while turns := [(each, order) for each in subjects if (order := each.search.next_order())]:
        for subject, order in turns:
            on_slice(subject, await _send_slice(subject, order))
        subjects = subjects[::-1]


async def burst_rate(client: Client, script: Script, requests: int) -> float:
    """How fast it clears a burst, which is seldom far from its capacity."""
    cleared = summarise(await send_all(client, replace(script.take(requests, 1), clients=requests)))
    return max(1, cleared.requests - cleared.failed) / cleared.seconds


async def _send_slice(subject: Subject, order: Order) -> list[Sample]:
    began, slo, traffic = (
        time.monotonic(),
        subject.search.slo,
        subject.script.take(order.requests, order.rate),
    )
    if subject.take_turn:
        await subject.take_turn()
    if first := primers(traffic):
        await send_all(subject.client, Workload(first, _PRIMING_CLIENTS))
    # Stopping at the first miss too many would understate how many there are.
    hopeless = replace(slo, percentile=100 * max(0.1, 1 - TELLING * slo.allowance))
    samples = await send_all(subject.client, traffic, give_up=is_lost_cause(traffic, hopeless))
    await asyncio.get_running_loop().run_in_executor(
        None, lambda: subject.search.add(Slice.of(samples, order.rate, slo), time.monotonic() - began)
    )
    return samples
