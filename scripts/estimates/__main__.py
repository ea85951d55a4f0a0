"""Writes the figures that estimates rest on: python -m scripts.estimates GPU_DATA

The folder holds kernels/GPU, configs/MODEL and serving.csv, from AIConfigurator: see NOTICE.
"""

import argparse
import json
from dataclasses import asdict
from pathlib import Path

from scripts.estimates.kernels import PRODUCTS, fit_gpu
from scripts.estimates.serving import error_range, fit_overheads, left_out, read_runs
from setpoint_tuner.estimating import gpus, profile


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    data = parser.parse_args().data
    fitted = {name: fit_gpu(data / "kernels" / name) for name in PRODUCTS}
    lines = (
        f'"{name}": {gpu.model_dump_json(by_alias=True, exclude_none=True)}' for name, gpu in fitted.items()
    )
    gpus.FITTED.write_text("{\n" + ",\n".join(lines) + "\n}\n")

    runs = read_runs(data)
    pairs = list(zip(runs, left_out(runs), strict=True))
    dense, with_experts = (
        error_range([pair for pair in pairs if bool(pair[0].shard.model.expert_layers) == has_experts])
        for has_experts in (False, True)
    )
    text = json.dumps(asdict(profile.Fitted(fit_overheads(runs), dense, with_experts)), indent=2)
    profile.FITTED.write_text(text + "\n")
    print(text)


if __name__ == "__main__":
    main()
