"""A flood beside a modest tenant, and tokens by weight when every tenant has work waiting."""

import argparse
import asyncio
import time

from benchmarks.fleet import simulated
from benchmarks.fleet.clients import capacity, closed_loop, mix, poisson, replay
from benchmarks.scorecard import Scorecard
from setpoint_gateway.config import Targets
from testkit.engines.gateways import tenant
from testkit.traffic import p95

HARDWARE = simulated.Hardware()
TARGETS = Targets(time_to_first_token=1.5, latency=8)
LENGTHS = (100, 400), (20, 100)
FLOOD, MODEST = 10, 0.2  # times capacity
# Weights, and lengths that differ, so that fairness in requests would not pass for fairness in tokens.
WEIGHTED = {
    "short": (1, (30, 90), (10, 30)),
    "chatty": (2, (30, 90), (40, 80)),
    "wordy": (4, (200, 400), (10, 30)),
}
WARM_UP_SECONDS = 5


async def flood(url, rate, seconds):
    return await asyncio.gather(
        replay(poisson(mix(*LENGTHS), FLOOD * rate, seconds), [url], tenant="flood"),
        replay(poisson(mix(*LENGTHS, seed=1), MODEST * rate, seconds, seed=1), [url], tenant="modest"),
    )


async def tokens_by_tenant(url, seconds):
    since = time.monotonic() + WARM_UP_SECONDS
    loops = (
        closed_loop(url, mix(*lengths), 2 * HARDWARE.max_num_seqs, WARM_UP_SECONDS + seconds, tenant=name)
        for name, (_, *lengths) in WEIGHTED.items()
    )
    return [
        sum(each.prompt_tokens + each.output_tokens for each in answers if each.due + each.latency > since)
        for answers in await asyncio.gather(*loops)
    ]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=30, help="of each of the two parts")
    seconds = parser.parse_args().seconds
    card = Scorecard(HARDWARE, f"SLO: {TARGETS}")

    with simulated.engines(HARDWARE, 1) as engines:
        (engine,) = engines.serving
        rate = asyncio.run(capacity(engine, mix(*LENGTHS), 2 * HARDWARE.max_num_seqs, seconds / 3))
        with simulated.gateway(
            [engine], tenants=[tenant("flood"), tenant("modest")], targets=TARGETS
        ) as gateway:
            flooded, modest = asyncio.run(flood(gateway.url, rate, seconds))
        tenants = [tenant(name, weight=weight) for name, (weight, *_) in WEIGHTED.items()]
        with simulated.gateway([engine], tenants=tenants) as gateway:
            tokens = asyncio.run(tokens_by_tenant(gateway.url, seconds))

    served = sum(each.is_whole for each in flooded)
    print(f"Capacity is {rate:.1f} requests/s. The flood sent {len(flooded)}, of which {served} were served.")
    lost = sum(not each.is_whole for each in modest)
    card.check(f"the modest tenant lost {lost} of {len(modest)} requests", "none", not lost)
    for name, target in (("first_token", TARGETS.time_to_first_token), ("latency", TARGETS.latency)):
        measured = p95(getattr(each, name) for each in modest)
        card.check(
            f"its p95 {name.replace('_', ' ')} is {measured:.2f} s", f"{target:g} s", measured <= target
        )
    for each, count in zip(tenants, tokens, strict=True):
        ratio = count / sum(tokens) / (each.weight / sum(other.weight for other in tenants))
        figure = f"{each.name}, of weight {each.weight:g}, got {count} tokens: {ratio:.1%} of its share"
        card.check(figure, "90% to 110%", abs(ratio - 1) <= 0.1)
    card.exit()


if __name__ == "__main__":
    main()
