"""Each scenario with tuning on and off, on the same requests, beside a schedule that knows the future.

Tuning does harm where it misses more than the spec's knobs by over two standard errors, which come from the
differences in each five minutes. Autoscaling is judged with tuning off, so that both have the same replicas.
"""

import argparse
import json
import math
import statistics
import sys
from pathlib import Path

import numpy as np

from benchmarks.control.oracle import Oracle
from testkit.scenarios.audit import contradictions
from testkit.scenarios.control import ControlScenario
from testkit.scenarios.run import Run, run

_BLOCK_SECONDS, ERRORS, _MOST_HOURS = 300, 2, 1.15


def measure(path: Path, seed: int) -> dict[str, object]:
    scenario = ControlScenario.read(path)
    fixed, tuned = (
        run(scenario.with_spec({"tuning": {"mode": mode}}), seed) for mode in ("Disabled", "Apply")
    )
    return {
        "scenario": path.stem,
        "allowance": scenario.policy.slo.allowance,
        "mostReplicas": max(count for _, count in fixed.replicas),
        "oracleHours": Oracle(scenario).replica_hours(),
        "fixedAtWorstTarget": fixed.missed_at_worst_target,
        "fixed": {"missed": fixed.missed(), "replicaHours": fixed.replica_hours},
        "tuned": {"missed": tuned.missed(), "replicaHours": tuned.replica_hours},
        "standardError": standard_error(tuned, fixed),
        "contradictions": sum(
            len(contradictions(status)) for each in (fixed, tuned) for _, status in each.statuses
        ),
    }


def standard_error(one: Run, other: Run) -> float:
    """Of the difference between the shares that they missed."""
    differences = _missed_by_block(one) - _missed_by_block(other)
    return float(differences.std(ddof=1) * math.sqrt(len(differences))) / len(other.served)


def _missed_by_block(result: Run) -> np.ndarray:
    arrivals, missed = np.transpose([(each.arrival, each.missed) for each in result.served])
    blocks = max(2, round(result.seconds / _BLOCK_SECONDS))
    return np.histogram(arrivals, blocks, (0, result.seconds), weights=missed)[0]


def _is_harmed(result: dict) -> bool:
    return result["tuned"]["missed"] - result["fixed"]["missed"] > ERRORS * result["standardError"]


def describe(result: dict) -> str:
    oracle = result["oracleHours"]
    arms = (
        f"{name} missed {result[name]['missed']:.1%} on "
        + (f"{result[name]['replicaHours'] / oracle:.2f} times the oracle's hours" if oracle else "any fleet")
        for name in ("fixed", "tuned")
    )
    harm = " (HARM)" * _is_harmed(result)
    return f"{result['scenario']}, up to {result['mostReplicas']}: {'; '.join(arms)}{harm}"


def summarise(results: list[dict]) -> tuple[str, bool]:
    feasible = [each for each in results if each["oracleHours"]]
    ratios = [each["fixed"]["replicaHours"] / each["oracleHours"] for each in feasible]
    met = [each["fixedAtWorstTarget"] <= each["allowance"] for each in feasible]
    met_together = sum(each["fixed"]["missed"] <= each["allowance"] for each in feasible)
    both = sum(is_met and ratio <= _MOST_HOURS for is_met, ratio in zip(met, ratios, strict=True))
    harmed, contradicted = sum(map(_is_harmed, results)), sum(each["contradictions"] for each in results)
    missed, hours = (
        {name: statistics.fmean(each[name][figure] for each in results) for name in ("fixed", "tuned")}
        for figure in ("missed", "replicaHours")
    )
    lines = [
        f"Simulated. Tuning missed more than the spec's knobs, beyond chance, in {harmed} of {len(results)}.",
        f"On average it missed {missed['tuned']:.1%} against {missed['fixed']:.1%}, "
        f"on {hours['tuned'] / hours['fixed']:.2f} times the replica-hours.",
        f"Of {len(feasible)} whose SLO can be met, autoscaling met {sum(met)}, "
        f"and {both} within {_MOST_HOURS} times the oracle's hours.",
        f"With one allowance for all the targets together, it met {met_together}.",
        f"It took {statistics.fmean(ratios or [0]):.2f} times those on average, "
        f"and at most {max(ratios or [0]):.2f}.",
        f"Status contradicted itself {contradicted} times.",
    ]
    return "\n".join(lines), not (harmed or contradicted) and both == len(feasible)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.control.compare", description=__doc__)
    parser.add_argument("scenarios", nargs="+", type=Path, metavar="SCENARIO")
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--json", action="store_true", help="a line for each scenario")
    args = parser.parse_args()
    results = []
    for path in args.scenarios:
        results.append(measure(path, args.seed))
        print(json.dumps(results[-1]) if args.json else describe(results[-1]), flush=True)
    summary, is_passed = summarise(results)
    print(summary, file=sys.stderr if args.json else sys.stdout)
    sys.exit(not is_passed)


if __name__ == "__main__":
    main()
