"""A published case of continuous batching, in the twin and, scaled down, on the real engine.

Its absolute figures don't agree with each other, so only ratios and directions are compared, and nothing is
fitted to them. It doesn't say what its p99 is of. With answers of 1,500 tokens, we take it to be
of the first token.
"""

import argparse
import sys
from dataclasses import dataclass, replace

from benchmarks.twin.live import run_real
from setpoint_engine.core.config import Admission, SchedulerConfig
from setpoint_engine.core.knobs import Knob, Knobs
from setpoint_engine.core.memory import MemoryPlan
from setpoint_tuner.deciding.search import Problem, search, trust_region
from setpoint_tuner.forecast import cost_of_a_million
from setpoint_tuner.mixes import SyntheticMix, between, one_of
from setpoint_tuner.policy import Policy
from setpoint_tuner.slo import Slo, Target
from setpoint_tuner.twin.cost import CostModel
from setpoint_tuner.twin.fitting import Timings, fit, with_noise
from setpoint_tuner.twin.replay import Replayer
from setpoint_tuner.twin.traffic import Traffic
from setpoint_tuner.twin.worlds import World
from setpoint_tuner.workload import Workload
from testkit import hardware
from testkit.processes import REAL_MODEL, running

# Unmeasured: Llama 3 8B at 16 bits on one H100, at 80% of 3.35 TB/s and 60% of 989 TFLOPS.
BANDWIDTH, FLOPS, WEIGHTS, KV_BYTES = 0.8 * 3.35e12, 0.6 * 989e12, 8e9, 32 * 8 * 128 * 2 * 2
ROOFLINE = CostModel(
    step=2 * WEIGHTS / BANDWIDTH,
    bends=((round(FLOPS / BANDWIDTH), 2 * WEIGHTS / FLOPS),),
    prefill_position=4 * 32 * 4096 / FLOPS,
    decode_position=KV_BYTES / BANDWIDTH,
)
H100 = SchedulerConfig(
    MemoryPlan(80 << 30, 18 * 10**9, 150_000, 513_000, 16 * KV_BYTES, 16), max_model_len=32768
)
LOAD, PRICE = 0.7, 2


def traffic(requests, prompt_scale=1, output_scale=1):
    def scaled(scale, *choices):
        return one_of(*((share, between(low // scale, high // scale)) for share, low, high in choices))

    prompts = scaled(prompt_scale, (0.99, 2500, 3500), (0.01, 30000, 30000))
    outputs = scaled(output_scale, (0.6, 20, 60), (0.3, 200, 500), (0.1, 1500, 2000))
    return SyntheticMix(prompts, outputs, burstiness=2).draw(requests, seed=1)


@dataclass
class Row:
    tokens_per_second: float  # saturated
    first_token: float  # p99 under bursts, as is `gap`
    gap: float
    preemptions: int  # while saturated


def in_the_twin():
    workload, p99 = traffic(1500), Slo(99)

    def row(config, knobs, load=None):
        replayer = Replayer(config, ROOFLINE, workload)
        full = replayer.replay(knobs, p99, clients=600)
        bursts = replayer.replay(knobs, p99, load=load or LOAD * full.tokens_per_second).seconds
        return Row(
            full.tokens_per_second, bursts[Target.FIRST_TOKEN], bursts[Target.INTER_TOKEN], full.preemptions
        )

    tuned = Knobs(192, 8192, 8192, 0.92)
    rows = {"static": row(replace(H100, admission=Admission.STATIC), replace(tuned, max_num_seqs=8))}
    rows["continuous"] = row(H100, tuned)
    load = LOAD * rows["continuous"].tokens_per_second
    rows["unchunked"] = row(replace(H100, chunked_prefill=False), Knobs(192, 32768, 32768, 0.92), load)
    rows["more sequences"] = row(H100, replace(tuned, max_num_seqs=512), load)
    return rows, refuses_the_trade(H100, ROOFLINE, traffic(600), tuned, 512)


def on_the_engine():
    """Prompts are a thirtieth as long, answers a tenth, and sequences an eighth. The pool holds about 16."""
    workload, rows, steps = traffic(100, 30, 10), {}, []
    flags = ("serve", REAL_MODEL, "--max-model-len=1280", "--num-gpu-blocks-override=176")

    def row(url, knobs, load=None):
        full, report = run_real(url, replace(workload, clients=100), knobs)
        rate = (load or LOAD * full.tokens_per_second) * len(workload.requests) / workload.output_tokens
        bursts = run_real(url, workload.at_rate(rate))[0].percentiles
        steps.append(report)
        waits = (bursts[target]["p99"] for target in (Target.FIRST_TOKEN, Target.INTER_TOKEN))
        return Row(full.tokens_per_second, *waits, sum(step.preemptions for step in report.steps))

    tuned = Knobs(24, 272, 272, 0.92)
    with running(*flags, "--admission=static") as engine:
        rows["static"] = row(engine.url, replace(tuned, max_num_seqs=8))
    with running(*flags) as engine:
        rows["continuous"] = row(engine.url, tuned)
        load = LOAD * rows["continuous"].tokens_per_second
        rows["more sequences"] = row(engine.url, replace(tuned, max_num_seqs=64), load)
    with running(*flags, "--no-enable-chunked-prefill") as engine:
        rows["unchunked"] = row(engine.url, Knobs(24, 1280, 1280, 0.92), load)
    cost = with_noise(fit([each for report in steps for each in Timings(report.steps)]), steps[1].steps)
    return rows, refuses_the_trade(steps[1].config, cost, traffic(400, 30, 10), tuned, 64)


def refuses_the_trade(config, cost, workload, tuned, most):
    """From a start where `most` sequences would gain 8% but break a p95 that holds, it asks the twin."""
    workload = Workload(workload.requests, clients=most)
    replayer, greedy = Replayer(config, cost, workload), replace(tuned, max_num_seqs=most)
    after, start = replayer.replay(greedy, Slo()), tuned
    while after.tokens_per_second < 1.08 * (before := replayer.replay(start, Slo())).tokens_per_second:
        start = replace(start, max_num_seqs=int(0.8 * start.max_num_seqs))
    target = max(Target, key=lambda each: after.seconds[each] / before.seconds[each])
    slo = Slo(95, {target: 1.02 * before.seconds[target]})
    pinned = {knob: start[knob] for knob in start if knob is not Knob.SEQUENCES}
    policy = Policy(slo=slo, lowest=pinned, highest=pinned | {Knob.SEQUENCES: most})
    worlds = [World(config, cost, Traffic.of(workload), slo)]
    chosen = search(Problem(worlds, policy, start, trust_region(start, policy, [])), seed=0)
    gain = after.tokens_per_second / before.tokens_per_second - 1
    print(
        f"From {start.max_num_seqs} sequences, {most} would give {gain:.0%} "
        f"more throughput, with {after.preemptions} preemptions, and take p95 {target} from "
        f"{before.seconds[target]:.3g} s to {after.seconds[target]:.3g} s. "
        f"Held to the first, the tuner takes {chosen.max_num_seqs}."
    )
    return not after.meets(slo) and replayer.replay(chosen, slo).meets(slo)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("where", choices=["twin", "engine"])
    is_twin = parser.parse_args().where == "twin"
    print(
        "Simulated, on an unmeasured roofline of an 8B model on one H100" if is_twin else hardware.describe()
    )
    rows, refused = in_the_twin() if is_twin else on_the_engine()
    for name, row in rows.items():
        print(
            f"{name:15}{row}, {cost_of_a_million(PRICE, row.tokens_per_second)} a million at {PRICE} an hour"
        )
    static, base, whole, more = (
        rows[name] for name in ("static", "continuous", "unchunked", "more sequences")
    )
    for label, ours, theirs in (
        ("throughput, continuous over static", base.tokens_per_second / static.tokens_per_second, 5.7),
        ("p99 first token, static over continuous", static.first_token / base.first_token, 13.1 / 4.2),
        ("p99 first token, unchunked over chunked", whole.first_token / base.first_token, 9.8 / 4.2),
        ("throughput, more sequences", more.tokens_per_second / base.tokens_per_second, 1.08),
    ):
        print(f"{label:42} ours {ours:5.2f}  theirs {theirs:5.2f}")
    sys.exit(not refused)


if __name__ == "__main__":
    main()
