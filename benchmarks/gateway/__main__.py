"""The gateway at a fleet's scale, in front of mock engines."""

import argparse
import tempfile
from pathlib import Path

from benchmarks.gateway import crowds, sharing, streams
from benchmarks.scorecard import Scorecard

PARTS = {"streams": streams, "crowds": crowds, "sharing": sharing}


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gateway", description=__doc__)
    parser.add_argument("--only", choices=PARTS)
    parser.add_argument("--release", type=Path, help="a folder that an earlier release is installed in")
    parser.add_argument("--litellm", help="LiteLLM's program, in an environment of its own")
    args = parser.parse_args()
    card = Scorecard()
    for name in [args.only] if args.only else PARTS:
        with tempfile.TemporaryDirectory() as folder:
            PARTS[name].measure(card, Path(folder), args)
    card.exit()


if __name__ == "__main__":
    main()
