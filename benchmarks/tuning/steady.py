"""Does tuning harm a real engine that shares its cores, on traffic that its defaults serve well?

`setpoint up` runs in Apply from a cold start, under random arrivals of chats with a tenth of long prompts.
Then tuning is turned off, to show that the defaults do serve that load. A client times every request.
"""

import argparse
import asyncio
import math
import sys
import tempfile
import time
from pathlib import Path

from setpoint_operator.spec import SloSpec
from setpoint_tuner.load.run import summarise
from setpoint_tuner.mixes import SyntheticMix, between, one_of
from testkit import hardware
from testkit.engines.vllm import vllm_spec
from testkit.processes import REAL_MODEL
from testkit.scenarios.audit import contradictions
from testkit.sites import site
from testkit.traffic import describe, is_within, sending

MIX = SyntheticMix(one_of((0.9, between(16, 96)), (0.1, between(500, 1000))), between(16, 64))
SLO = {"timeToFirstToken": "12s", "interTokenLatency": "200ms"}
PART_SECONDS = 300


async def serve(where, rate, seconds, seed):
    """The samples, and the status at each second."""
    statuses, end = [], time.monotonic() + seconds
    async with sending(where.url, MIX, rate, seed) as samples:
        while time.monotonic() < end:
            await asyncio.sleep(1)
            statuses.append(where.status())
    return samples, statuses


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runtime", choices=["setpoint", "vllm"], default="setpoint")
    parser.add_argument("--rate", type=float, default=1.2, help="requests a second")
    parser.add_argument("--minutes", type=float, default=20)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    spec = (vllm_spec(REAL_MODEL) if args.runtime == "vllm" else {"model": REAL_MODEL}) | {"slo": SLO}
    slo = SloSpec.model_validate(SLO).as_slo()

    with tempfile.TemporaryDirectory() as folder, site("local", Path(folder), echo=True) as where:
        where.apply(spec | {"tuning": {"mode": "Apply"}})
        where.wait_until_ready()
        tuned, statuses = asyncio.run(serve(where, args.rate, 60 * args.minutes, args.seed))
        where.apply(spec | {"tuning": {"mode": "Disabled"}})
        where.wait_until_ready()
        defaults, _ = asyncio.run(serve(where, args.rate, PART_SECONDS, args.seed))

    parts, last = {}, math.ceil(60 * args.minutes / PART_SECONDS) - 1  # stragglers join the last part
    for each in tuned:
        parts.setdefault(min(last, int((each.sent - tuned[0].sent) // PART_SECONDS)), []).append(each)
    load, lost = summarise(tuned).tokens_per_second, summarise(tuned).failed
    forecasts = [each.tuning.forecast for each in statuses if each.tuning.forecast]
    capacities = [each.capacity for each in forecasts if each.capacity is not None]
    missed = sum(each.condition("SLOMet").status == "False" for each in statuses)
    contradicted = sum(bool(contradictions(each)) for each in statuses)

    print(f"\n{hardware.describe()}; {REAL_MODEL}; runtime {args.runtime}; {args.rate} requests/s; p95 {SLO}")
    print(f"The defaults: {describe(defaults, slo)}\nUnder Apply:  {describe(tuned, slo)}")
    for index, part in parts.items():
        print(f"  from minute {index * PART_SECONDS // 60:2}: {describe(part, slo)}")
    print(f"Trials: {[str(each.result) for each in statuses[-1].tuning.trials]}. {statuses[-1].tuning.knobs}")
    print(
        f"Of {len(statuses)} readings of status, {missed} said missed and {contradicted} contradicted itself."
    )
    print(
        f"{len(capacities)} gave a capacity, the least {min(capacities, default=None)}, for a load of {load}."
    )
    if not is_within(defaults, slo):
        sys.exit("The defaults don't serve this load within the SLO, so it shows nothing. Lower --rate.")
    is_kept = all(is_within(part, slo) for part in parts.values()) and not lost
    sys.exit(not is_kept or bool(contradicted) or min(capacities, default=load) < load)


if __name__ == "__main__":
    main()
