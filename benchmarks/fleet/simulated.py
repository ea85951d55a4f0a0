"""Engines with the real server and scheduler, and the twin's clock in place of the model; and a gateway.

At a `scale` above 1, each token stands for that many, and time runs that many times faster. A step then
stands for `scale` steps of the same shape, so the load on a replica is what the trace would put on it.
"""

import gc
import multiprocessing
import socket
import tempfile
import time
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import transformers

from setpoint_engine.model.sampling.row import Token
from setpoint_engine.server.serve import Server
from setpoint_gateway.config import GatewayConfig
from setpoint_tuner.profiles import load_profile
from testkit.engines.checkpoints import write_checkpoint
from testkit.engines.serving import make_engine
from testkit.processes import running, status_of, wait_for

transformers.logging.disable_progress_bar()
gc.freeze()  # a full collection would otherwise walk all of torch, in an engine or in the clients

_ANY_TOKEN = Token(100)
_LONGEST_REQUEST = 16384
_MOST_LAG_SECONDS = 0.05

# Forked from one process that has imported torch, an engine starts in a moment.
_processes = multiprocessing.get_context("forkserver")
_processes.set_forkserver_preload([__name__])


@dataclass(frozen=True)
class Hardware:
    profile: str = "llama2-70b-8xh100"
    max_num_seqs: int = 32
    scale: int = 1
    slowdown: float = 1
    names: tuple[str, ...] = ()  # that each engine answers to

    def __str__(self):
        scaling = f"; lengths and times divided by {self.scale}" if self.scale > 1 else ""
        return (
            f"Simulated: the real server and scheduler on the clock of {self.profile}, "
            f"maxNumSeqs {self.max_num_seqs}{scaling}."
        )

    @property
    def cache_tokens(self):
        memory = load_profile(self.profile).config.memory
        blocks = (0.9 * memory.total_bytes - memory.fixed_bytes) // memory.bytes_per_block
        return int(blocks * memory.block_size / self.scale)


def _serve(checkpoint, hardware, listener):
    cost, scale = load_profile(hardware.profile).cost, hardware.scale
    engine = make_engine(
        checkpoint,
        seqs=hardware.max_num_seqs,
        max_blocks=hardware.cache_tokens // 16,
        kernels="reference",
        threads=1,
        served_model_names=hardware.names,
    )

    step_end = 0.0

    def execute(plan, _samplers):
        nonlocal step_end
        tokens = {chunk.request_id: _ANY_TOKEN for chunk in plan.chunks if chunk.samples}
        if plan.chunks:
            contexts = (scale * plan.prefill_context, scale * plan.decode_context)
            seconds = cost.seconds(plan.prefill_tokens, plan.decodes, len(tokens), *contexts)
            # The profile's times are of whole steps, so the server's own work falls within them.
            step_end = (step_end or time.monotonic()) + seconds * hardware.slowdown
            time.sleep(max(0, step_end - time.monotonic()))
        if not plan.chunks or time.monotonic() > step_end + _MOST_LAG_SECONDS:
            step_end = 0.0
        return tokens

    engine.steps.runner.execute = execute
    Server(engine).run([listener])


class Engines:
    def __init__(self, hardware, checkpoint):
        self.serving = {}  # processes by URL
        self._hardware, self._checkpoint = hardware, checkpoint

    def add(self):
        # Bound but not yet listening, so that a probe is refused while it loads.
        with socket.socket() as listener:
            listener.bind(("127.0.0.1", 0))
            process = _processes.Process(target=_serve, args=(self._checkpoint, self._hardware, listener))
            process.start()
            self.serving[f"http://127.0.0.1:{listener.getsockname()[1]}"] = process


@contextmanager
def engines(hardware, count):
    with tempfile.TemporaryDirectory() as folder:
        fleet = Engines(hardware, write_checkpoint(folder, max_position_embeddings=_LONGEST_REQUEST))
        try:
            for _ in range(count):
                fleet.add()
            wait_for(lambda: all(status_of(f"{url}/ready") == 200 for url in fleet.serving), "the engines")
            yield fleet
        finally:
            for process in fleet.serving.values():
                process.kill()
                process.join()


@contextmanager
def gateway(urls, *, env=None, **settings):
    """The real `setpoint gateway`."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "gateway.json")
        path.write_text(GatewayConfig(engines=list(urls), **settings).model_dump_json())
        with running("gateway", "--config", path, env=env) as process:
            yield process
