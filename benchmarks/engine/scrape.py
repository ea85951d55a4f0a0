"""How fast /metrics answers at full load, when it is scraped every 50 ms as inference routers do."""

import asyncio
import statistics
import time

import aiohttp

from testkit import hardware
from testkit.processes import REAL_MODEL, running
from testkit.traffic import Traffic, p95

CLIENTS, SCRAPES = 64, 300


async def scrape_under_load(url):
    milliseconds = []
    async with aiohttp.ClientSession() as session, Traffic(url, (8, 16), (16, 48)).flowing(clients=CLIENTS):
        for _ in range(SCRAPES):
            await asyncio.sleep(0.05)
            start = time.perf_counter()
            await (await session.get(f"{url}/metrics", raise_for_status=True)).read()
            milliseconds.append(1000 * (time.perf_counter() - start))
    return milliseconds


def main():
    with running("serve", REAL_MODEL) as engine:
        times = asyncio.run(scrape_under_load(engine.url))
    print(hardware.describe())
    print(
        f"/metrics with {CLIENTS} streams: median {statistics.median(times):.1f} ms, p95 {p95(times):.1f} ms"
    )


if __name__ == "__main__":
    main()
