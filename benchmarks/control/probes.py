"""Are probes right, and harmless? `python -m benchmarks.control.probes --seeds 1 2 3`. All is simulated.

Each seed draws traffic, targets and a stand-in, as for the tuner's scenarios. The load is light, so that a
replica can be spared, or the deployment may add a pod. Soon after the first probe starts, a burst takes all
the replicas. The run ends at the first measurement after that, and is repeated on the same requests with
no probes. The true capacity is the stand-in's own, on 96,000 other requests of the same kind.
"""

import argparse
import math
import random
import statistics
import sys
import time
from multiprocessing import Pool

from benchmarks.control.compare import ERRORS, standard_error
from benchmarks.control.generate import LEAST_BUSY, PROFILES
from benchmarks.control.oracle import Oracle
from benchmarks.tuner.generate import generate_for
from setpoint_operator.status import Status
from setpoint_tuner.load.search import WIDEST
from setpoint_tuner.probing.state import Ending, ProbeState
from testkit.scenarios.audit import contradictions
from testkit.scenarios.control import ControlScenario
from testkit.scenarios.run import Run, run

_PATIENCE_SECONDS, _LONGEST_SECONDS = 3600, 4 * 3600  # for a probe to start, and to measure
_MOST_STEPS_A_REQUEST = 6  # of a replica at its capacity. More takes too long to simulate.
_COVERAGE = 0.9


def generate(seed: int) -> tuple[ControlScenario, Oracle]:
    rng = random.Random(f"probes {seed}")
    while True:
        stage = generate_for(rng, rng.choice(PROFILES), is_open=True)
        mode, replicas = rng.choice([("Spare", 2), ("Spare", 3), ("Extra", 1)])
        tuning = {"mode": rng.choice(["Apply", "Disabled"]), "probes": mode}
        content = {name: stage[name] for name in ("profile", "traffic", "reality")} | {
            "spec": {"slo": stage["slo"], "replicas": replicas, "tuning": tuning},
            "seconds": _LONGEST_SECONDS,
            "startSeconds": rng.choice([30, 60, 120]),
        }
        oracle = Oracle(scenario := ControlScenario.model_validate(content | {"rate": [[0, 1]]}))
        sample, step = scenario.sample(0), scenario.stand_in.seconds(0, 8, 8, 0, 4000)
        each, output = oracle.requests_per_second(1), sample.output_tokens / len(sample.requests)
        if each * output * step >= LEAST_BUSY and each * step * _MOST_STEPS_A_REQUEST >= 1:
            share = rng.uniform(0.2, 0.35) * (replicas - 1) if mode == "Spare" else rng.uniform(0.4, 0.7)
            return ControlScenario.model_validate(content | {"rate": [[0, share * each]]}), oracle


def _probes(status: Status) -> ProbeState:
    return status.tuning.probes or ProbeState()


def measure(seed: int) -> dict[str, object]:
    (scenario, oracle), rng = generate(seed), random.Random(f"burst {seed}")
    spec, ((_, usual),) = scenario.specs[0], scenario.rate
    setup = f"{spec.tuning.probes} on {spec.replicas}, {spec.tuning.mode}"
    began, status = run(
        scenario.with_fields(seconds=_PATIENCE_SECONDS), seed, lambda e: _probes(e).running
    ).statuses[-1]
    if not _probes(status).running:
        return {"seed": seed, "setup": setup, "declined": _probes(status).message}
    start = began + rng.uniform(20, 120)
    peak, end = rng.uniform(0.8, 1) * oracle.requests_per_second(spec.replicas), start + rng.uniform(30, 90)
    scenario = scenario.with_fields(rate=[[start, usual], [start + 1, peak], [end, peak], [end + 1, usual]])

    probed = run(scenario, seed, lambda status: time.monotonic() > end + 60 and _probes(status).measurement)
    probed.seconds = probed.statuses[-1][0]
    alone = run(scenario.with_fields(seconds=probed.seconds).with_spec({"tuning": {"probes": "Never"}}), seed)
    ended = {last.number: last for _, status in probed.statuses if (last := _probes(status).last)}
    measurement = _probes(probed.status).measurement

    def in_the_burst(result: Run) -> float:
        return statistics.fmean(
            [each.missed for each in result.served if start <= each.arrival <= end] or [0]
        )

    return {
        "seed": seed,
        "setup": setup,
        "minutes": probed.seconds / 60,
        "cutShort": sum(each.result is Ending.CUT_SHORT for each in ended.values()),
        "results": [
            [each.held_at, oracle.tokens_per_second(each.knobs, each.capacity), each.missed_at or math.inf]
            for each in (measurement.results if measurement else ())
        ],
        "missed": [probed.missed(), alone.missed()],
        "missedInBurst": [in_the_burst(probed), in_the_burst(alone)],
        "standardError": standard_error(probed, alone),
        "contradictions": sum(len(contradictions(status)) for _, status in probed.statuses),
    }


def _is_harmed(found: dict) -> bool:
    return found["missed"][0] - found["missed"][1] > ERRORS * found["standardError"]


def describe(found: dict) -> str:
    if "declined" in found:
        return "{seed}, {setup}: no probe started. {declined:.50}".format(**found)
    brackets = (
        "; ".join("{:.0f} < {:.0f} < {:.0f}".format(*each) for each in found["results"]) or "no measurement"
    )
    return (
        f"{found['seed']}, {found['setup']}: {brackets} after {found['minutes']:.0f} min, "
        f"{found['cutShort']} cut short. "
        + "Missed {:.2%} against {:.2%}, and in the burst {:.1%} against {:.1%}".format(
            *found["missed"], *found["missedInBurst"]
        )
        + " (HARM)" * _is_harmed(found)
    )


def summarise(all_runs: list[dict]) -> tuple[str, bool]:
    runs = [each for each in all_runs if "declined" not in each]
    brackets = [each for found in runs for each in found["results"]]
    held = sum(low <= true <= high for low, true, high in brackets)
    widths = sorted(high / low - 1 if low else math.inf for low, _, high in brackets)
    narrow, harmed = sum(each <= WIDEST for each in widths), sum(map(_is_harmed, runs))
    unmeasured, contradicted = (
        sum(not each["results"] for each in runs),
        sum(each["contradictions"] for each in runs),
    )
    missed, in_burst = (
        [statistics.fmean(each[name][arm] for each in runs) for arm in (0, 1)]
        for name in ("missed", "missedInBurst")
    )
    lines = [
        f"Simulated. Of {len(brackets)} brackets, {held} held the true capacity, and {narrow} were at most "
        f"{WIDEST:.0%} wide. The widest was {max(widths, default=0):.0%}. {unmeasured} runs had none.",
        f"In {len(all_runs) - len(runs)} more, no probe started.",
        f"Users missed more with probes, beyond chance, in {harmed} of {len(runs)}.",
        "On average they missed {:.2%} against {:.2%}, and in the burst {:.1%} against {:.1%}.".format(
            *missed, *in_burst
        ),
        f"Status contradicted itself {contradicted} times.",
    ]
    is_right = held >= _COVERAGE * len(brackets) and narrow == len(brackets)
    return "\n".join(lines), is_right and not (harmed or unmeasured or contradicted)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.control.probes", description=__doc__)
    parser.add_argument("--seeds", type=int, nargs="+", required=True)
    parser.add_argument("--jobs", type=int, default=2)
    args, runs = parser.parse_args(), []
    with Pool(args.jobs) as pool:
        for found in pool.imap_unordered(measure, args.seeds):
            runs.append(found)
            print(describe(found), flush=True)
    summary, is_passed = summarise(runs)
    print(summary)
    sys.exit(not is_passed)


if __name__ == "__main__":
    main()
