"""Prefix hits and latency on the Mooncake trace over four replicas: the gateway against round-robin.

Round-robin goes straight from the client to the engines, so it doesn't pay for a gateway. The trace's
arrivals are spread within their 3-second ticks.
"""

import argparse
import asyncio
import math
import random
from collections import OrderedDict
from functools import cache
from pathlib import Path

from benchmarks.fleet import simulated
from benchmarks.fleet.clients import TOKEN_IDS, replay
from benchmarks.scorecard import Scorecard
from setpoint_tuner.traces import read_trace
from testkit.traffic import p95

HARDWARE = simulated.Hardware(max_num_seqs=64, scale=32)
REPLICAS = 4
PACE = 0.4  # of the trace's, which is about twice what four of these replicas can serve
SPAN = 512 // HARDWARE.scale  # tokens for each of the trace's block ids


@cache
def tokens_of(block):
    return random.Random(block).choices(TOKEN_IDS, k=SPAN)


def schedule(requests):
    scale = HARDWARE.scale
    for each in requests:
        prompt = [token for block in each.prefix for token in tokens_of(block)]
        yield (
            each.arrival / PACE / scale,
            prompt[: math.ceil(each.prompt_tokens / scale)],
            math.ceil(each.output_tokens / scale),
        )


def shared_cache_hits(requests):
    """What one LRU cache as large as all the replicas' would hit, with none of it taken up by answers."""
    held, hits = OrderedDict(), 0
    for each in requests:
        known = next((i for i, block in enumerate(each.prefix) if block not in held), len(each.prefix))
        hits += min(known * SPAN, each.prompt_tokens // HARDWARE.scale)
        for block in reversed(each.prefix):
            held[block] = None
            held.move_to_end(block)
        while len(held) * SPAN > REPLICAS * HARDWARE.cache_tokens:
            held.popitem(last=False)
    return hits


def summarise(name, answers):
    hits = sum(each.cached_tokens for each in answers)
    first_token = HARDWARE.scale * p95(each.first_token for each in answers)
    latency = HARDWARE.scale * p95(each.latency for each in answers)
    print(
        f"{name}: {hits / sum(each.prompt_tokens for each in answers):.1%} of prompt tokens hit; "
        f"{sum(not each.is_whole for each in answers)} of {len(answers)} requests lost",
        flush=True,
    )
    return hits, {"first token": first_token, "latency": latency}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("trace", type=Path, help="Mooncake's conversation trace")
    parser.add_argument("--minutes", type=float, default=12, help="of the trace, from its start")
    args = parser.parse_args()
    requests = [each for each in read_trace(args.trace).requests if each.arrival < 60 * args.minutes]
    card = Scorecard(
        HARDWARE, f"The first {args.minutes:g} minutes, at {PACE} times their pace. Latencies are unscaled."
    )

    with simulated.engines(HARDWARE, REPLICAS) as engines:
        turns, turns_p95 = summarise(
            "Round-robin", asyncio.run(replay(schedule(requests), list(engines.serving)))
        )
    with simulated.engines(HARDWARE, REPLICAS) as engines, simulated.gateway(engines.serving) as gateway:
        routed, routed_p95 = summarise("The gateway", asyncio.run(replay(schedule(requests), [gateway.url])))

    gain, share = routed / turns, routed / shared_cache_hits(requests)
    figure = f"{gain:.2f} times round-robin's hits, and {share:.0%} of a shared cache's"
    card.check(figure, "1.5 times, or 90%", gain >= 1.5 or share >= 0.9)
    for name, seconds in routed_p95.items():
        card.check(
            f"p95 {name} is {seconds:.1f} s",
            f"round-robin's {turns_p95[name]:.1f} s",
            seconds <= turns_p95[name],
        )
    card.exit()


if __name__ == "__main__":
    main()
