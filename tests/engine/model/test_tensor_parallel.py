import psutil
import pytest
import torch

from setpoint_engine.kernels.ranks import Ranks
from setpoint_engine.model.checkpoint import Checkpoint
from setpoint_engine.model.families import read_architecture
from setpoint_engine.model.weights import read_weights
from tests.support.checkpoints import write_checkpoint
from tests.support.engines import Http, serving
from tests.support.processes import running, status_of, wait_for

REQUEST = {
    "prompt": [[5, 200, 9], [260, 7]],
    "max_tokens": 4,
    "ignore_eos": True,
    "logprobs": 0,
    "echo": True,
}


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
def test_two_ranks_answer_as_one_does_until_one_dies(tmp_path, kernels, overrides):
    model = write_checkpoint(tmp_path, **overrides)
    with serving(model) as alone:
        expected = answers(alone)
    # So few blocks that one of the two is swapped out and back.
    pool = "--block-size 1 --num-gpu-blocks-override 8 --preemption-mode swap --max-model-len 8"
    with running("serve", model, "--tensor-parallel-size", 2, "--kernels", kernels, *pool.split()) as engine:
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


def test_each_rank_holds_only_its_share(tiny_model):
    checkpoint = Checkpoint(tiny_model)
    architecture = read_architecture(checkpoint.json("config.json"))

    def matrix_bytes(ranks):
        weights = read_weights(checkpoint, architecture, torch.float32, 2, ranks)
        matrices = [
            getattr(layer, name) for layer in weights.layers for name in ("qkv", "out", "gate", "up", "down")
        ]
        return sum(each.untyped_storage().nbytes() for each in (weights.embedding, weights.head, *matrices))

    assert [matrix_bytes(Ranks(rank, 2)) for rank in (0, 1)] == [matrix_bytes(Ranks()) / 2] * 2
