"""Writes scenarios that nobody chose: `python -m benchmarks.tuner.generate FOLDER --seeds 1 2 3`.

Targets are multiples of what the traffic would get from an idle engine, so that some load meets them.
"""

import argparse
import math
import random
from pathlib import Path

import numpy as np
import yaml

from testkit.scenarios.tuner import FOLDER, Scenario

CPU = str(FOLDER / "smollm2-135m-cpu.json")
_TARGETS = (
    ("timeToFirstToken", "interTokenLatency"),
    ("timeToFirstToken", "interTokenLatency"),
    ("timeToFirstToken", "interTokenLatency"),
    ("timeToFirstToken",),
    ("latency",),
    ("latency", "interTokenLatency"),
)


def generate(seed):
    rng = random.Random(f"scenario {seed}")
    return generate_for(rng, rng.choice(["llama2-70b-8xh100", "llama2-70b-8xa100"] * 2 + [CPU]), seed=seed)


def generate_for(rng, profile, *, seed=0, is_open=False):
    def around(low, high):
        return math.exp(rng.uniform(math.log(low), math.log(high)))

    def lengths(low, high):
        typical, tail = around(low, high), round(rng.uniform(0.05, 0.3), 2)
        usual = [round(typical / rng.uniform(1.2, 3)), round(typical * rng.uniform(1.2, 2))]
        long = [round(typical * 2), round(typical * rng.uniform(3, 5))]
        return [[1.0, *usual]] if rng.random() < 0.4 else [[round(1 - tail, 2), *usual], [tail, *long]]

    scale = 0.25 if profile == CPU else 1
    traffic = {"prompt": lengths(150 * scale, 3000 * scale), "output": lengths(20, 250)}
    if rng.random() < 1 / 8 and not is_open:
        traffic["clients"] = round(scale * around(32, 192))
    else:
        traffic["burstiness"] = rng.choice([1, 1, 1.5, 2, 3])
    reality = {
        "tile": rng.choice([1, 8, 16] if profile == CPU else [1, 16, 32, 64, 128]),
        "noise": round(rng.uniform(0.02, 0.1), 3),
        "drift": round(rng.uniform(0, 0.05), 3),
    }
    content = {"profile": profile, "slo": {}, "traffic": traffic, "reality": reality}

    scenario = Scenario.model_validate(content)
    seconds, requests = scenario.stand_in.seconds, scenario.sample(seed).requests
    starts = np.array([seconds(each.prompt_tokens, 0, 1, each.prompt_tokens**2 / 2, 0) for each in requests])
    answers = np.array([each.output_tokens * seconds(0, 1, 1, 0, each.prompt_tokens) for each in requests])
    step = scale * around(400, 4000)
    limits = {
        "timeToFirstToken": np.percentile(starts, 95) * around(3, 15),
        "latency": np.percentile(starts + answers, 95) * around(1.8, 5),
        "interTokenLatency": seconds(
            step, 32, 33, step**2 / 2, 32 * np.mean([r.prompt_tokens for r in requests])
        ),
    }
    names = ("interTokenLatency",) if "clients" in traffic else rng.choice(_TARGETS)
    content["slo"] = {name: f"{1000 * limits[name]:.0f}ms" for name in names}
    cramped = {"maxNumSeqs": rng.choice([1, 2, 4, 8]), "maxNumBatchedTokens": rng.choice([128, 256, 512])}
    wide_open = {"maxNumSeqs": 1024, "maxNumBatchedTokens": 16384, "chunkSize": 16384}
    if start := rng.choice([None, None, None, None, cramped, wide_open]):
        content["engine"] = start
    return content


def write_scenarios(generate, description):
    """The command line of a generator."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--seeds", type=int, nargs="+", required=True)
    args = parser.parse_args()
    args.folder.mkdir(parents=True, exist_ok=True)
    for seed in args.seeds:
        text = yaml.safe_dump(generate(seed), sort_keys=False, default_flow_style=None)
        (args.folder / f"generated-{seed}.yaml").write_text(text)


if __name__ == "__main__":
    write_scenarios(generate, __doc__)
