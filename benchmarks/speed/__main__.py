"""The engine's speed targets. Rows are saved after every round, and the table has all that are saved.

Figures are medians, with the range of the rounds. A ratio says how many times better ours is.
"""

import argparse
import json
import sys
from dataclasses import asdict
from fnmatch import fnmatch
from pathlib import Path

from benchmarks.speed import engines, host_time, other_peers, speculation
from benchmarks.speed.rounds import take_rounds
from benchmarks.speed.table import HEADING, Result, Setup
from setpoint_engine.model.memory.host import read_host_limits
from testkit import hardware
from testkit.processes import REAL_MODEL, ROOT

ROW_MAKERS = [engines.rows, speculation.rows, host_time.rows, other_peers.rows]


def parse_arguments():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.speed", description=__doc__)
    add = parser.add_argument
    add("rows", nargs="*", default=["*"], help="names of rows or of groups, or patterns such as 'int8-*'")
    add("--list", action="store_true", help="name the rows, and run none")
    add("--show", action="store_true", help="print the saved table, and run no row")
    add("--scale", type=float, default=0.2, help="multiplies the number of requests")
    add("--rounds", type=int, default=3)
    add("--threads", type=int, default=read_host_limits().threads)
    add("--model", default="HuggingFaceTB/SmolLM2-1.7B-Instruct")
    add("--small-model", default=REAL_MODEL)
    add("--vllm-flags", default="", help="by default it is compiled; try --vllm-flags=--enforce-eager")
    add("--results", type=Path, default=ROOT / "build/speed.json")
    args = parser.parse_args()
    if args.rounds < 1 or args.scale <= 0:
        parser.error("--rounds and --scale must be above 0")
    return args


def choose(rows, patterns):
    def matches(row, pattern):
        return fnmatch(row.name, pattern) or row.group == pattern

    if unknown := [pattern for pattern in patterns if not any(matches(row, pattern) for row in rows)]:
        sys.exit(f"no row matches {', '.join(unknown)}; --list names them")
    return [row for row in rows if any(matches(row, pattern) for pattern in patterns)]


def measure(rows, setup, rounds, saved, path):
    conditions = f"{hardware.describe(setup.threads)}, scale {setup.scale:g}"
    path.parent.mkdir(parents=True, exist_ok=True)
    for group in dict.fromkeys(row.group for row in rows):
        together = [row for row in rows if row.group == group]
        for readings in take_rounds(together, rounds):
            for row in together:
                saved[row.name] = {"conditions": conditions, "result": asdict(row.result(readings))}
            path.write_text(json.dumps(saved, indent=1))


def main():
    args = parse_arguments()
    setup = Setup(args.model, args.small_model, args.scale, args.threads, args.vllm_flags)
    rows = [row for make in ROW_MAKERS for row in make(setup)]
    chosen = choose(rows, args.rows)
    if args.list:
        print(
            *(f"{row.name} (group {row.group}): {row.work}, against {row.against}" for row in chosen),
            sep="\n",
        )
        return
    saved = json.loads(args.results.read_text()) if args.results.exists() else {}
    if not args.show:
        measure(chosen, setup, args.rounds, saved, args.results)
    results = {row.name: Result(**saved[row.name]["result"]) for row in rows if row.name in saved}
    print(*sorted({saved[name]["conditions"] for name in results}), sep="\n")
    print(HEADING, *(result.line(name) for name, result in results.items()), sep="\n")
    sys.exit(not all(row.name in results and results[row.name].is_met for row in chosen))


if __name__ == "__main__":
    main()
