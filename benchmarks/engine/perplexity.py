"""What --quantization int8 costs in perplexity, against the same engine at 16 bits."""

import argparse
import math
import statistics
import sys
from pathlib import Path
from pydoc_data.topics import topics

from testkit.engines.losses import losses
from testkit.processes import REAL_MODEL

MODELS = [REAL_MODEL, "HuggingFaceTB/SmolLM2-360M-Instruct"]
TARGET = 0.01


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", default=MODELS)
    parser.add_argument("--text", type=Path, help="by default, the language reference that ships with Python")
    parser.add_argument(
        "--passages", type=int, default=8, choices=range(2, 1025), metavar="N", help="of 512 tokens"
    )
    args = parser.parse_args()
    text = args.text.read_text("utf-8-sig") if args.text else "\n".join(topics.values())
    met = True
    for model in args.models:
        wide, narrow = (losses(model, text, args.passages, each) for each in (None, "int8"))
        changes = [after - before for before, after in zip(wide, narrow, strict=True)]
        change, error = (
            math.expm1(statistics.fmean(changes)),
            statistics.stdev(changes) / math.sqrt(len(changes)),
        )
        before, after = (math.exp(statistics.fmean(each)) for each in (wide, narrow))
        print(f"{model}: {before:.3f} in bfloat16, {after:.3f} in int8: ", end="")
        print(f"{change:+.2%}, standard error {error:.2%} (target: within {TARGET:.0%})", flush=True)
        met &= abs(change) <= TARGET
    sys.exit(not met)


if __name__ == "__main__":
    main()
