"""A streaming client that measures from outside, for the tuning benchmark and the end-to-end tests."""

import asyncio
import itertools
import json
import math
import random
import time
from contextlib import asynccontextmanager
from dataclasses import dataclass, field

import aiohttp


@dataclass
class Sample:
    sent: float
    stamps: list[float] = field(default_factory=list)  # one for each token
    ended: float | None = None
    error: str | None = None

    @property
    def latency(self):
        return math.inf if self.error or self.ended is None else self.ended - self.sent

    @property
    def gaps(self):
        return [later - earlier for earlier, later in itertools.pairwise(self.stamps)]


def p95(values):
    return sorted(values)[math.ceil(0.95 * len(values)) - 1]


class Traffic:
    """Prompts are random ids, so the prefix cache can't help, and every answer runs to its length."""

    def __init__(self, url, prompts, outputs, vocabulary=range(1000, 30000)):
        self.samples = []
        self._url, self._prompts, self._outputs, self._vocabulary = url, prompts, outputs, vocabulary
        self._lengths = random.Random(0)

    def tokens_per_second(self, start, end):
        return sum(start <= stamp < end for sample in self.samples for stamp in sample.stamps) / (end - start)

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

        connector, timeout = aiohttp.TCPConnector(limit=0), aiohttp.ClientTimeout(total=300)
        async with (
            aiohttp.ClientSession(connector=connector, timeout=timeout) as session,
            asyncio.TaskGroup() as tasks,
        ):
            for source in [arrivals] if rate else [client] * clients:
                tasks.create_task(source())
            yield
            stopping = True

    async def _send(self, session):
        prompt = random.choices(self._vocabulary, k=self._lengths.randint(*self._prompts))
        tokens = self._lengths.randint(*self._outputs)
        body = {"prompt": prompt, "max_tokens": tokens, "temperature": 0, "ignore_eos": True, "stream": True}
        sample = Sample(time.monotonic())
        self.samples.append(sample)
        try:
            async with session.post(f"{self._url}/v1/completions", json=body) as response:
                response.raise_for_status()
                async for line in response.content:
                    if line.startswith(b"data: {") and json.loads(line[6:]).get("choices"):
                        sample.stamps.append(time.monotonic())
            if len(sample.stamps) != tokens:
                sample.error = f"{len(sample.stamps)} of {tokens} tokens"
        except (aiohttp.ClientError, TimeoutError) as error:
            sample.error = repr(error)
        sample.ended = time.monotonic()
        return sample
