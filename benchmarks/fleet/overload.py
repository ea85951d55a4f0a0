"""Tokens delivered within the SLO, as the offered load rises to three times capacity."""

import argparse
import asyncio

from benchmarks.fleet import simulated
from benchmarks.fleet.clients import capacity, mix, poisson, replay
from benchmarks.scorecard import Scorecard
from setpoint_gateway.config import Targets

HARDWARE = simulated.Hardware()
TARGETS = Targets(time_to_first_token=2, latency=8)
LENGTHS = (100, 400), (20, 100)
LOADS = (0.85, 1, 1.3, 3)  # times capacity
WARM_UP_SECONDS = 6


def goodput(url, rate, seconds):
    """Of the requests that arrive once the queue has had time to form."""
    answers = asyncio.run(replay(poisson(mix(*LENGTHS), rate, WARM_UP_SECONDS + seconds), [url]))
    counted = [each for each in answers if each.due > answers[0].due + WARM_UP_SECONDS]
    good = sum(each.output_tokens for each in counted if each.meets(TARGETS)) / seconds
    shed = sum(each.status == 503 for each in counted)
    late = sum(not each.meets(TARGETS) for each in counted) - shed
    return (
        good,
        f"{good:.0f} tokens/s within the SLO; of {len(counted)} requests, {shed} shed and {late} late",
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=20, help="at each load")
    seconds = parser.parse_args().seconds
    card = Scorecard(HARDWARE, f"SLO: {TARGETS}")

    goodputs = []
    with simulated.engines(HARDWARE, 1) as engines:
        (engine,) = engines.serving
        rate = asyncio.run(capacity(engine, mix(*LENGTHS), 2 * HARDWARE.max_num_seqs, seconds / 2))
        print(f"Capacity is {rate:.1f} requests/s.")
        with simulated.gateway([engine], targets=TARGETS) as gateway:
            for load in LOADS:
                good, account = goodput(gateway.url, load * rate, seconds)
                goodputs.append(good)
                print(f"At {load:g} times capacity: {account}", flush=True)

    share = goodputs[-1] / max(goodputs)
    card.check(f"at {LOADS[-1]} times capacity, {share:.1%} of the peak", "above 90%", share > 0.9)
    card.exit()


if __name__ == "__main__":
    main()
