"""Traffic for a tiny model, in the background of a test."""

import asyncio
import threading
from contextlib import contextmanager

from benchmarks.traffic import Traffic

# One at a time, the tiny model misses this by far under `crowd`'s load, on any machine.
POOR_START = {"slo": {"timeToFirstToken": "10ms"}, "engine": {"maxNumSeqs": 1, "maxNumBatchedTokens": 32}}


@contextmanager
def crowd(url, clients=24, rate=None):
    traffic, done = Traffic(url, (8, 16), (20, 40)), threading.Event()

    async def flow():
        async with traffic.flowing(clients=clients, rate=rate):
            await asyncio.to_thread(done.wait)

    thread = threading.Thread(target=asyncio.run, args=(flow(),))
    thread.start()
    try:
        yield traffic
    finally:
        done.set()
        thread.join()
