"""What the gateway costs: in time to the first token, in memory, and in throughput."""

import argparse
import asyncio
import json
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil

from benchmarks.fleet import simulated
from benchmarks.fleet.clients import ask, mix, new_session
from benchmarks.fleet.scorecard import Scorecard
from tests.support.checkpoints import write_checkpoint
from tests.support.engines import Http
from tests.support.gateways import tenant
from tests.support.processes import REAL_MODEL, running

PAIRS, STREAMS = 300, 1000
TENANTS = [tenant("only", tokens_per_minute=10**9, requests_per_minute=10**6)]


async def first_tokens(engine, gateway):
    """Median milliseconds of each, taking turns."""
    requests, times = mix((32, 256), (2, 2)), {engine: [], gateway: []}
    async with new_session() as session:
        for _ in range(PAIRS):
            for url, each in times.items():
                each.append(1000 * (await ask(session, url, *next(requests), tenant="only")).first_token)
    return [statistics.median(each) for each in times.values()]


def check_first_token(card):
    # Two engines, because a gateway with tenants closes its own to other clients.
    with tempfile.TemporaryDirectory() as folder:
        model = write_checkpoint(Path(folder))
        with (
            running("serve", model, "--threads=1") as alone,
            running("serve", model, "--threads=1") as behind,
            simulated.gateway([behind.url], tenants=TENANTS) as gateway,
        ):
            direct, through = asyncio.run(first_tokens(alone.url, gateway.url))
    figure = f"the median first token of a tiny real model goes from {direct:.2f} ms to {through:.2f} ms"
    card.check(figure, "under 2 ms more", through - direct < 2)


async def peak_with_streams(gateway):
    """The most memory, in MB, and how many answers were streaming together."""
    requests, process, peak = mix((32, 256), (60, 60)), psutil.Process(gateway.process.pid), 0
    async with new_session() as session:
        asking = asyncio.gather(
            *(ask(session, gateway.url, *next(requests), tenant="only") for _ in range(STREAMS))
        )
        while not asking.done():
            peak = max(peak, process.memory_info().rss)
            await asyncio.sleep(0.1)
    answers = [each for each in await asking if each.is_whole]
    first_end = min(each.due + each.latency for each in answers)
    return peak / 1e6, sum(each.due + each.first_token < first_end for each in answers)


def check_memory(card):
    hardware = simulated.Hardware(max_num_seqs=1024)
    with (
        simulated.engines(hardware, 1) as engines,
        simulated.gateway(engines.serving, tenants=TENANTS) as gateway,
    ):
        Http(*engines.serving).set_knobs(maxNumBatchedTokens=8192)
        peak, streams = asyncio.run(peak_with_streams(gateway))
    figure = f"{streams} streams at once, from a simulated engine, take {peak:.0f} MB"
    card.check(figure, f"{STREAMS} in under 300 MB", streams == STREAMS and peak < 300)


def check_throughput(card, args):
    def tokens_per_second(url):
        command = [sys.executable, args.load, url, args.model, "chat", "--scale", str(args.scale)]
        result = json.loads(subprocess.check_output(command))
        if result["errors"]:
            sys.exit(f"requests failed: {result['errors']}")
        return result["output_tokens_per_s"]

    with running("serve", args.model) as engine, simulated.gateway([engine.url]) as gateway:
        rates = {engine.url: [], gateway.url: []}
        for lap in range(args.rounds):
            for url in reversed(rates) if lap % 2 else rates:
                rates[url].append(tokens_per_second(url))
    direct, through = rates.values()
    cost = 1 - statistics.median(through) / statistics.median(direct)
    figure = f"`chat` on {args.model} gives {direct} tokens/s, and {through} through it: a cost of {cost:.1%}"
    card.check(figure, "under 5%", cost < 0.05)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("load", help="path of load.py, which defines the `chat` workload")
    parser.add_argument("--model", default=REAL_MODEL)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--scale", type=float, default=1.0, help="multiplies the number of requests")
    args = parser.parse_args()
    card = Scorecard()
    check_first_token(card)
    check_memory(card)
    check_throughput(card, args)
    card.exit()


if __name__ == "__main__":
    main()
