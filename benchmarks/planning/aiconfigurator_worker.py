"""Runs in the peer's own environment. It reads setups as JSON, and writes each one's times, or why not."""

import json
import logging
import sys
from contextlib import redirect_stdout
from functools import cache

from aiconfigurator.cli.api import cli_estimate
from aiconfigurator_core.sdk import perf_database


def times_of(setup):
    is_llama = "Llama" in setup["model"]
    precisions = {"gemm_quant_mode": setup["precision"], "kvcache_quant_mode": "fp8"} if is_llama else {}
    experts = {} if is_llama else {"moe_tp_size": setup["ranks"], "moe_ep_size": 1}
    try:
        found = cli_estimate(
            setup["config"],
            f"{setup['gpu']}_sxm",
            backend_name="vllm",
            isl=setup["prompt"],
            osl=setup["output"],
            batch_size=setup["clients"],
            tp_size=setup["ranks"],
            **precisions,
            **experts,
        )
    except Exception as error:  # it has no one type for what it can't estimate
        return {"refused": f"{type(error).__name__}: {error}"[:200]}
    return {"first_token": found.ttft / 1000, "between_tokens": found.tpot / 1000}


if __name__ == "__main__":
    logging.disable(logging.CRITICAL)
    # It would read all of its tables' YAML again for each estimate, to find the same version.
    perf_database.get_latest_database_version = cache(perf_database.get_latest_database_version)
    with redirect_stdout(sys.stderr):
        results = [times_of(each) for each in json.load(sys.stdin)]
    json.dump(results, sys.stdout)
