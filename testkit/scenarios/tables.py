"""Step times looked up in tables that were measured on real GPUs, so that they follow no formula of ours.

`python -m testkit.scenarios.tables RUNS` writes them again from LLMServingSim's layer timings: see NOTICE.
"""

import argparse
import csv
import json
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Sequence
from functools import lru_cache
from itertools import product
from pathlib import Path
from typing import Any

from setpoint_engine.core.config import SchedulerConfig
from setpoint_engine.core.memory import MemoryPlan

FOLDER = Path(__file__).parent / "timings"
_LAYERS, _BYTES_PER_BLOCK, _WEIGHT_BYTES = 32, 16 * 32 * 8 * 128 * 2 * 2, 16_060_000_000  # Llama 3.1 8B
_TIMES_IN_A_STEP = {"embedding": 1, "final_layernorm": 1, "layernorm": 2 * _LAYERS}
_GPUS = {"llama3.1-8b-rtx4090": ("RTX4090", 24 << 30), "llama3.1-8b-rtxpro6000": ("RTXPRO6000", 96 << 30)}
# A prompt's chunk, the positions before it, the decodes, and the positions that each of those attends.
_ATTENTION_AXES = (
    (0, 16, 32, 64, 128, 256, 512, 1024, 2048),
    (0, 256, 1024, 4096, 16384),
    (0, 1, 2, 4, 8, 16, 32, 64, 128),
    (16, 256, 1024, 4096, 16384),
)
NAMES = list(_GPUS)


class MeasuredSteps:
    """Between two entries it takes a straight line, and past the last the line goes on."""

    def __init__(self, name: str) -> None:
        self._tables = json.loads((FOLDER / f"{name}.json").read_text())
        self._look_up = lru_cache(1 << 18)(self._microseconds)
        memory = MemoryPlan(_GPUS[name][1], _WEIGHT_BYTES, 100_000, 513_000, _BYTES_PER_BLOCK, 16)
        self.config = SchedulerConfig(memory, max_model_len=32768)

    def seconds(
        self,
        prefill_tokens: float,
        decodes: float,
        sampled: float,
        prefill_context: float,
        decode_context: float,
    ) -> float:
        before = max(0, prefill_context / prefill_tokens - prefill_tokens / 2) if prefill_tokens else 0
        attended = max(16, decode_context / decodes) if decodes else 16
        attention = self._look_up(
            "attention", prefill_tokens, before // 64 * 64, decodes, attended // 16 * 16
        )
        by_sequence = self._look_up("sequences", sampled) if sampled else 0
        return 1e-6 * (attention + self._look_up("tokens", prefill_tokens + decodes) + by_sequence)

    def _microseconds(self, table: str, *point: float) -> float:
        return _interpolate(self._tables[table]["axes"], self._tables[table]["microseconds"], point)


def _interpolate(axes: Sequence[Sequence[int]], values: Any, point: Sequence[float]) -> float:
    if not point:
        return values
    axis, at = axes[0], point[0]
    above = min(max(1, bisect_left(axis, at)), len(axis) - 1)
    high = _interpolate(axes[1:], values[above], point[1:])
    if at >= axis[-1]:  # two neighbours would give a slope that is mostly noise
        return high * at / axis[-1]
    low = _interpolate(axes[1:], values[above - 1], point[1:])
    return low + (high - low) * (at - axis[above - 1]) / (axis[above] - axis[above - 1])


def _rows(path: Path) -> list[list[str]]:
    return list(csv.reader(path.read_text().splitlines()))[1:]


def _summed(path: Path, times_by_default: int) -> dict[str, Any]:
    total = defaultdict[int, float](float)
    for layer, size, microseconds in _rows(path):
        total[int(size)] += _TIMES_IN_A_STEP.get(layer, times_by_default) * float(microseconds)
    return {"axes": [sorted(total)], "microseconds": [round(total[size]) for size in sorted(total)]}


def _attention(path: Path) -> dict[str, Any]:
    measured = {tuple(map(int, row[:4])): float(row[4]) for row in _rows(path)} | {(0, 0, 0, 0): 0}
    grid = [
        round(_LAYERS * measured[chunk, before * bool(chunk), decodes, attended * bool(decodes)])
        for chunk, before, decodes, attended in product(*_ATTENTION_AXES)
    ]
    for axis in _ATTENTION_AXES[:0:-1]:
        grid = [grid[first : first + len(axis)] for first in range(0, len(grid), len(axis))]
    return {"axes": _ATTENTION_AXES, "microseconds": grid}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("runs", type=Path, help="a folder for each GPU, with its three CSV files")
    runs = parser.parse_args().runs
    for name, (gpu, _) in _GPUS.items():
        tables = {
            "source": "LLMServingSim, copyright 2024 CASYS Lab at KAIST, MIT licence. "
            "Summed over the layers.",
            "tokens": _summed(runs / gpu / "dense.csv", _LAYERS),
            "sequences": _summed(runs / gpu / "per_sequence.csv", 1),
            "attention": _attention(runs / gpu / "attention.csv"),
        }
        (FOLDER / f"{name}.json").write_text(json.dumps(tables, separators=(",", ":")) + "\n")


if __name__ == "__main__":
    main()
