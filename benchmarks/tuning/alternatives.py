"""A probe ranks bfloat16, int8 and int4. Then each is rolled out from its patch, and swept from outside."""

import argparse
import shutil
import sys

import psutil
import yaml

from benchmarks.tuning.rig import as_slo, deployed, lone_client, probe, serve_users, sweep
from setpoint_tuner.mixes import SyntheticMix, between
from setpoint_tuner.probing.state import SPEC
from testkit import hardware
from testkit.processes import ROOT, wait_for
from testkit.traffic import say

MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
MIX, USUAL_PROMPT = SyntheticMix(between(8, 32), between(16, 48)), 20
FIRST_TOKEN_SECONDS, GAP_TIMES = 3, 2.5  # that of a lone stream, in bfloat16
USERS_REQUESTS = 100
ALTERNATIVES = [{"name": name, "engine": {"quantization": name}} for name in ("int8", "int4")]


def roll_out(where, name):
    """As a user would, from the manifest that `setpoint save` wrote."""
    before, manifest = where.engine_processes(), where.manifest.with_name(f"{name}.yaml")
    where.apply(yaml.safe_load(manifest.read_text())["spec"])
    where.wait_until_ready()
    (engine,) = wait_for(
        lambda: not before & (now := where.engine_processes()) and now, "the old engine to go"
    )
    assert name in " ".join(psutil.Process(engine).cmdline())


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=float, default=5, help="of each probe and sweep")
    parser.add_argument("--seed", type=int, default=1)
    args, report = parser.parse_args(), ROOT / "build/alternatives.html"
    report.parent.mkdir(exist_ok=True)

    spec = {"model": MODEL, "tuning": {"mode": "Recommend", "alternatives": ALTERNATIVES}}
    with deployed(spec) as where:
        _, gap = lone_client(*where.engine_urls(), USUAL_PROMPT)
        where.apply(spec | {"slo": (slo := as_slo(FIRST_TOKEN_SECONDS, GAP_TIMES * gap))})
        rate = 0.05 / gap
        serve_users(where, MIX, rate, args.seed, lambda sent: len(sent) >= USERS_REQUESTS)
        measurement = probe(where, args.minutes)
        print(where.run("status").stdout)
        where.run("report", "--output", report).check_returncode()
        for each in ALTERNATIVES:
            manifest = shutil.copy(where.manifest, where.manifest.with_name(f"{each['name']}.yaml"))
            where.run("save", manifest, "--alternative", each["name"]).check_returncode()
        swept = {}
        for name in (SPEC, *(each["name"] for each in ALTERNATIVES)):
            if name != SPEC:
                roll_out(where, name)
            swept[name] = sweep(where, MIX, slo, args.minutes, 1000 * args.seed, 2 * rate)
            say(f"{name}: {swept[name]}")

    print(f"\n{hardware.describe()}; {MODEL}; p95 {slo}. The cheapest is {measurement.cheapest}.")
    for each in measurement.results:
        outside = swept[each.name].capacity_in_words
        print(f"{each.name}: probe {each.capacity_in_words}, sweep {outside} tokens/s")
    ranked = [swept[each.name].capacity for each in measurement.results]
    sys.exit(ranked != sorted(ranked, reverse=True))


if __name__ == "__main__":
    main()
