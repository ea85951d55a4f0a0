"""Compiles, for one GPU architecture, every kernel that a decoder launches: compile_ahead.py 80.

Triton is told that such a GPU is there, and each launch stops before it would reach the driver. So what
is compiled is exactly what would run. Prints a line of JSON for each kernel.
"""

import json
import sys

import torch
import triton
from triton.backends.compiler import GPUTarget

from setpoint_engine.kernels.device import Device
from setpoint_engine.kernels.gpu.decoder import TritonDecoder
from setpoint_engine.kernels.interface import DecoderShape, FlatBatch, Span
from setpoint_engine.kernels.weights import LowRank
from testkit.engines.decoders import RandomModel

CASES = [
    *((dtype, head_dim) for dtype in (torch.float16, torch.bfloat16) for head_dim in (64, 96, 128)),
    (torch.float32, 128),
]


class AbsentGpu:
    def get_current_device(self):
        return 0

    def get_current_stream(self, device):
        return 0

    def get_current_target(self):
        return GPUTarget("cuda", int(sys.argv[1]), 32)


def main():
    triton.runtime.driver.set_active(AbsentGpu())
    launch, compiled = triton.JITFunction.run, {}

    def compile_only(function, *args, grid, warmup, **kwargs):
        kernel = launch(function, *args, grid=grid, warmup=True, **kwargs)
        compiled[kernel.hash] = kernel

    triton.JITFunction.run = compile_only
    for index, (dtype, head_dim) in enumerate(CASES):
        shape = DecoderShape(8, 4096, 16, 2, 8, 2, head_dim, 1e-5)
        model = RandomModel(shape, dtype, 8, normed=index % 2 == 0, window=4096 if index % 4 == 1 else None)
        decoder = TritonDecoder(shape, model.weights(), Device())
        batch = FlatBatch.of([Span([0], 0, [0]), Span([0, 0], 0, [1])])
        decoder.forward(batch, torch.empty(2, *shape.block_shape(16), dtype=dtype))
    # What only some families launch, with Gemma's wide heads: experts, adapters, GELU and partial RoPE.
    shape = DecoderShape(8, 2048, 16, 1, 8, 2, 256, 1e-5, experts=2, experts_per_token=2, expert_size=96)
    model = RandomModel(shape, torch.bfloat16, 64, normed=True, window=512, unusual=True)
    decoder = TritonDecoder(shape, model.weights(), Device())
    decoder.attach(1, {"0.q": LowRank(torch.zeros(16, 2048), torch.zeros(2048, 16))})
    for tokens in (1, 40):  # short tiles, and tall ones
        batch = FlatBatch.of([Span([0] * tokens, 0, [0, 0, 0], adapter=1)])
        decoder.forward(batch, torch.empty(1, *shape.block_shape(16), dtype=torch.bfloat16))
    for kernel in compiled.values():
        print(
            json.dumps(
                {"name": kernel.name, "shared": kernel.metadata.shared, "cubin": len(kernel.asm["cubin"])}
            )
        )


if __name__ == "__main__":
    main()
