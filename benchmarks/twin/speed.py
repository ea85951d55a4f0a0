"""How long 200 settings take to search on a window of 1,000 requests, and in how much memory."""

import argparse
import os
import resource
import sys
import time
from pathlib import Path

from benchmarks.twin.scenarios import SCENARIOS
from setpoint_tuner.profiles import load_profile
from setpoint_tuner.traces import read_trace
from setpoint_tuner.twin.capacity import capacity
from setpoint_tuner.twin.replay import Replayer
from setpoint_tuner.twin.search import Problem, search
from setpoint_tuner.workload import Workload


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("traces", type=Path, help="the folder that holds the two traces")
    traces, passed = parser.parse_args().traces, True
    os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
    for scenario in SCENARIOS[:2]:
        requests = read_trace(traces / scenario.traffic).within(scenario.config.max_model_len).requests
        policy, searched, start = scenario.policy, [], time.perf_counter()
        replayer = Replayer(
            scenario.config, load_profile(scenario.profile).cost, Workload(requests).excerpt(1000)
        )
        problem = Problem(replayer, scenario.config, policy, policy.start)
        present = capacity(replayer, policy.start, policy.slo)
        search(
            problem,
            policy.slo,
            present,
            settings=200,
            seed=0,
            on_setting=lambda seen=searched: seen.append(1),
        )
        seconds, megabytes = (
            time.perf_counter() - start,
            resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024,
        )
        print(
            f"{scenario.name}: {len(searched)} settings in {seconds:.1f} s of 60, {megabytes:.0f} MB of 500"
        )
        passed &= len(searched) >= 200 and seconds <= 60 and megabytes < 500
    sys.exit(not passed)


if __name__ == "__main__":
    main()
