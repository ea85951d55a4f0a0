"""Writes the bundled profiles from Splitwise's step timings: fit_gpu_profiles.py PATH/perf_model.csv"""

import csv
import math
import statistics
import sys
from collections import defaultdict
from dataclasses import replace
from pathlib import Path

from setpoint_engine.core.config import SchedulerConfig
from setpoint_engine.core.memory import MemoryPlan
from setpoint_tuner import profiles
from setpoint_tuner.twin.cost import Shape
from setpoint_tuner.twin.fitting import Timing, fit, misfit

CREDIT = (
    "Fitted to perf_model.csv of splitwise-sim (MIT licence, copyright 2024 Pratyush Patel): Patel et al., "
    '"Splitwise", ISCA 2024. It has no batch above 64, and no step that mixes prompts with decodes.'
)
GPUS, BLOCK_SIZE = 8, 16
# Llama 2 70B at 16 bits: 69 billion weights, 80 layers, 8 KV heads of 128, widths of 8,192 and 28,672.
MEMORY = MemoryPlan(
    total_bytes=GPUS * 80 * 2**30,
    fixed_bytes=2 * 69 * 10**9 + GPUS * 2 * 2**30,
    bytes_per_step_token=2 * (3 * 28672 + GPUS * 4 * 8192),
    bytes_per_sequence=4 * 32000 * GPUS,
    bytes_per_block=BLOCK_SIZE * 80 * 8 * 128 * 2 * 2,
    block_size=BLOCK_SIZE,
)


def timings(rows):
    """The median of each shape's repeats."""
    repeats = defaultdict(list)
    for row in rows:
        batch, prompt, output = (int(row[name]) for name in ("batch_size", "prompt_size", "token_size"))
        prefill = Shape(batch * prompt, 0, batch, batch * prompt * (prompt + 1) / 2, 0)
        repeats[prefill].append(float(row["prompt_time"]) / 1000)
        repeats[Shape(0, batch, batch, 0, batch * (prompt + output / 2))].append(
            float(row["token_time"]) / 1000
        )
    return [Timing(shape, statistics.median(seconds)) for shape, seconds in repeats.items()]


def main():
    with Path(sys.argv[1]).open() as file:
        rows = [
            r for r in csv.DictReader(file) if (r["model"], r["tensor_parallel"]) == ("llama2-70b", str(GPUS))
        ]
    for gpu in ("h100", "a100"):
        measured = timings(row for row in rows if row["hardware"] == f"{gpu}-80gb")
        cost = replace(fit(measured, outlier=math.inf), noise=0.03)  # medians have no slow steps in them
        profile = profiles.Profile(
            model="Llama 2 70B",
            hardware=f"{GPUS} x {gpu.upper()} 80 GB",
            measured=False,
            source=CREDIT,
            largest_step=int(max(each.shape.prefill_tokens for each in measured)),
            most_decodes=int(max(each.shape.decodes for each in measured)),
            cost=cost,
            config=SchedulerConfig(MEMORY, max_model_len=16384),
        )
        profiles.save_profile(profile, Path(profiles.__file__).with_name(f"llama2-70b-{GPUS}x{gpu}.json"))
        print(f"{gpu}: off by {misfit(cost, measured):.1%} over {len(measured)} shapes; {cost}")


if __name__ == "__main__":
    main()
