"""Endless traffic, for the benchmarks on real engines and the end-to-end tests."""

import asyncio
import math
import random
import time
from contextlib import asynccontextmanager

from setpoint_tuner.load.client import Client, Sample
from setpoint_tuner.load.run import open_session, summarise
from setpoint_tuner.load.waits import waits
from setpoint_tuner.slo import format_seconds
from setpoint_tuner.workload import Arrival

_LONGEST_SECONDS = 7200


def p95(values):
    ordered = sorted(values)
    return ordered[math.ceil(0.95 * len(ordered)) - 1]


def say(line):
    print(time.strftime("%H:%M:%S"), "»", line, flush=True)


def is_within(samples, slo):
    """A request that failed misses every target."""
    return bool(samples) and summarise(samples, slo).slo.met


def describe(samples, slo):
    if not samples:
        return "no request ended"
    found = waits(samples)
    figures = (
        f"{name} {format_seconds(p95(found[name]))} of {format_seconds(limit)}"
        for name, limit in slo.targets.items()
    )
    return f"p95 {', '.join(figures)}; {len(samples)} requests, {summarise(samples).failed} failed or shed"


@asynccontextmanager
async def sending(url, mix, rate, seed):
    """Random arrivals, whatever the server does. On the way out it waits for the requests that are open."""
    samples = []

    async def arrive():
        start = time.monotonic()
        for what in mix.draw(round(rate * _LONGEST_SECONDS), rate=rate, seed=seed).requests:
            await asyncio.sleep(start + what.arrival - time.monotonic())
            samples.append(Sample(start + what.arrival))
            tasks.create_task(Client(session, url).send(what, samples[-1]))

    async with open_session(None, patience=900) as session, asyncio.TaskGroup() as tasks:
        arrivals = tasks.create_task(arrive())
        yield samples
        arrivals.cancel()


class Traffic:
    """Prompts are random ids, so the prefix cache can't help, and every answer runs to its length."""

    def __init__(self, url, prompts, outputs, key=None):
        """`url` may be a function, which is asked before each request."""
        self.samples = []
        self._url = url if callable(url) else lambda: url
        self._prompts, self._outputs, self._key = prompts, outputs, key
        self._lengths = random.Random(0)

    def tokens_per_second(self, start, end):
        # An event may hold several tokens.
        stamps = (
            (at, max(1, each.output_tokens / len(each.stamps))) for each in self.samples for at in each.stamps
        )
        return sum(tokens for at, tokens in stamps if start <= at < end) / (end - start)

    @asynccontextmanager
    async def flowing(self, *, rate=None, clients=None):
        """`rate` requests a second whatever the server does, or `clients` that each wait for their answer.

        On the way out it stops sending, and waits for the requests that are open.
        """
        stopping = False

        async def client():
            while not stopping:
                if (await self._send(session)).error:
                    await asyncio.sleep(0.2)

        async def arrivals():
            due = time.monotonic()
            while not stopping:
                tasks.create_task(self._send(session))
                due += 1 / rate
                await asyncio.sleep(due - time.monotonic())

        async with (
            open_session(self._key, patience=300) as session,
            asyncio.TaskGroup() as tasks,
        ):
            for source in [arrivals] if rate else [client] * clients:
                tasks.create_task(source())
            yield
            stopping = True

    async def _send(self, session):
        what = Arrival(0, self._lengths.randint(*self._prompts), self._lengths.randint(*self._outputs))
        self.samples.append(sample := Sample(time.monotonic()))
        await Client(session, self._url()).send(what, sample)
        if not sample.error and sample.output_tokens != what.output_tokens:
            sample.error = f"{sample.output_tokens} of {what.output_tokens} tokens"
        return sample
