"""Traffic for a tiny model, in the background of a test."""

import asyncio
from contextlib import contextmanager

from testkit.background import in_background
from testkit.traffic import Traffic

# One at a time, the tiny model misses this by far under `crowd`'s load, on any machine.
POOR_START = {"slo": {"timeToFirstToken": "10ms"}, "engine": {"maxNumSeqs": 1, "maxNumBatchedTokens": 32}}


@contextmanager
def crowd(url, clients=24, rate=None, key=None):
    traffic = Traffic(url, (8, 16), (20, 40), key)

    async def flow(done):
        async with traffic.flowing(clients=clients, rate=rate):
            await asyncio.to_thread(done.wait)

    with in_background(lambda done: asyncio.run(flow(done))):
        yield traffic
