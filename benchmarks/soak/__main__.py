"""Runs a tuned deployment on each back end through seeded faults, under load, and judges what happened."""

import argparse
import os
import random
import shutil
import signal
import sys
import tempfile
import threading
import time
import traceback
from collections import Counter, defaultdict
from contextlib import suppress
from pathlib import Path

import psutil

from benchmarks.soak import faults, judge, sites
from benchmarks.soak.history import Fault, History
from benchmarks.soak.load import Load
from benchmarks.soak.rig import INTERRUPTED, Rig
from benchmarks.soak.watch import Watch
from testkit.processes import wait_for

_MOST_SHOWN = 20
_MEASURES_SHOWN = (*judge.ALLOWANCES, "cache_mebibytes")  # which has no allowance: its mapping can't grow


def soak(opening, model, plan, flags, history):
    with opening as site, Load(history.requests, flags.seed).running() as load:
        watch = Watch(site, history)
        rig = Rig(site, sites.first_spec(model), load, watch, history)
        try:
            site.apply(rig.spec, rig.weight)
            with watch.running():
                strike(rig, plan, flags)
            site.stop()
            with suppress(TimeoutError):
                wait_for(lambda: not any(map(sites.is_alive, watch.processes)), "the last processes")
            history.left_behind = [
                " ".join(each.cmdline()) for each in filter(sites.is_alive, watch.processes)
            ]
        finally:
            load.is_paused = True
            with suppress(TimeoutError):  # or a soak that gives up would blame its last requests too
                wait_for(lambda: not load.open, "requests to end", seconds=20)
            for process in watch.processes:
                with suppress(psutil.NoSuchProcess):
                    process.kill()


def strike(rig, plan, flags):
    began = time.monotonic()
    rig.recover()
    rig.load.is_paused = False
    rig.tune()
    rig.rest()
    say(f"{rig.site.name}: tuned, and ready for faults")
    for number, (second, kind) in enumerate(plan):
        rig.pause(began + second - time.monotonic())
        if kind in faults.ENDS_PROCESSES:  # or what they have leaked would go with them
            rig.rest()
        rig.history.faults.append(fault := Fault(kind.__name__, time.monotonic(), float("inf")))
        kind(rig, fault, random.Random(f"{flags.seed} {rig.site.name} {number}"))
        rig.recover()
        fault.end = time.monotonic()
        say(f"{rig.site.name}: {fault.kind} at {fault.start:.1f}, over in {fault.end - fault.start:.0f} s")
    rig.pause(began + 60 * flags.minutes - time.monotonic())
    rig.rest()
    rig.load.is_paused = True
    rig.until(lambda: not rig.load.open, "requests to end")


def soak_in_a_thread(*arguments):
    def run():
        try:
            soak(*arguments)
        except Exception:
            arguments[-1].stuck = traceback.format_exc()

    thread = threading.Thread(target=run)
    thread.start()
    return thread


def report(name, history):
    def tally(items):
        return ", ".join(f"{count} {item}" for item, count in Counter(items).most_common())

    say(f"\n{name}: {len(history.faults)} faults: {tally(each.kind for each in history.faults)}")
    say(f"  {len(history.requests)} requests: {tally(each.ending for each in history.requests)}")
    say(f"  trials: {tally(each['result'] for each in judge.trials(history))}")
    say(f"  canaries: {tally(history.canaries)}")
    say(f"  probes: {tally(history.probes)}")
    say(f"  leases that ran out while the operator was frozen: {len(judge.expired_leases(history))}")
    most = defaultdict(Counter)
    for levels in history.levels:
        for role, measure, amount in judge.growth(history.levels[0], levels, _MEASURES_SHOWN):
            most[role][measure] = max(most[role][measure], amount)
    for role, amounts in most.items():
        shown = ", ".join(f"{amount:+.3g} {measure}" for measure, amount in amounts.items())
        say(f"  {role}, at most over {len(history.levels)} rests: {shown}")
    found = judge.violations(history)
    for violation in found[:_MOST_SHOWN] + found[_MOST_SHOWN:][-1:]:
        say(f"  VIOLATION: {violation}")
    return len(found)


def say(line):
    print(line, flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--minutes", type=float, default=30, help="over which the faults are spread")
    parser.add_argument(
        "--faults", type=int, default=52, help=f"the first {len(faults.KINDS)} are one of each kind"
    )
    parser.add_argument("--no-mount", action="store_true", help="mount no tmpfs, even if we may")
    parser.add_argument(
        "--quick-twin", action="store_true", help="searches and reviews answer at once, whatever was measured"
    )
    flags = parser.parse_args()

    folder = Path(tempfile.mkdtemp(prefix="setpoint-soak-"))
    for name in ("local", "cluster", "tasks"):
        (folder / name).mkdir()
    path = [str(Path(__file__).with_name("probe")), *filter(None, [os.environ.get("PYTHONPATH")])]
    os.environ |= {"PYTHONPATH": os.pathsep.join(path), "SOAK_TASKS": str(folder / "tasks")}
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    os.environ["SOAK_QUICK_TWIN"] = "1" * flags.quick_twin
    model = sites.write_model(folder)
    say(f"Seed {flags.seed}. Logs are in {folder}, and are kept if it fails.")

    openings = {
        "local": sites.local(folder / "local", may_mount=not flags.no_mount),
        "cluster": sites.kube(folder / "cluster"),
    }
    plans, histories = (
        faults.plan(flags.seed, flags.faults, 60 * flags.minutes),
        {name: History() for name in openings},
    )
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: INTERRUPTED.set())
    began = time.monotonic()
    for thread in [
        soak_in_a_thread(openings[name], model, plans[name], flags, histories[name]) for name in openings
    ]:
        thread.join()
    seconds, cpu = time.monotonic() - began, sum(os.times()[:4])

    found = sum(report(name, history) for name, history in histories.items())
    say(f"\n{found} violations in {seconds / 60:.1f} minutes, on {cpu / seconds:.2f} cores.")
    if not found:
        shutil.rmtree(folder)
    sys.exit(bool(found))


if __name__ == "__main__":
    main()
