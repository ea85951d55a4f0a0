"""What the gateway costs: in time to the first token, in memory, and in throughput."""

import argparse
import asyncio
import select
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

import psutil

from benchmarks.fleet import simulated
from benchmarks.fleet.clients import ask, mix, new_session
from benchmarks.scorecard import Scorecard
from benchmarks.speed import workloads
from testkit.engines.checkpoints import write_checkpoint
from testkit.engines.gateways import tenant
from testkit.engines.serving import Http
from testkit.processes import REAL_MODEL, running

PAIRS, WARM_UP_PAIRS, STREAMS = 1000, 50, 1000
TURN_SECONDS = 1  # well under the time after which a gateway takes a silent engine for hung
TENANTS = [tenant("only", tokens_per_minute=10**9, requests_per_minute=10**6)]


async def first_tokens(engine, gateway):
    """Median milliseconds of each, taking turns."""
    requests, times = mix((32, 256), (2, 2)), {engine: [], gateway: []}
    async with new_session() as session:
        for _ in range(WARM_UP_PAIRS + PAIRS):
            for url, each in times.items():
                each.append(1000 * (await ask(session, url, *next(requests), tenant="only")).first_token)
    return [statistics.median(each[WARM_UP_PAIRS:]) for each in times.values()]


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


def seconds_in_turns(sides):
    """Each side is a client's process and its servers'. Gives the seconds that each client ran for.

    Only one side runs at a time, for a moment, so the machine's drift falls on both alike.
    """

    def send(number, processes):
        for each in processes:
            each.send_signal(number)

    seconds = [0.0] * len(sides)
    for side in sides:
        send(signal.SIGSTOP, side)
    try:
        while unfinished := [index for index, (client, *_) in enumerate(sides) if client.poll() is None]:
            for index in unfinished:
                began = time.monotonic()
                send(signal.SIGCONT, sides[index])
                # The client prints one line, as it ends.
                has_ended = select.select([sides[index][0].stdout], [], [], TURN_SECONDS)[0]
                seconds[index] += time.monotonic() - began
                if has_ended:
                    sides[index][0].wait()
                send(signal.SIGSTOP, sides[index])
    finally:
        for side in sides:
            send(signal.SIGCONT, side)
    return seconds


def chat_rates(args, alone, behind):
    """Output tokens a second from one engine, and from the other through a gateway."""
    with simulated.gateway([behind.url]) as gateway, ExitStack() as stack:
        sides = []
        for servers in ([alone], [gateway, behind]):
            load = ["-m", "benchmarks.speed.workloads", servers[0].url, args.model, "chat", str(args.scale)]
            client = stack.enter_context(subprocess.Popen([sys.executable, *load], stdout=subprocess.PIPE))
            sides.append([client, *(each.process for each in servers)])
        seconds = seconds_in_turns(sides)
    if any(client.returncode for client, *_ in sides):
        sys.exit("requests failed")
    tokens = sum(answer for _, answer in workloads.lengths("chat", args.scale))
    return [tokens / took for took in seconds]


def check_throughput(card, args):
    shares, deadline = [], time.monotonic() + 60 * args.minutes
    with running("serve", args.model) as one, running("serve", args.model) as other:
        for lap in range(args.rounds):
            began = time.monotonic()
            # The engines swap roles, in case one is the faster.
            direct, through = chat_rates(args, *((other, one) if lap % 2 else (one, other)))
            print(f"     `chat` gives {direct:.1f} tokens/s, and {through:.1f} through it", flush=True)
            shares.append(through / direct)
            if lap % 2 and time.monotonic() + 2 * (time.monotonic() - began) > deadline:
                break
    cost = 1 - statistics.geometric_mean(shares)
    spread = f"from {1 - max(shares):.1%} to {1 - min(shares):.1%} in {len(shares)} rounds"
    card.check(f"it costs {cost:.1%} of `chat` on {args.model}, {spread}", "under 5%", cost < 0.05)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=REAL_MODEL)
    parser.add_argument("--rounds", type=int, default=4, help="of `chat`, each on both sides")
    parser.add_argument("--minutes", type=float, default=5, help="for rounds past the first two")
    parser.add_argument("--scale", type=float, default=1.0, help="multiplies the number of requests")
    args = parser.parse_args()
    card = Scorecard()
    check_first_token(card)
    check_memory(card)
    check_throughput(card, args)
    card.exit()


if __name__ == "__main__":
    main()
