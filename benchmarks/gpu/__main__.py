"""Checks the GPU path against the reference, then times it. Only HTTP needs more than torch and Triton."""

import argparse
import gc
import sys
import time
import traceback
from functools import partial

import torch
import triton

from benchmarks.gpu import checks, speeds
from benchmarks.gpu.rig import FULL, TOY, Gpu, ToyDevice


def main():
    parser = argparse.ArgumentParser(prog="make gpu-check", description=__doc__)
    parser.add_argument(
        "--toy", action="store_true", help="all of it, tiny, on the CPU: set TRITON_INTERPRET=1"
    )
    toy = parser.parse_args().toy
    if toy != triton.knobs.runtime.interpret:
        parser.error("--toy and TRITON_INTERPRET=1 go together")
    if not toy and not torch.cuda.is_available():
        parser.error("no CUDA GPU was found; without one, run: TRITON_INTERPRET=1 make gpu-check ARGS=--toy")
    torch.set_num_threads(1)  # as the engine does
    open_device, scale = (ToyDevice, TOY) if toy else (partial(Gpu, 0), FULL)
    print(f"{open_device().name}; torch {torch.__version__}; Triton {triton.__version__}")
    if toy:
        print("These speeds are the interpreter's on toy shapes. They mean nothing, and fail nothing.")

    start, failed = time.monotonic(), False
    for part in (*checks.ALL, *speeds.ALL):
        device = open_device()  # anew, because torch can't reuse a pool whose graphs are all gone
        try:
            text, met = part(device, scale)
        except Exception:
            text, met, failed = traceback.format_exc(), False, True
        failed |= not met and not (toy and part in speeds.ALL)
        print(f"{'ok  ' if met else 'MISS'} {part.__name__.replace('_', ' ')}: {text}", flush=True)
        gc.collect()  # or one part's pool would count as the next one's weights
        device.release_unused()
    print(f"Took {time.monotonic() - start:.0f} s.")
    sys.exit(failed)


if __name__ == "__main__":
    main()
