"""How long `setpoint up` takes to settle on `chat` traffic with the real model, and again on long prompts."""

import argparse
import asyncio
import sys
import tempfile
import time
from dataclasses import replace
from pathlib import Path

from benchmarks import hardware
from setpoint_operator.local.store import Store
from setpoint_tuner.bench.client import Client, Sample
from setpoint_tuner.bench.run import open_session, summarise
from setpoint_tuner.mixes import MIXES, between
from setpoint_tuner.state import Phase
from tests.support.manifests import write_manifest
from tests.support.processes import REAL_MODEL, running

STARTS = {"defaults": {}, "poor": {"maxNumSeqs": 1, "maxNumBatchedTokens": 32}}
SLO = {"timeToFirstToken": "8s", "interTokenLatency": "250ms"}
LONG_PROMPTS = replace(MIXES["chat"], prompt=between(600, 1200), output=between(20, 60))
MOST_SECONDS, MOST_REQUESTS, STEADY_SECONDS = 600, 1500, 20


async def settle(client, tasks, state, mix, rate, is_new):
    """Sends until the tuner has been settled for a while. Gives the seconds and requests that it took."""
    start, samples, settled = time.monotonic(), [], None
    for what in mix.draw(MOST_REQUESTS + 100, rate=rate).requests:
        await asyncio.sleep(start + what.arrival - time.monotonic())
        samples.append(Sample(start + what.arrival))
        tasks.create_task(client.send(what, samples[-1]))
        tuning = state()
        if (
            tuning.phase is not Phase.SETTLED
            or not tuning.forecast
            or not is_new(tuning.forecast, len(samples))
        ):
            settled = None
        elif what.arrival - (settled := settled or (what.arrival, len(samples)))[0] > STEADY_SECONDS:
            break
    return *(settled or (float("inf"), len(samples))), samples, state()


async def measure(url, state, args):
    async with open_session(None, patience=900) as session:
        client = await Client(session, url).adapted()
        async with asyncio.TaskGroup() as tasks:
            phases = {"chat": await settle(client, tasks, state, MIXES["chat"], args.rate, lambda *_: True)}
            if args.then_long:
                turned = time.time()

                def is_of_long_prompts(forecast, sent):
                    return forecast.time > turned and forecast.requests <= sent + 10

                phases["long prompts"] = await settle(
                    client, tasks, state, LONG_PROMPTS, args.then_long, is_of_long_prompts
                )
    return phases


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("start", choices=STARTS)
    parser.add_argument("--rate", type=float, default=1.0, help="chat requests a second")
    parser.add_argument(
        "--then-long", type=float, metavar="RATE", help="then turn to long prompts, at this rate"
    )
    parser.add_argument("--state-dir", type=Path, help="keep the state here, for `setpoint report`")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        folder = args.state_dir or Path(scratch)
        manifest = write_manifest(
            Path(scratch) / "chat.yaml", model=REAL_MODEL, slo=SLO, engine=STARTS[args.start]
        )
        with running("up", manifest, "--state-dir", folder, echo=True) as up:
            phases = asyncio.run(measure(up.url, lambda: Store(folder).load("chat").status.tuning, args))
        restarts = sum(log.read_text().count("Serving on") for log in folder.glob("chat/engine-*.log")) - 1

    print(f"{hardware.describe()}; {REAL_MODEL}; the engine restarted {restarts} times")
    passed = not restarts and phases["chat"][0] <= MOST_SECONDS
    for name, (seconds, requests, samples, tuning) in phases.items():
        lost, latest = summarise(samples).failed, summarise(samples[-40:]).percentiles
        print(f"{name}: settled after {seconds:.0f} s and {requests} requests, with {lost} lost")
        print(f"  {tuning.trials_run} trials so far; {tuning.knobs}")
        print(f"  headroom {tuning.forecast.headroom}; {tuning.message}")
        print("  p95 of the last 40:", ", ".join(f"{target} {latest[target]['p95']} s" for target in SLO))
        passed &= (name != "chat" or not lost) and requests <= MOST_REQUESTS
    sys.exit(not passed)


if __name__ == "__main__":
    main()
