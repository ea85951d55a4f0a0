"""The twin's prefix hit rate against a real engine's, at three sizes of the KV cache.

Conversations share a system prompt, and each turn repeats the last. The twin gets only the records of the
first run, at the smallest cache. Each run sends those conversations again, in new words.
"""

import argparse
import random
import sys
from dataclasses import replace
from itertools import count

from benchmarks.twin.live import run_real
from setpoint_engine.core.knobs import Knobs
from setpoint_tuner.outcomes import Outcome, Requests
from setpoint_tuner.slo import Slo
from setpoint_tuner.twin.fitting import Timings, fit
from setpoint_tuner.twin.replay import Replayer
from setpoint_tuner.twin.window import latest_traffic
from setpoint_tuner.workload import Arrival, Workload
from testkit import hardware
from testkit.processes import REAL_MODEL, running

SYSTEM_TOKENS, TURN_TOKENS, ANSWER_TOKENS = 32, (16, 48), (2, 6)
CONVERSATIONS, CHANCE_TO_END = 24, 0.15  # that are open at once; after each turn
CACHE_TOKENS = (1000, 2500, 6000)
MOST_ERROR = 0.03


def conversations(seed, requests, rate):
    rng, names, now = random.Random(seed), count(1), 0.0
    spans, drawn = [[(0, SYSTEM_TOKENS)] for _ in range(CONVERSATIONS)], []
    for _ in range(requests):
        turns = rng.choice(spans)
        turns.append((next(names), turns[-1][1] + rng.randint(*TURN_TOKENS)))
        prefix, ends = zip(*turns, strict=True)
        drawn.append(Arrival(now, ends[-1], rng.randint(*ANSWER_TOKENS), prefix, prefix_ends=ends))
        now += rng.expovariate(rate)
        if rng.random() < CHANCE_TO_END or ends[-1] > min(CACHE_TOKENS) / 2:
            del turns[1:]
    return Workload(drawn)


def with_cache(memory, tokens):
    knobs = Knobs()
    share = (memory.bytes_needed(knobs, memory.blocks_for(tokens)) + 1) / memory.total_bytes
    return replace(knobs, gpu_memory_utilization=share)


def as_outcome(record):
    lengths = {name: getattr(record, name) for name in ("prompt_tokens", "output_tokens", "cached_tokens")}
    end = record.arrival + record.latency
    return Outcome(record.arrival, end, "ok", "engine", prefixes=bytes.fromhex(record.prefixes), **lengths)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--requests", type=int, default=600)
    parser.add_argument("--rate", type=float, default=6, help="requests a second")
    args, errors, twin = parser.parse_args(), [], None
    print(f"{hardware.describe()}; {REAL_MODEL}")
    with running("serve", REAL_MODEL) as engine:
        config = run_real(engine.url, Workload([Arrival(0, 8, 2)]))[1].config
        for tokens in CACHE_TOKENS:
            knobs, traffic = (
                with_cache(config.memory, tokens),
                conversations(args.seed, args.requests, args.rate),
            )
            _, report = run_real(engine.url, traffic, knobs)
            seen = Requests.of([as_outcome(each) for each in report.requests[-args.requests :]])
            twin = twin or Replayer(config, fit(Timings(report.steps)), latest_traffic(seen, 1))
            predicted, real = twin.replay(knobs, Slo()).hit_rate, seen.cached.sum() / seen.prompt.sum()
            errors.append(predicted - real)
            size = config.memory.blocks(report.knobs) * config.memory.block_size
            print(f"A cache of {size} tokens: predicted {predicted:.1%}, observed {real:.1%}", flush=True)
    sys.exit(any(abs(each) > MOST_ERROR for each in errors))


if __name__ == "__main__":
    main()
