"""Three gateways and a real Valkey: a quota, a budget, and the ledger through rolls, restarts and a kill."""

import asyncio
import random
import signal
import time
from collections import Counter
from contextlib import ExitStack, suppress
from datetime import date

import aiohttp

from benchmarks.gateway.rig import chat, gateway, session
from setpoint_gateway.accounting.opening import open_store
from setpoint_gateway.config import StoreConfig
from testkit.engines.gateways import key_of, tenant
from testkit.engines.mock import MODEL, mock_engines
from testkit.engines.valkey import valkey

PER_MINUTE, BUDGET, SECONDS, CLIENTS = 60_000, 50_000, 30, 24
TENANTS = [
    *(tenant(name, tokens_per_minute=PER_MINUTE) for name in ("one", "many")),
    tenant("budgeted", tokens_per_day=BUDGET),
    tenant("steady", tokens_per_minute=10**9),
    tenant("free"),
    tenant("unlucky"),
]


def measure(card, folder, _):
    with ExitStack() as stack:
        urls, server = stack.enter_context(mock_engines(2, 0.001)), stack.enter_context(valkey(folder))
        store = StoreConfig(url=server.url)

        def start():
            settings = {"engines": urls, "tenants": TENANTS, "replicas": 3, "store": store, "model": MODEL}
            return stack.enter_context(gateway(folder, **settings))

        gateways = [start() for _ in range(3)]
        asyncio.run(quota(card, "one", [gateways[0].url], 1))
        asyncio.run(quota(card, "many", [each.url for each in gateways], CLIENTS))
        asyncio.run(budget(card, [each.url for each in gateways]))
        asyncio.run(upheaval(card, gateways, start, server, store))
        asyncio.run(killing(card, gateways[0], store))


async def quota(card, name, urls, clients):
    """What it gets once the saved-up minute is spent, against the rate."""
    spent_at, tokens = None, 0

    async def keep_asking(url):
        nonlocal spent_at, tokens
        while not spent_at or time.monotonic() < spent_at + SECONDS:
            answer = await chat(client, url, 20, key_of(name))
            tokens += answer.prompt_tokens + answer.output_tokens
            if answer.status == 429:
                spent_at = spent_at or time.monotonic()
                await asyncio.sleep(0.005 * clients)

    async with session(clients) as client:
        began = time.monotonic()
        await asyncio.gather(*(keep_asking(urls[index % len(urls)]) for index in range(clients)))
    allowed = PER_MINUTE * (1 + (time.monotonic() - began) / 60)
    card.check(
        f"A quota, on {clients} connections to {len(urls)} of 3 gateways: {tokens:,} tokens where"
        f" {allowed:,.0f} were allowed, {tokens / allowed - 1:+.2%}",
        "within 2%",
        abs(tokens / allowed - 1) < 0.02,
    )


async def budget(card, urls):
    answers = []

    async def keep_asking(url):
        while (answer := await chat(client, url, 200, key_of("budgeted"))).status == 200:
            answers.append(answer.prompt_tokens + answer.output_tokens)

    async with session() as client:
        await asyncio.gather(*(keep_asking(urls[index % 3]) for index in range(CLIENTS)))
        await keep_asking(urls[0])  # whatever was set aside and not used
    over = sum(answers) - BUDGET
    card.check(
        f"A budget of {BUDGET:,}, with {CLIENTS} answers of {max(answers)} tokens open: passed by {over}",
        "at most those answers",
        0 <= over <= CLIENTS * max(answers),
    )


async def in_the_ledger(config):
    usage = (await (store := open_store(config)).read(date.min)).usage
    await store.close()
    totals = Counter()
    for account, used in usage.items():
        totals[account.tenant] += used.tokens
    return totals


async def upheaval(card, gateways, start, server, store):
    counts, rng, is_over = Counter(), random.Random(1), False

    async def keep_asking(name):
        while not is_over:
            answer = await chat(client, rng.choice(gateways).url, rng.randint(5, 300), key_of(name))
            assert answer.status == 200
            counts[name] += answer.prompt_tokens + answer.output_tokens

    async def roll(index):
        new = await asyncio.to_thread(start)
        old, gateways[index] = gateways[index], new
        await asyncio.sleep(0.5)  # as a pod's preStop waits
        old.process.terminate()
        return asyncio.create_task(asyncio.to_thread(old.process.wait))

    async with session() as client:
        clients = asyncio.gather(*(keep_asking(name) for name in ("steady", "free") * (CLIENTS // 2)))
        await (await roll(0))
        await asyncio.to_thread(server.stop)
        leaving = await roll(1)  # it must wait for the store
        await asyncio.sleep(3)
        await asyncio.to_thread(server.start)
        await leaving
        await (await roll(2))
        await asyncio.to_thread(server.call, "SAVE")
        await asyncio.sleep(2)
        await asyncio.to_thread(server.stop, signal.SIGKILL)
        await asyncio.to_thread(server.start)
        await asyncio.sleep(3)
        is_over = True
        await clients
    await asyncio.sleep(2)
    ledger = await in_the_ledger(store)
    card.check(
        f"Through three rolls, a restart of the store and its crash: clients counted {counts.total():,}"
        f" tokens, and the ledger has {sum(ledger[name] for name in counts):,}",
        "equal",
        all(ledger[name] == counts[name] for name in counts),
    )


async def killing(card, victim, store):
    ended = []

    async def keep_asking():
        with suppress(aiohttp.ClientError):
            while True:
                answer = await chat(client, victim.url, 20, key_of("unlucky"))
                ended.append((time.monotonic(), answer.prompt_tokens + answer.output_tokens))

    async with session() as client:
        clients = asyncio.gather(*(keep_asking() for _ in range(8)))
        await asyncio.sleep(5.1)
        victim.process.kill()
        await clients
    lost = sum(tokens for _, tokens in ended) - (await in_the_ledger(store))["unlucky"]
    seconds = lost / sum(tokens for _, tokens in ended) * (ended[-1][0] - ended[0][0])
    card.check(f"A killed gateway lost {lost:,} tokens, or {seconds:.2f} s of work", "under 1 s", seconds < 1)
