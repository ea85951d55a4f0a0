"""A probe against an outside sweep in alternating runs, and what a user waits who comes in mid-probe."""

import argparse
import random
import statistics
import sys
import time

from benchmarks.tuning.demo import USUAL_PROMPT, mix_around
from benchmarks.tuning.rig import as_slo, deployed, lone_client, probe, serve_users, sweep
from testkit import hardware
from testkit.engines.serving import Http
from testkit.engines.vllm import vllm_spec
from testkit.processes import REAL_MODEL
from testkit.traffic import say

MIX = mix_around(USUAL_PROMPT)
SLO, INTERRUPTIONS = as_slo(3, 0.3), 6
MOST_ERROR, GRACE_SECONDS = 0.15, 0.1
PROMPT_SHARE = 0.5  # of the engine's time, which sets the users' rate


def first_token(where, rng):
    began, prompt = time.monotonic(), rng.choices(range(10, 250), k=USUAL_PROMPT)
    assert Http(where.url).complete(prompt=prompt, max_tokens=1).status == 200
    return time.monotonic() - began


def interrupted(where, rng):
    """What a user waited beyond the usual, and the probe's step that was running."""
    usual = statistics.median(first_token(where, rng) for _ in range(5))
    probing = where.start("probe")
    while "Measuring" not in (line := probing.stderr.readline()):
        assert line, "the probe didn't start"
    time.sleep(rng.uniform(1, 4))
    waited = first_token(where, rng)
    assert "needed the replica" in probing.communicate()[1]
    engine, steps, cursor = Http(*where.engine_urls()), [], 0
    while (
        page := engine.call("GET", f"/admin/records?probe=1&steps={cursor}", token=where.admin_token).json
    )["steps"]:
        steps, cursor = page["steps"], page["step_cursor"]
    return waited - usual, steps[-1]["seconds"]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runtime", choices=["setpoint", "vllm"], default="setpoint")
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--probe-minutes", type=float, default=2)
    parser.add_argument("--sweep-minutes", type=float, default=4)
    parser.add_argument("--requests", type=int, default=300, help="of users, for the probes to copy")
    parser.add_argument("--seed", type=int, default=1)
    args = parser.parse_args()
    spec = vllm_spec(REAL_MODEL) if args.runtime == "vllm" else {"model": REAL_MODEL}

    with deployed(spec | {"slo": SLO, "tuning": {"mode": "Disabled"}}) as where:
        rate = PROMPT_SHARE / lone_client(*where.engine_urls(), USUAL_PROMPT)[0]
        serve_users(where, MIX, rate, args.seed, lambda samples: len(samples) >= args.requests)
        pairs, rng = [], random.Random(args.seed)
        for index in range(args.rounds):
            (probed,) = probe(where, args.probe_minutes).results
            pairs.append((probed, sweep(where, MIX, SLO, args.sweep_minutes, 1000 * args.seed + index, rate)))
            say("; ".join(map(str, pairs[-1])))
        delays = [interrupted(where, rng) for _ in range(INTERRUPTIONS)]

    print(f"\n{hardware.describe()}; {REAL_MODEL}; runtime {args.runtime}; p95 {SLO}")
    errors = [probed.capacity / swept.capacity - 1 for probed, swept in pairs]
    for (probed, swept), error in zip(pairs, errors, strict=True):
        print(f"Probe {probed.capacity_in_words}, sweep {swept.capacity_in_words} tokens/s: {error:+.1%}")
    for delay, step in delays:
        print(
            f"In mid-probe a first token took {1000 * delay:+.0f} ms, behind a step of {1000 * step:.0f} ms."
        )
    sys.exit(
        any(abs(each) > MOST_ERROR for each in errors) or any(d > step + GRACE_SECONDS for d, step in delays)
    )


if __name__ == "__main__":
    main()
