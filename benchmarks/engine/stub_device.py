"""The real server, on a device that takes 8 ms for any step and computes nothing, so only host time shows.

All that the host does for a GPU is done, except for the calls to CUDA. Sampling's tensor operations run on
the CPU in their place, and count against the host. So the vocabulary is tiny, which also makes the lists of
penalised tokens shorter than real ones.
"""

import argparse
import socket
import tempfile
import time
from pathlib import Path
from unittest.mock import patch

import torch

from benchmarks.engine.random_checkpoint import write_random_checkpoint
from setpoint_engine.core.knobs import Knob
from setpoint_engine.kernels.device import Device
from setpoint_engine.kernels.gpu.batch import lay_out
from setpoint_engine.kernels.interface import DecoderShape
from setpoint_engine.model.loading import model as loading
from setpoint_engine.model.parallel.group import ShardGroup
from setpoint_engine.model.parallel.shard import Shard
from setpoint_engine.server.serve import serve
from setpoint_engine.server.settings import EngineSettings

STEP_SECONDS, STREAMS, POSITIONS = 0.008, 256, 4096
SHAPE = DecoderShape(64, 16, 16, 1, 1, 1, 16, 1e-5)
_BLOCK_SIZE = _TILE_TOKENS = 16


class StubDevice(Device):
    name = "a stub"
    busy_until = 0.0

    def download(self, tensor):
        if (left := self.busy_until - time.monotonic()) > 0:
            time.sleep(left)
        return tensor


class StubDecoder:
    description, layers_run = "stub", 0

    def __init__(self, device):
        self._device = device
        self._logits = -torch.arange(1.0, 1 + SHAPE.vocab_size).log()  # as Zipf found of words

    def capture(self, cache, sequences):
        """Its presence is what marks kernels that queue their work."""

    def forward(self, batch, cache):
        _, array = lay_out(batch, _BLOCK_SIZE, _TILE_TOKENS)
        self._device.upload(array)
        self._device.busy_until = max(self._device.busy_until, time.monotonic()) + STEP_SECONDS
        self.layers_run += 1
        return torch.empty(len(batch.token_ids), 0)

    def logits(self, hidden):
        return self._logits.repeat(len(hidden), 1)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--port", type=int, required=True)
    listener = socket.create_server(("127.0.0.1", parser.parse_args().port), backlog=STREAMS)
    torch.set_num_threads(1)  # as beside a GPU
    shard = Shard(StubDecoder(device := StubDevice()), SHAPE, torch.float16, device)
    with (
        tempfile.TemporaryDirectory() as folder,
        patch.object(loading, "start_shards", lambda *_: ShardGroup(shard)),
    ):
        settings = EngineSettings(
            model=str(write_random_checkpoint(Path(folder), SHAPE, POSITIONS)),
            knobs={Knob.SEQUENCES: STREAMS, Knob.BUDGET: 8192, Knob.CHUNK: 8192},
            block_size=_BLOCK_SIZE,
            max_blocks=STREAMS * POSITIONS // _BLOCK_SIZE,
        )
        serve(settings, listener)


if __name__ == "__main__":
    main()
