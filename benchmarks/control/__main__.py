"""The whole system on a virtual clock, from a scenario file. All its figures are simulated.

With several scenarios, --json prints a line for each.
"""

import argparse
import json
import sys
from pathlib import Path

import yaml

from setpoint_operator.manifest import ManifestError
from testkit.scenarios.control import ControlScenario
from testkit.scenarios.run import Run, run


def as_json(result: Run) -> dict[str, object]:
    return {
        "simulated": True,
        "requests": len(result.served),
        "missed": result.missed(),
        "lost": result.lost,
        "lastFirstToken": result.last_first_token,
        "replicaHours": result.replica_hours,
        "replicas": result.replicas,
        "status": result.status.as_json(),
    }


def describe(result: Run) -> str:
    status, first_token = result.status, result.last_first_token
    lines = [
        f"{len(result.served)} requests: {result.missed():.1%} missed, and {result.lost:.1%} were lost",
        f"p95 first token at the end: {'none came' if first_token is None else f'{first_token:.3g} s'}",
        f"{result.replica_hours:.2f} replica-hours: "
        + ", ".join(f"{n} at {at} s" for at, n in result.replicas),
        *(f"Trial {each.number} {each.result}: {each.knobs}: {each.reason}" for each in result.trials),
        *(f"Canary {each.result}: {each.reason}" for each in status.rollout.history),
        *(
            f"{each.type}: {each.reason}. {each.message}"
            for each in map(status.condition, ("SLOMet", "Tuning"))
        ),
    ]
    if status.autoscaling:
        lines.append(f"Scaling: {status.autoscaling.reason}")
    return "\n  ".join(lines)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.control", description=__doc__)
    parser.add_argument("scenarios", nargs="+", type=Path, metavar="SCENARIO")
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--json", action="store_true")
    args = parser.parse_args()

    scenarios = {}
    for path in args.scenarios:
        try:
            scenarios[path] = ControlScenario.read(path)
        except (OSError, ValueError, ManifestError, yaml.YAMLError) as error:
            sys.exit(f"{path}: {error}")
    for path, scenario in scenarios.items():
        result = run(scenario, args.seed)
        print(json.dumps(as_json(result)) if args.json else f"{path.stem}: {describe(result)}", flush=True)


if __name__ == "__main__":
    main()
