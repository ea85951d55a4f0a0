import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import psutil
import pytest
import torch

from setpoint_engine.core.errors import SettingError
from setpoint_engine.kernels.cpu import CpuDecoder
from setpoint_engine.kernels.device import Device
from setpoint_engine.kernels.interface import DecoderShape, FlatBatch, Span
from setpoint_engine.kernels.library import load_library
from setpoint_engine.kernels.ranks import Ranks
from setpoint_engine.kernels.weights import widened
from setpoint_engine.model.families import read_architecture
from setpoint_engine.model.loading.adapters import read_adapter
from setpoint_engine.model.loading.checkpoint import Checkpoint
from setpoint_engine.model.loading.description import describe
from setpoint_engine.model.loading.weights import shard_shape
from setpoint_engine.model.parallel.group import ShardGroup
from setpoint_engine.model.parallel.shard import Shard
from setpoint_engine.model.runner import Runner
from testkit.engines.checkpoints import write_adapter, write_checkpoint
from testkit.engines.serving import Http, make_engine, serving
from testkit.processes import running, status_of, wait_for

REQUEST = {
    "prompt": [[5, 200, 9], [260, 7]],
    "max_tokens": 4,
    "ignore_eos": True,
    "logprobs": 0,
    "echo": True,
}
# Stands in for NCCL, which never returns from the interpreter's teardown.
FAILING_AT_TEARDOWN = """
import os, sys
from setpoint_cli.main import main
sys.trap = type("Trap", (), {"__del__": lambda _, leave=os._exit: leave(9)})()
main()
"""


def answers(server):
    return [choice["logprobs"] for choice in server.complete(**REQUEST).json["choices"]]


def has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@pytest.mark.parametrize(
    ("kernels", "overrides"),
    [
        ("cpu", {"attention_bias": True, "vocab_size": 271, "intermediate_size": 101}),
        ("reference", {"num_key_value_heads": 1, "tie_word_embeddings": True}),
        ("triton", {"attention_bias": True, "num_hidden_layers": 1}),
    ],
)
@pytest.mark.slow
def test_two_ranks_answer_as_one_does_until_one_dies(tmp_path, kernels, overrides):
    model = write_checkpoint(tmp_path, **overrides)
    with serving(model) as alone:
        expected = answers(alone)
    # So few blocks that one of the two is swapped out and back.
    pool = "--block-size 1 --num-gpu-blocks-override 8 --preemption-mode swap --max-model-len 8"
    flags = ["--tensor-parallel-size", 2, "--kernels", kernels, *pool.split()]
    command = [sys.executable, "-c", FAILING_AT_TEARDOWN]
    with running("serve", model, *flags, command=command, env={"TMPDIR": str(tmp_path)}) as engine:
        http = Http(engine.url)
        for ours, theirs in zip(answers(http), expected, strict=True):
            assert ours["tokens"] == theirs["tokens"]
            assert ours["token_logprobs"][1:] == pytest.approx(theirs["token_logprobs"][1:], abs=1e-4)
        assert http.metric("setpoint_preemptions_total", kind="swap") > 0

        (follower,) = psutil.Process(engine.process.pid).children()
        if kernels == "cpu":  # midway through a step
            follower.suspend()
            waiting = http.send("POST", "/v1/completions", REQUEST)
            wait_for(lambda: http.load()[0], "the request to start")
            follower.kill()
            assert waiting.getresponse().status == 500
        elif kernels == "reference":  # while idle
            follower.kill()
        else:
            engine.process.kill()
            wait_for(lambda: has_ended(follower), "rank 1 to end with rank 0")
            return
        wait_for(lambda: status_of(f"{engine.url}/health") == 503, "health to fail")
        wait_for(lambda: "rank 1 has exited" in http.call("GET", "/health").text, "the rank to be named")
        assert list(tmp_path.glob("setpoint-ranks-*"))
        engine.process.terminate()
        assert engine.process.wait(60) == 2 and "error: " in engine.log
        assert not list(tmp_path.glob("setpoint-ranks-*"))


@pytest.mark.parametrize(
    ("family", "overrides"),
    [
        ("granitemoe", {"intermediate_size": 20}),
        ("gemma3_text", {"head_dim": 16}),
        ("phi3", {"pad_token_id": 0}),
    ],
)
def test_two_ranks_divide_experts_fused_matrices_and_adapters(tmp_path, family, overrides):
    """Each rank is a thread here, and a barrier stands for the collective."""
    base = write_checkpoint(tmp_path / "base", family, **overrides)
    reference = write_adapter(tmp_path / "adapter", base, target_modules=".*attn.*_proj|.*mlp.*_proj")
    checkpoint, prompt = Checkpoint(str(base)), list(range(3, 260, 20))
    architecture = read_architecture(describe(checkpoint).config)
    adapter = read_adapter(make_engine(base).model, str(tmp_path / "adapter"))
    meeting, partials = threading.Barrier(2, timeout=60), {}

    class ThreadRanks(Ranks):
        def sum(self, partial):
            partials[self.rank] = partial.clone()
            meeting.wait()
            partial.copy_(partials[0] + partials[1])
            meeting.wait()
            return partial

    def logits(rank):
        ranks = ThreadRanks(rank, 2)
        shape, program = (
            shard_shape(architecture.shape, ranks),
            architecture.read(checkpoint, torch.float32, 16, ranks),
        )
        decoder = CpuDecoder(shape, program, load_library(), 1, ranks)
        decoder.attach(1, adapter.weights)
        batch = FlatBatch.of([Span(prompt, 0, [0], adapter=1)])
        return decoder.logits(decoder.forward(batch, torch.zeros(2, *shape.block_shape(16))))

    with ThreadPoolExecutor(2) as threads, torch.no_grad():
        ours = torch.cat(list(threads.map(logits, range(2))), dim=1)
        torch.testing.assert_close(ours, reference(torch.tensor([prompt])).logits[0], atol=5e-4, rtol=0)


def test_a_rank_that_dies_while_starting_is_not_waited_for():
    process, collective = SimpleNamespace(poll=lambda: None), threading.Event()
    shards = ShardGroup(None, (SimpleNamespace(rank=1, process=process, stop=collective.set),))
    assert shards.while_starting(lambda: 7) == 7
    with pytest.raises(ZeroDivisionError):
        shards.while_starting(lambda: 1 / 0)
    process.poll = lambda: -9
    with pytest.raises(SettingError, match="rank 1 has exited with code -9 while starting"):
        shards.while_starting(collective.wait)


class CachingDevice(Device):
    """Like torch on a GPU, it keeps what was dropped, and reuses a piece only if that is large enough."""

    def __init__(self):
        self.pieces, self.in_use = [], weakref.WeakValueDictionary()

    def reserve(self, size):
        if size > max(self.pieces, default=0):
            self.pieces.append(size)
        self.in_use[size] = tensor = super().reserve(size)
        return tensor

    def release_unused(self):
        self.pieces = list(self.in_use)


def one_of_two_ranks(device):
    decoder = SimpleNamespace(capture=lambda *_: None)
    shard = Shard(decoder, DecoderShape(1, 1, 1, 1, 1, 1, 2, 0), torch.float32, device, Ranks(0, 2), 1)
    shard.capture(1, 1)
    shard.open_pools(1, 0, 0)
    return shard


def test_checking_for_room_holds_one_workspace_however_steps_grow():
    shard = one_of_two_ranks(device := CachingDevice())
    for size in (1000, 1010, 1005, 1020, 1001):
        assert shard.prepare(FlatBatch.of([Span([0], 0, [0])]), size)
    assert device.pieces == [1020]


def test_a_pool_that_fills_the_device_leaves_a_step_its_workspace(monkeypatch):
    shard = one_of_two_ranks(device := CachingDevice())
    add_slab, room = shard.cache._add_slab, 1000  # in blocks of one byte

    def until_full(blocks):
        if shard.cache.capacity + blocks + sum(device.in_use) > room:
            raise torch.OutOfMemoryError
        add_slab(blocks)

    monkeypatch.setattr(shard.cache, "_add_slab", until_full)
    assert 500 < Runner(ShardGroup(shard), 1, (399, 1)).resize(room + 1) <= room - 400
    assert not device.pieces


def test_each_rank_holds_only_its_share(tiny_model):
    checkpoint = Checkpoint(tiny_model)
    architecture = read_architecture(checkpoint.json("config.json"))

    def matrix_bytes(ranks):
        weights = architecture.read(checkpoint, torch.float32, 2, ranks)
        matrices = [
            weights.embedding,
            weights.head,
            *(w for each in weights.projections for w in each.weights),
        ]
        return sum(widened(each.read(), torch.float32).untyped_storage().nbytes() for each in matrices)

    assert [matrix_bytes(Ranks(rank, 2)) for rank in (0, 1)] == [matrix_bytes(Ranks()) / 2] * 2
