"""Fits the overheads to whole runs of vLLM, and measures the error on runs that the fit didn't see."""

import csv
import json
from collections import defaultdict
from dataclasses import astuple, dataclass, replace
from functools import cache
from statistics import fmean

import numpy as np
from scipy.optimize import least_squares

from setpoint_tuner.estimating import Precision
from setpoint_tuner.estimating.architecture import Architecture
from setpoint_tuner.estimating.gpus import measured_gpus
from setpoint_tuner.estimating.profile import MEMORY_SHARE, config_of
from setpoint_tuner.estimating.shard import Shard
from setpoint_tuner.estimating.steps import Overheads, cost_of
from setpoint_tuner.profiles import EstimateRange
from setpoint_tuner.slo import Slo, Target
from setpoint_tuner.twin.replay import Replayer
from setpoint_tuner.workload import Arrival, Workload

# Each row's model, with its config and the precision of its KV cache. The rows don't give that, and
# NVIDIA's quantized Llamas keep theirs in FP8.
MODELS = {
    "Qwen/Qwen3-235B-A22B-FP8": ("Qwen3-235B-A22B-FP8", Precision.BFLOAT16),
    "meta-llama/Llama-3.1-70B": ("Meta-Llama-3.1-70B", Precision.FP8),
    "nvidia/Llama-3.1-8B-Instruct-FP8": ("Meta-Llama-3.1-8B", Precision.FP8),
    "openai/gpt-oss-120b": ("gpt-oss-120b", Precision.BFLOAT16),
}
_START = Overheads(layer=1e-5, request=2e-5, slowdown=1, expert_reach=0.7)
_MOST = Overheads(layer=1e-3, request=1e-3, slowdown=3, expert_reach=1)


@dataclass(frozen=True)
class Setup:
    model: str
    gpu: str
    ranks: int
    precision: str
    prompt: int
    output: int
    clients: int


@dataclass(frozen=True)
class Run:
    """A closed loop at fixed lengths."""

    setup: Setup
    shard: Shard
    first_token: float
    between_tokens: float

    @property
    def tokens_per_second(self):
        setup = self.setup
        return setup.clients * setup.output / (self.first_token + (setup.output - 1) * self.between_tokens)

    @property
    def group(self):
        return self.setup.model, self.setup.gpu


def read_runs(data):
    """Rows that repeat a setup are one run, with their mean times."""
    times = defaultdict(list)
    for row in csv.DictReader((data / "serving.csv").read_text().splitlines()):
        ranks = max(int(row["tp_size"]), int(row["moe_tp_size"]) * int(row["moe_ep_size"]))
        sizes = (int(row[name]) for name in ("isl", "osl", "batch_size"))
        setup = Setup(row["model_path"], row["system"].split("_")[0], ranks, row["gemm_quant_mode"], *sizes)
        times[setup].append([float(row[f"silicon_{name}_ms"]) / 1000 for name in ("ttft", "tpot")])

    @cache
    def shard_of(model, gpu, ranks, precision):
        folder, kv_cache = MODELS[model]
        shape = Architecture.of(json.loads((data / "configs" / folder / "config.json").read_bytes()))
        weights = shape.checkpoint_precision if shape.quantization else Precision(precision)
        return Shard(shape, measured_gpus()[gpu], ranks, weights, kv_cache)

    return [
        Run(setup, shard_of(*astuple(setup)[:4]), *map(fmean, zip(*rows, strict=True)))
        for setup, rows in times.items()
    ]


def fit_overheads(runs):
    """By arithmetic in place of the twin, which is too slow to call thousands of times."""
    shards = {id(run.shard): run.shard for run in runs}

    def misfits(logs):
        costs = {key: cost_of(shard, Overheads(*np.exp(logs))) for key, shard in shards.items()}
        return np.log([_steady_rate(run.setup, costs[id(run.shard)]) / run.tokens_per_second for run in runs])

    bounds = (np.log(astuple(_START)) - 5, np.log(astuple(_MOST)))
    found = least_squares(
        misfits, np.log(astuple(_START)), bounds=bounds, loss="cauchy", f_scale=0.1, ftol=1e-4
    )
    return Overheads(*(float(f"{each:.3g}") for each in np.exp(found.x)))


def _steady_rate(setup, cost):
    """In the steps of one answer, each client's prompt is read once."""
    clients, context = setup.clients, setup.clients * (setup.prompt + setup.output / 2)
    plain = cost.seconds(0, clients, clients, 0, context)
    with_prompt = cost.seconds(setup.prompt, clients, clients, setup.prompt**2 / 2, context)
    return clients * setup.output / (setup.output * plain + clients * (with_prompt - plain))


def predicted(run, overheads):
    """By the twin, at vLLM's default knobs."""
    setup = run.setup
    config = replace(config_of(run.shard), max_model_len=setup.prompt + setup.output)
    workload = Workload([Arrival(0, setup.prompt, setup.output)] * max(64, 4 * setup.clients), setup.clients)
    replayer = Replayer(config, cost_of(run.shard, overheads), workload)
    means = replayer.replay(config.capacity.in_full(MEMORY_SHARE), Slo()).mean_seconds
    if not means:  # it is thought not to fit
        return replace(run, first_token=np.inf, between_tokens=np.inf)
    return replace(run, first_token=means[Target.FIRST_TOKEN], between_tokens=means[Target.INTER_TOKEN])


def left_out(runs):
    """Each run as predicted by a fit that saw no run of its model on its GPU."""
    groups = {run.group for run in runs}
    fits = {group: fit_overheads([run for run in runs if run.group != group]) for group in groups}
    return [predicted(run, fits[run.group]) for run in runs]


def error_range(pairs):
    errors = [abs(guess.tokens_per_second / run.tokens_per_second - 1) for run, guess in pairs]
    return EstimateRange(*(round(each, 3) for each in np.percentile(errors, [50, 75]).tolist()))
