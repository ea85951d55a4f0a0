"""Many tenants that wait, a large scrape, and many large bodies."""

import asyncio
import io
import json
import time
from itertools import product

import numpy as np
import psutil

from benchmarks.gateway.rig import chat, cpu_seconds, gateway, session
from setpoint_gateway.config import PoolConfig
from testkit.engines.gateways import ADMIN, key_of, tenant
from testkit.engines.mock import MODEL, mock_engines

NAMES = [f"tenant-{number:03}" for number in range(256)]
ENGINES, SEATS, MODELS, BODIES = 64, 32, 20, 150


def measure(card, folder, _):
    tenants = [tenant(name) for name in NAMES]
    with mock_engines(ENGINES, 600, SEATS) as urls, gateway(folder, engines=urls, tenants=tenants) as server:
        asyncio.run(waiting(card, server))
    with mock_engines(MODELS, 0) as urls:
        pools = [
            PoolConfig(name=f"model-{n}", model=f"model-{n}", engines=[url]) for n, url in enumerate(urls)
        ]
        with gateway(folder, pools=pools, tenants=tenants) as server:
            asyncio.run(scraping(card, server))
    with mock_engines(2, 0.02) as urls, gateway(folder, engines=urls, tenants=tenants[:2]) as server:
        asyncio.run(large_bodies(card, server))


async def scrape(client, server):
    async with client.get(f"{server.url}/metrics", headers=ADMIN) as reply:
        return await reply.read()


async def waiting(card, server):
    """The engines' steps never end, so nothing moves."""
    async with session() as client:
        requests = []
        for _, name in product(range(14), NAMES):
            requests.append(asyncio.create_task(chat(client, server.url, 10, key_of(name))))
            await asyncio.sleep(0.002)
        await asyncio.sleep(5)
        before = cpu_seconds(server.process.pid)
        await asyncio.sleep(15)
        cores = (cpu_seconds(server.process.pid) - before) / 15
        lines = (await scrape(client, server)).decode().splitlines()
        queues = [
            float(line.split()[-1]) for line in lines if line.startswith("setpoint_gateway_queued_requests{")
        ]
        assert f"setpoint_gateway_ready_engines {ENGINES}.0" in lines and not any(
            each.done() for each in requests
        )
        for each in requests:
            each.cancel()
    card.check(
        f"{sum(map(bool, queues))} tenants with {sum(queues):.0f} requests waiting on {ENGINES} full engines:"
        f" {cores:.3f} of a core",
        "under 0.1",
        cores < 0.1 and all(queues),
    )


async def first_tokens_until(done, client, server, name, model=MODEL):
    waits = []
    while not done.done():
        answer = await chat(client, server.url, 1, key_of(name), model)
        assert answer.status == 200
        waits.append(answer.first_token)
    return waits


async def scraping(card, server):
    async with session() as client:
        for name in NAMES:
            asked = (chat(client, server.url, 2, key_of(name), f"model-{n}") for n in range(MODELS))
            assert all(each.status == 200 for each in await asyncio.gather(*asked))
        before, longest = cpu_seconds(server.process.pid), 0
        size = len(await scrape(client, server)) / 2**20
        seconds = cpu_seconds(server.process.pid) - before
        for _ in range(5):
            scraped = asyncio.create_task(scrape(client, server))
            longest = max(longest, *await first_tokens_until(scraped, client, server, NAMES[0], "model-0"))
    card.check(
        f"{len(NAMES)} tenants on {MODELS} models: a scrape is {size:.2f} MiB and {seconds:.2f} processor"
        f" seconds. The slowest first token meanwhile took {1000 * longest:.0f} ms",
        "under 2 MiB and 100 ms",
        size < 2 and longest < 0.1,
    )


async def large_bodies(card, server):
    body = json.dumps({"model": MODEL, "messages": [{"role": "user", "content": "word " * 800_000}]}).encode()

    async def send():
        url, headers = f"{server.url}/v1/chat/completions", key_of(NAMES[0])
        async with client.post(url, data=io.BytesIO(body), headers=headers) as reply:
            return reply.status

    async def most_memory(until):
        most = 0
        while not until.done():
            most = max(most, psutil.Process(server.process.pid).memory_info().rss)
            await asyncio.sleep(0.02)
        return most / 2**20

    async with session() as client:
        quiet = await first_tokens_until(asyncio.create_task(asyncio.sleep(5)), client, server, NAMES[1])
        began, flood = time.monotonic(), asyncio.gather(*(send() for _ in range(BODIES)))
        # The neighbour has a thread of its own, or it would be timing this loop's uploads.
        neighbour = asyncio.to_thread(asyncio.run, _as_a_neighbour(flood, server))
        memory, busy = await asyncio.gather(most_memory(flood), neighbour)
    before, during = (1000 * np.percentile(each, 95) for each in (quiet, busy))
    card.check(
        f"{BODIES} bodies of 4 MB, of which {flood.result().count(200)} were served in"
        f" {time.monotonic() - began:.0f} s: at most {memory:.0f} MiB."
        f" Another tenant's p95 first token went from {before:.0f} to {during:.0f} ms",
        "under 256 MiB, and twice",
        memory < 256 and during < 2 * before,
    )


async def _as_a_neighbour(flood, server):
    async with session() as client:
        return await first_tokens_until(flood, client, server, NAMES[1])
