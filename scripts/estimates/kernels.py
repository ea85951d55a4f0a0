"""Fits each kernel's efficiency on each GPU to AIConfigurator's tables, whose times are in milliseconds."""

from dataclasses import astuple
from functools import partial

import numpy as np
import pyarrow.parquet
import yaml
from scipy.optimize import least_squares

from setpoint_tuner.estimating import Precision, kernels
from setpoint_tuner.estimating.gpus import Gpu, Kernels, Rated
from setpoint_tuner.estimating.kernels import Efficiency

PRODUCTS = {
    "a100": "NVIDIA-A100-SXM4-80GB",
    "l40s": "NVIDIA-L40S",
    "h100": "NVIDIA-H100-80GB-HBM3",
    "h200": "NVIDIA-H200",
    "b200": "NVIDIA-B200",
}
_RATED_AS = {Precision.BFLOAT16: "bfloat16", Precision.FP8: "fp8", Precision.NVFP4: "fp4"}
# vLLM's own FP8 experts and gpt-oss's. Those of other quantizers run on other kernels.
_EXPERT_ROWS = {Precision.FP8: ("fp8_block", "vllm_fp8moe"), Precision.MXFP4: ("w4a16_mxfp4", "vllm_gptoss")}
_START = Efficiency(launch_seconds=5e-6, bandwidth=0.5, arithmetic=0.5, overlap=2, quantizing=0.5)
_LEAST, _MOST = Efficiency(1e-7, 1e-3, 1e-3, 1, 1e-3), Efficiency(1e-3, 1, 1, 6, 1)
_CACHES = (Precision.BFLOAT16, Precision.FP8)
_PAST_THE_L2_CACHE = (
    1 << 27
)  # bytes. A lone kernel finds a smaller KV cache there, and one in a model doesn't.


def fit_gpu(folder):
    system = yaml.safe_load((folder / "system.yaml").read_bytes())
    gpu = system["gpu"]
    flops = {each: gpu.get(f"{name}_tc_flops") for each, name in _RATED_AS.items()}
    rated = Rated(
        name=folder.name,
        memoryGiB=round(gpu["mem_capacity"] / 2**30, 2),
        memoryGBPerSecond=gpu["mem_bw"] / 1e9,
        teraflops={each: value / 1e12 for each, value in flops.items() if value},
        linkGBPerSecond=system["node"]["intra_node_bw"] / 1e9,
        product=PRODUCTS[folder.name],
    )

    def by_precision(name, rows_of, precisions):
        table = _Table(folder / f"{name}_perf.parquet")
        found = {each: rows_of(table, each) for each in precisions}
        return {
            each: _fit(f"{folder.name} {name} {each}", *rows, gpu["mem_bw"], _flops(rated, each))
            for each, rows in found.items()
            if len(rows[1])
        }

    sums = partial(_all_reduces, _Table(folder / "custom_allreduce_perf.parquet"))
    fitted = Kernels(
        matmul=by_precision("gemm", _matmuls, _RATED_AS),
        experts=by_precision("moe", _experts, Precision),
        decode_attention=by_precision("generation_attention", _decodes, _CACHES),
        prefill_attention=by_precision("context_attention", _prefills, _CACHES),
        all_reduce={
            ranks: _fit(f"{folder.name} all-reduce {ranks}", *sums(ranks), 1e9 * rated.link_bandwidth, 1)
            for ranks in (2, 4, 8)
        },
    )
    return Gpu(rated=rated, kernels=fitted)


def _flops(rated, precision):
    return 1e12 * rated.teraflops.get(precision, rated.teraflops[Precision.BFLOAT16])


class _Table:
    def __init__(self, path, columns=None):
        read = columns or pyarrow.parquet.read_table(path).to_pydict()
        self._columns = {name: np.asarray(values) for name, values in read.items()}

    def __getattr__(self, name):
        return self._columns.get(name, 0)  # the older tables have no window_size

    def where(self, mask):
        return _Table(None, {name: values[mask] for name, values in self._columns.items()})


def _matmuls(table, precision):
    """Of the sizes that a model's layers have."""
    small, large = np.minimum(table.n, table.k), np.maximum(table.n, table.k)
    rows = table.where((table.gemm_dtype == precision) & (small >= 1024) & (large >= 2048))
    # Small batches are listed far more densely than large ones, and would outvote them.
    rows = rows.where((rows.m & (rows.m - 1)) == 0)
    return kernels.matmul(rows.m * 1.0, rows.k, rows.n, precision), rows.latency


def _experts(table, precision):
    name, kernel = _EXPERT_ROWS.get(precision, (precision, ""))
    is_wanted = (table.moe_dtype == name) & np.char.startswith(table.kernel_source, kernel)
    is_wanted &= table.distribution == "power_law_1.01"
    rows = table.where(is_wanted & (table.moe_ep_size == 1) & (table.moe_tp_size <= 8))
    sizes = (rows.hidden_size, rows.inter_size / rows.moe_tp_size, rows.num_experts, rows.topk)
    return kernels.experts(rows.num_tokens * 1.0, *sizes, precision), rows.latency


def _attention(table, cache):
    is_usual = (table.head_dim <= 128) & (table.num_heads <= 8 * table.num_key_value_heads)
    return table.where((table.kv_cache_dtype == cache) & (table.window_size == 0) & is_usual)


def _decodes(table, cache):
    rows = _attention(table, cache)
    heads = (rows.num_heads, rows.num_key_value_heads, rows.head_dim)
    work = kernels.decode_attention(rows.batch_size * (rows.step + 1.0), *heads, cache)
    is_telling = (work.bytes > _PAST_THE_L2_CACHE) | (work.bytes < 1 << 20)  # the least show the launch
    is_telling &= (rows.step >= 127) & (rows.batch_size <= 256)
    return kernels.Work(work.bytes[is_telling], work.operations[is_telling]), rows.latency[is_telling]


def _prefills(table, cache):
    rows = _attention(table, cache)
    rows = rows.where(rows.isl >= 1024)
    tokens = rows.batch_size * 1.0 * rows.isl
    heads = (rows.num_heads, rows.num_key_value_heads, rows.head_dim)
    return kernels.prefill_attention(tokens, tokens * rows.isl / 2, *heads), rows.latency


def _all_reduces(table, ranks):
    is_usual = (table.message_size >= 4096) & (table.message_size <= 1 << 27)
    rows = table.where((table.num_gpus == ranks) & (table.backend == "vllm_graph") & is_usual)
    return kernels.all_reduce(rows.message_size * 1.0, ranks), rows.latency


def _fit(label, work, milliseconds, bytes_per_second, operations_per_second):
    def misfits(logs):
        seconds = Efficiency(*np.exp(logs)).seconds(work, bytes_per_second, operations_per_second)
        return np.log(1000 * seconds / milliseconds)

    start, least, most = (np.log(astuple(each)) for each in (_START, _LEAST, _MOST))
    found = least_squares(misfits, start, bounds=(least, most), loss="soft_l1", f_scale=0.1)
    efficiency = Efficiency(*(float(f"{each:.3g}") for each in np.exp(found.x)))
    print(f"{label}: {efficiency}, within {np.median(np.abs(found.fun)):.0%} at the median")
    return efficiency
