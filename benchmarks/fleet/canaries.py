"""How often a canary that equals the stable revision is rolled back, and how soon a slower one is.

Simulated engines serve behind the real gateway, and the operator's own rule judges what the monitor reads.
Five deployments run at once, each through several canaries, with no minimum duration.
"""

import argparse
import asyncio
import statistics
import time
from contextlib import ExitStack, suppress
from dataclasses import replace

import numpy as np

from benchmarks.fleet import simulated
from benchmarks.fleet.clients import ask, capacity, mix, new_session, poisson, replay
from benchmarks.scorecard import Scorecard
from setpoint_gateway.config import Canary
from setpoint_operator.control.rollout.canary import Arms, compare
from setpoint_tuner.live.monitor import Monitor
from setpoint_tuner.slo import Slo, Target
from testkit.processes import ADMIN_TOKEN

LENGTHS = (50, 200), (5, 20)
PERCENT, LOAD, SLO_MARGIN, PASS_SECONDS, LONGEST_SECONDS = 25, 0.6, 1.2, 2, 120
AT_ONCE = 5
HARDWARE = simulated.Hardware(max_num_seqs=16)


async def one_canary(session, url, stable, canary, slo):
    """Gives the verdict, which may be neither harm nor cleared at the time limit."""
    monitor, arms, since = Monitor(session), Arms(), time.time()
    while True:
        await asyncio.sleep(PASS_SECONDS)
        seen = await monitor.observe({"stable": stable, "canary": canary}, [url], ADMIN_TOKEN)
        arms = arms.updated(seen.outcomes or [], {canary}, {stable}, since)
        verdict = compare(arms, slo, time.time())
        if verdict.harm or verdict.is_cleared or time.time() - since > LONGEST_SECONDS:
            return verdict


async def canaries(url, stable, canary, slos, rate, seed):
    async def arrivals():
        began = time.monotonic()
        async with asyncio.TaskGroup() as tasks:
            for offset, *request in poisson(mix(*LENGTHS, seed), rate, 3600, seed):
                await asyncio.sleep(began + offset - time.monotonic())
                tasks.create_task(ask(session, url, *request))

    async with new_session() as session:
        load = asyncio.create_task(arrivals())
        verdicts = [await one_canary(session, url, stable, canary, slo) for slo in slos]
        load.cancel()
        with suppress(asyncio.CancelledError):
            await load
    return verdicts


def run(stables, tried, slos, rate, seed):
    with ExitStack() as stack:
        pairs = list(zip(stables, tried, strict=True))
        urls = [
            stack.enter_context(
                simulated.gateway([stable], canary=Canary(engines=[canary], percent=PERCENT))
            ).url
            for stable, canary in pairs
        ]

        async def together():
            each = (
                canaries(url, *pair, slos, rate, seed + n)
                for n, (url, pair) in enumerate(zip(urls, pairs, strict=True))
            )
            return [verdict for verdicts in await asyncio.gather(*each) for verdict in verdicts]

        return asyncio.run(together())


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--canaries", type=int, default=40)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    card = Scorecard(HARDWARE)
    with simulated.engines(HARDWARE, 2 * AT_ONCE) as engines:
        urls = list(engines.serving)
        stables, equals = urls[:AT_ONCE], urls[AT_ONCE:]
        rate = LOAD * asyncio.run(capacity(urls[0], mix(*LENGTHS, args.seed), 32, 5, warm_up=1))
        usual = asyncio.run(replay(poisson(mix(*LENGTHS, args.seed), rate, 8, args.seed), urls[:1]))
        slo = Slo(
            95, {Target.LATENCY: SLO_MARGIN * float(np.percentile([each.latency for each in usual], 95))}
        )
        print(f"     {rate:.1f} requests/s, {PERCENT}% to the canary. Every other one has the SLO {slo}.")
        verdicts = run(
            stables, equals, [(slo, Slo())[n % 2] for n in range(args.canaries // AT_ONCE)], rate, args.seed
        )
        back, promoted = sum(bool(each.harm) for each in verdicts), sum(each.is_cleared for each in verdicts)
        figure = f"of {len(verdicts)} equal canaries, {back} were rolled back and {promoted} promoted"
        card.check(figure, "under 5% rolled back", back < 0.05 * len(verdicts))
        with simulated.engines(replace(HARDWARE, slowdown=3), AT_ONCE) as slower:
            verdicts = run(stables, slower.serving, [slo, Slo()], rate, args.seed)
    back = [each.requests for each in verdicts if each.harm]
    figure = f"of {len(verdicts)} that are 3 times slower, {len(back)} were rolled back"
    card.check(
        f"{figure}, after a median of {statistics.median(back or [0]):g} requests",
        "all",
        len(back) == len(verdicts),
    )
    card.exit()


if __name__ == "__main__":
    main()
