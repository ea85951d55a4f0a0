"""What tuning is worth on a real engine, from its defaults: the gain in capacity that a probe measures.

Half of the prompts are short and half are longer. Both targets are multiples of what a lone client gets, so
that they mean the same on any machine. The one between tokens is shorter than the wait behind a long prompt.
"""

import argparse
import sys
import time

from benchmarks.tuning.rig import as_slo, deployed, lone_client, probe, serve_users
from setpoint_tuner.load.run import summarise
from setpoint_tuner.mixes import SyntheticMix, between, one_of
from setpoint_tuner.probing.state import PROMOTED, SPEC
from setpoint_tuner.state import Phase, Result
from testkit import hardware
from testkit.engines.vllm import vllm_spec
from testkit.processes import REAL_MODEL
from testkit.traffic import say

MIX, LONG_PROMPT = SyntheticMix(one_of((0.5, between(8, 24)), (0.5, between(80, 140))), between(6, 18)), 110
# In times the first token of a lone long prompt.
FIRST_TOKEN_TIMES, GAP_TIMES, PAUSE_TIMES = 20, 0.6, 2
TUNING_SECONDS = 90  # after which one promotion will do
LONGEST_TUNING_SECONDS = 600


def tune(where, rate, seed):
    began = time.monotonic()

    def is_done(_):
        tuning, seconds = where.status().tuning, time.monotonic() - began
        is_promoted = any(each.result is Result.PROMOTED for each in tuning.trials)
        can_stop = tuning.phase is Phase.SETTLED or (seconds > TUNING_SECONDS and not tuning.trial)
        return (is_promoted and can_stop) or seconds > LONGEST_TUNING_SECONDS

    served = summarise(serve_users(where, MIX, rate, seed, is_done))
    say(f"Tuned for {served.seconds:.0f} s. Of {served.requests} requests, {served.failed} failed.")


def measure(runtime, seed, minutes):
    spec = vllm_spec(REAL_MODEL) if runtime == "vllm" else {"model": REAL_MODEL}
    with deployed(spec) as where:
        first_token, _ = lone_client(*where.engine_urls(), LONG_PROMPT)
        slo = as_slo(FIRST_TOKEN_TIMES * first_token, GAP_TIMES * first_token)
        where.apply(spec | {"slo": slo})
        say(f"Tuning at {(rate := 1 / (PAUSE_TIMES * first_token)):.1f} requests a second, for p95 {slo}.")
        tune(where, rate, seed)
        measurement = probe(where, minutes)
    defaults, tuned = measurement.named(SPEC), measurement.named(PROMOTED)
    line = f"seed {seed}, p95 {slo}: {defaults}; {tuned or 'nothing was promoted'}"
    say(
        line := line
        + (f", at {tuned.knobs}. Predicted: {defaults.predicted}, {tuned.predicted}" if tuned else "")
    )
    return line, bool(tuned and tuned.gain and tuned.gain.low > 1)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runtime", choices=["setpoint", "vllm"], default="setpoint")
    parser.add_argument("--seeds", type=int, nargs="+", default=[1, 2, 3])
    parser.add_argument("--minutes", type=float, default=5, help="of the probe, for each setting")
    args = parser.parse_args()
    lines, gains = zip(*(measure(args.runtime, seed, args.minutes) for seed in args.seeds), strict=True)
    print(f"\n{hardware.describe()}; {REAL_MODEL}; runtime {args.runtime}", *lines, sep="\n")
    sys.exit(not all(gains))


if __name__ == "__main__":
    main()
