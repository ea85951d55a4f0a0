"""`make demo`: default knobs miss an SLO, the tuner finds knobs that meet it, and a client confirms that.

The traffic is short chats, and some longer prompts. Their lengths, the rate and both targets are set from
what clients get at the start, so that they mean the same on any machine.
"""

import argparse
import asyncio
import shutil
import subprocess
import sys
import time
from pathlib import Path

import numpy as np

from setpoint_operator.spec import SloSpec
from setpoint_tuner.load.client import Client
from setpoint_tuner.load.run import open_session, send_all
from setpoint_tuner.mixes import SyntheticMix, between, one_of
from setpoint_tuner.state import Phase, Result
from setpoint_tuner.workload import Arrival, Workload
from testkit import hardware
from testkit.processes import REAL_MODEL, ROOT, SETPOINT
from testkit.sites import site
from testkit.traffic import describe, is_within, say, sending

USUAL_PROMPT = 160
PROMPT_STEPS = 5  # how many decode steps a usual prompt takes as long as, which sets the lengths
# Each arrival stretches a gap, and p95 shows that only if well over 5% are. Steps are longer under load.
ARRIVALS_IN_A_LONE_STEP = 0.06
FIRST_TOKEN_TIMES = 40  # that of a lone usual prompt
GAP_TIMES, GAP_PERCENTILE = 0.55, 97  # of the gaps under load, where a prompt holds the other requests up
SAMPLING_SECONDS, CONFIRMING_SECONDS, LONGEST_SECONDS = 20, 60, 290


def mix_around(usual_prompt):
    short, long = (
        between(*(max(1, round(usual_prompt * end / USUAL_PROMPT)) for end in ends))
        for ends in ((100, 220), (300, 500))
    )
    return SyntheticMix(one_of((0.9, short), (0.1, long)), between(8, 32))


async def lone_times(where, prompt):
    """A lone request's first token, and its gap between tokens."""
    async with open_session(None, patience=120) as session:
        # Past the gateway, so that it is no part of the traffic.
        client = Client(session, *where.engine_urls())
        lone = await send_all(client, Workload([Arrival(0, prompt, 4)] * 30, clients=1))
    times = [(each.stamps[0] - each.sent, np.diff(each.stamps).mean()) for each in lone]
    # Other work only ever slows a machine, so the quicker requests show its own speed.
    return np.percentile(times, 25, axis=0)


def targets_for(first_token, samples):
    gap = np.percentile(np.concatenate([np.diff(each.stamps) for each in samples]), GAP_PERCENTILE)
    limits = {"timeToFirstToken": FIRST_TOKEN_TIMES * first_token, "interTokenLatency": GAP_TIMES * gap}
    return {name: f"{1000 * limit:.0f}ms" for name, limit in limits.items()}


async def watch(where, seed, deadline):
    """The targets, the requests that ended before the first trial, and those sent once it had settled."""

    async def until(is_so, spare_seconds):
        while not is_so(where.status()) and time.monotonic() < deadline - spare_seconds:  # noqa: ASYNC110
            await asyncio.sleep(0.5)
        return time.monotonic()

    def has_settled(status):
        is_promoted = any(each.result is Result.PROMOTED for each in status.tuning.trials)
        return is_promoted and status.tuning.phase is Phase.SETTLED

    first_token, gap = await lone_times(where, USUAL_PROMPT)
    prompt = round(USUAL_PROMPT * PROMPT_STEPS * gap / first_token)
    first_token, gap = await lone_times(where, prompt)
    rate = ARRIVALS_IN_A_LONE_STEP / gap
    say(f"Sending {rate:.1f} requests a second to the default knobs, with prompts of about {prompt} tokens.")
    async with sending(where.url, mix_around(prompt), rate, seed) as samples:
        await asyncio.sleep(SAMPLING_SECONDS)
        say(f"Setting p95 targets of {(targets := targets_for(first_token, samples))}.")
        await asyncio.to_thread(where.apply, {"model": REAL_MODEL, "slo": targets})
        first_trial = await until(lambda status: status.tuning.trials_run, CONFIRMING_SECONDS)
        settled = await until(has_settled, CONFIRMING_SECONDS + 10)
        say(f"A client now measures for {CONFIRMING_SECONDS} s, under the same traffic.")
        await asyncio.sleep(CONFIRMING_SECONDS)
        await until(lambda status: status.condition("SLOMet").status == "True", 10)  # for the report's sake
    before = [each for each in samples if each.ended < first_trial]
    return targets, before, [each for each in samples if settled <= each.sent < settled + CONFIRMING_SECONDS]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    seed, folder = parser.parse_args().seed, ROOT / "build/demo"
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    report, began = Path(folder, "report.html"), time.monotonic()

    with site("local", folder, echo=True) as where:
        where.apply({"model": REAL_MODEL})
        where.wait_until_ready()
        deadline, engines = time.monotonic() + LONGEST_SECONDS - 10, where.engine_processes()
        targets, before, after = asyncio.run(watch(where, seed, deadline))
        restarts = len(engines - where.engine_processes())
        print()
        for command in (["status"], ["report", "--output", report]):
            subprocess.run([*SETPOINT, *command, "--state-dir", folder], check=True)

    slo = SloSpec.model_validate(targets).as_slo()
    print(f"\nAs a client measured, on {hardware.describe()}:")
    for name, samples in (("Default knobs", before), ("Tuned knobs", after)):
        print(f"  {name:14} {'met   ' if is_within(samples, slo) else 'missed'}  {describe(samples, slo)}")
    print(f"The engine restarted {restarts} times, and it all took {time.monotonic() - began:.0f} s.")
    print(f"The report is {report}.")
    if is_within(before, slo):
        sys.exit("The default knobs met the SLO, so this run had no miss to mend.")
    if not is_within(after, slo):
        sys.exit("The SLO was still missed at the end. Other work on the machine can cause that.")
    if restarts:
        sys.exit("Tuning must not restart the engine.")


if __name__ == "__main__":
    main()
