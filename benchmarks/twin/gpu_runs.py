"""The twin against two real runs of vLLM on GPUs, with a clock made of those cards' layer timings.

The runs are LLMServingSim's: see NOTICE. Nothing here is fitted to them.
"""

import argparse
import csv
import json
from collections import defaultdict
from functools import lru_cache
from itertools import product
from pathlib import Path

import numpy as np
from scipy.interpolate import RegularGridInterpolator

from setpoint_engine.core.config import Runtime, SchedulerConfig
from setpoint_engine.core.knobs import Capacity
from setpoint_engine.core.memory import MemoryPlan
from setpoint_tuner.slo import Slo, Target
from setpoint_tuner.twin.replay import Replayer
from setpoint_tuner.workload import Arrival, Workload

LAYERS, BUDGET = 32, 2048
RUNS = {"RTX4090": (256, 2588), "RTXPRO6000": (128, 35_000)}  # sequences and blocks. The second never fills.
_TIMES_IN_A_STEP = {"embedding": 1, "final_layernorm": 1, "layernorm": 2 * LAYERS}


def _rows(path):
    return list(csv.reader(path.read_text().splitlines()))[1:]


def _summed(path, times_by_default):
    total = defaultdict(float)
    for layer, size, microseconds in _rows(path):
        total[int(size)] += _TIMES_IN_A_STEP.get(layer, times_by_default) * float(microseconds)
    return sorted(total), [total[size] for size in sorted(total)]


class LayerTimings:
    noise = request = 0.0

    def __init__(self, folder):
        self._dense, self._sampling = (
            _summed(folder / "dense.csv", LAYERS),
            _summed(folder / "per_sequence.csv", 1),
        )
        measured = {tuple(map(int, row[:4])): float(row[4]) for row in _rows(folder / "attention.csv")}
        powers = [2**power for power in range(15)]
        axes = ([0, *powers[4:12]], [0, *powers[4:13]], [0, *powers[:8]], powers[4:13])
        grid = [
            measured.get(
                (chunk, before * bool(chunk), decodes, attended * bool(decodes)),
                0 if not chunk + decodes else np.nan,
            )
            for chunk, before, decodes, attended in product(*axes)
        ]
        grid = np.reshape(grid, [len(each) for each in axes])
        assert not np.isnan(grid).any()
        look_up = RegularGridInterpolator(axes, grid, bounds_error=False, fill_value=None)
        self._attention = lru_cache(None)(lambda *point: float(look_up(point)))

    def seconds(self, prefill_tokens, decodes, sampled, prefill_context, decode_context):
        before = max(0, prefill_context / prefill_tokens - prefill_tokens / 2) if prefill_tokens else 0
        attended = decode_context / decodes if decodes else 16
        attention = self._attention(prefill_tokens, round(before), decodes, 4 * round(attended / 4))
        dense = np.interp(prefill_tokens + decodes, *self._dense)
        return 1e-6 * float(dense + LAYERS * attention + np.interp(sampled, *self._sampling) * bool(sampled))


def compare(folder, sequences, blocks, clock):
    rows = sorted(
        map(json.loads, (folder / "requests.jsonl").read_text().splitlines()),
        key=lambda row: row["queued_ts"],
    )
    arrivals = [
        Arrival(row["queued_ts"] - rows[0]["queued_ts"], row["input_toks"], row["output_toks"])
        for row in rows
    ]
    config = SchedulerConfig(
        MemoryPlan(1 << 50, 0, 0, 0, 1, 16, max_blocks=blocks - 1),
        32768,
        Capacity(sequences, BUDGET),
        runtime=Runtime.VLLM,
        schedules_ahead=True,
    )
    replay = Replayer(config, clock, Workload(arrivals)).once(config.capacity.in_full(0.9), Slo(95))
    for target, end in ((Target.LATENCY, "last_token_ts"), (Target.FIRST_TOKEN, "first_token_ts")):
        real = np.percentile([row[end] - row["queued_ts"] for row in rows], 95)
        ours = replay.seconds[target]
        print(f"{folder.name}: p95 {target} {ours:.2f} s against a real {real:.2f}, {ours / real - 1:+.1%}")


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.twin.gpu_runs", description=__doc__)
    parser.add_argument(
        "runs", type=Path, help="a folder for each GPU, with requests.jsonl and three CSV files"
    )
    runs = parser.parse_args().runs
    for gpu, (sequences, blocks) in RUNS.items():
        compare(runs / gpu, sequences, blocks, LayerTimings(runs / gpu))


if __name__ == "__main__":
    main()
