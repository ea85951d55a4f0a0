"""One gateway for many models: whether a flood on one slows another, and what it costs in time and memory."""

import argparse
import asyncio
import multiprocessing
import statistics
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from itertools import cycle
from pathlib import Path

import numpy as np
import psutil

from benchmarks.fleet import simulated
from benchmarks.fleet.clients import ask, capacity, mix, new_session, poisson, replay
from benchmarks.scorecard import Scorecard
from setpoint_gateway.config import PoolConfig, Targets, Waking
from testkit.engines.checkpoints import write_checkpoint
from testkit.engines.gateways import ADMIN, tenant
from testkit.processes import ADMIN_TOKEN, free_port, running

LENGTHS = (200, 600), (40, 120)
FLOOD, QUIET_LOAD, ROUNDS, ROUND_SECONDS = 10, 0.5, 2, 20
PAIRS, WARM_UP_PAIRS = 1000, 50
MODELS, ENGINES, STREAMS = 50, 5, 1000
TENANTS = [tenant(name, tokens_per_minute=10**9, requests_per_minute=10**6) for name in ("a", "b")]


def pool(name, *urls, **fields):
    return PoolConfig(name=name, model=name, admin_token=ADMIN_TOKEN, engines=list(urls), **fields)


def send(url, who, model, rate, seconds, seed):
    schedule = poisson(mix(*LENGTHS, seed), rate, seconds, seed)
    return asyncio.run(replay(schedule, [url], tenant=who, model=model))


def check_flood(card, seed):
    """The same requests go to `calm` with and without the flood, in turns. The flood is another process."""
    hardware, targets = (
        simulated.Hardware(max_num_seqs=16, names=("busy", "calm")),
        Targets(time_to_first_token=2),
    )
    print(hardware)
    with (
        simulated.engines(hardware, 2) as engines,
        ProcessPoolExecutor(1, multiprocessing.get_context("forkserver")) as other,
    ):
        busy, calm = engines.serving
        most = asyncio.run(capacity(busy, mix(*LENGTHS, seed), 32, 10))
        pools = [pool("busy", busy, targets=targets), pool("calm", calm, targets=targets)]
        pools.append(pool("asleep", waking=Waking(hold_seconds=60, model="asleep")))
        quiet, flooded, floods = [], [], []
        with simulated.gateway([], pools=pools, tenants=TENANTS) as gateway:
            other.submit(time.sleep, 0).result()
            for lap in range(ROUNDS):
                traffic = gateway.url, "a", "calm", QUIET_LOAD * most, ROUND_SECONDS, seed + lap
                quiet += send(*traffic)
                flood = other.submit(
                    send, gateway.url, "b", "busy", FLOOD * most, ROUND_SECONDS + 4, seed + lap
                )
                time.sleep(2)
                flooded += send(*traffic)
                floods += flood.result()
    served = sum(each.is_whole for each in floods)
    print(f"     An engine serves {most:.1f} requests/s. Of the flood's {len(floods)}, {served} were served.")
    for name in ("first_token", "latency"):
        before, during = (
            np.percentile([getattr(each, name) for each in side], 95) for side in (quiet, flooded)
        )
        figure = f"p95 {name} of {len(quiet)} requests is {before:.3f} s, and {during:.3f} s beside the flood"
        card.check(figure, "within 10%", during <= 1.1 * before)


async def first_tokens(urls, seed):
    """Median milliseconds of each, taking turns."""
    requests, times = mix((32, 256), (2, 2), seed), {url: [] for url in urls}
    async with new_session() as session:
        for _ in range(WARM_UP_PAIRS + PAIRS):
            for url, each in times.items():
                each.append(
                    1000 * (await ask(session, url, *next(requests), tenant="a", model="tiny")).first_token
                )
    return [statistics.median(each[WARM_UP_PAIRS:]) for each in times.values()]


def check_first_token(card, seed):
    dead_collector = {"OTEL_EXPORTER_OTLP_ENDPOINT": f"http://127.0.0.1:{free_port()}"}
    with tempfile.TemporaryDirectory() as folder:
        serve = "serve", write_checkpoint(Path(folder)), "--threads=1", "--served-model-name=tiny"
        # Two engines, because a gateway with tenants closes its own to other clients.
        with running(*serve) as alone, running(*serve) as behind:
            settings = {"pools": [pool("tiny", behind.url)], "tenants": TENANTS}
            with (
                simulated.gateway([], **settings) as plain,
                simulated.gateway([], env=dead_collector, **settings) as traced,
            ):
                direct, *through = asyncio.run(first_tokens([alone.url, plain.url, traced.url], seed))
                assert plain.log.count('"ending":"ok"') >= PAIRS, "the access log is off"
    for median, how in zip(through, ("logs on", "logs on, and spans for a dead collector"), strict=True):
        figure = (
            f"with {how}, a tiny real model's median first token goes from {direct:.2f} to {median:.2f} ms"
        )
        card.check(figure, "under 2 ms more", median - direct < 2)


async def peak_with_streams(gateway, names, seed):
    """The most memory, in MB, and how many answers were streaming together."""
    requests, process, peak = mix((32, 256), (40, 40), seed), psutil.Process(gateway.process.pid), 0
    async with new_session() as session:
        asking = asyncio.gather(
            *(
                ask(
                    session,
                    gateway.url,
                    *next(requests),
                    tenant="ab"[index // MODELS % 2],
                    model=names[index % MODELS],
                )
                for index in range(STREAMS)
            )
        )
        while not asking.done():
            peak = max(peak, process.memory_info().rss)
            await asyncio.sleep(0.1)
        await (await session.get(f"{gateway.url}/metrics", headers=ADMIN, raise_for_status=True)).read()
    answers = [each for each in await asking if each.is_whole]
    first_end = min(each.due + each.latency for each in answers)
    return max(peak, process.memory_info().rss) / 1e6, sum(
        each.due + each.first_token < first_end for each in answers
    )


def check_memory(card, seed):
    names = tuple(f"model-{index}" for index in range(MODELS))
    # Pools share a few slow engines, so that two cores can run them. The gateway still keeps one for each.
    hardware = simulated.Hardware(max_num_seqs=STREAMS // ENGINES + MODELS, slowdown=5, names=names)
    with simulated.engines(hardware, ENGINES) as engines:
        pools = [pool(name, url) for name, url in zip(names, cycle(engines.serving))]
        with simulated.gateway([], pools=pools, tenants=TENANTS) as gateway:
            peak, streams = asyncio.run(peak_with_streams(gateway, names, seed))
    figure = f"{streams} streams at once, to {MODELS} models, take {peak:.0f} MB"
    card.check(figure, f"{STREAMS} in under 300 MB", streams == STREAMS and peak < 300)


CHECKS = {"flood": check_flood, "first-token": check_first_token, "memory": check_memory}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=CHECKS)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    card = Scorecard()
    for name in [args.only] if args.only else CHECKS:
        CHECKS[name](card, args.seed)
    card.exit()


if __name__ == "__main__":
    main()
