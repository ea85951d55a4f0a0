"""Adapters come and go while the engine serves."""

import json
import threading

import pytest
import torch

from setpoint_engine.core.errors import SettingError
from setpoint_engine.server import adapters
from testkit.engines.checkpoints import write_adapter
from testkit.engines.serving import Gate, make_engine, serving
from testkit.processes import ADMIN_TOKEN, wait_for

PROMPT, TOKENS = list(range(10, 50)), 12


@pytest.fixture(scope="module")
def tuned(tiny_model, tmp_path_factory):
    """Two adapters' folders, each with PEFT's greedy tokens."""
    made = []
    for seed in (1, 2):
        folder = tmp_path_factory.mktemp("adapter")
        model = write_adapter(folder, tiny_model, seed=seed)
        tokens = model.generate(
            torch.tensor([PROMPT]), max_new_tokens=TOKENS, do_sample=False, eos_token_id=None
        )
        made.append((folder, tokens[0, len(PROMPT) :].tolist()))
    return made


def body_for(model):
    fields = {"prompt": PROMPT, "max_tokens": TOKENS, "ignore_eos": True, "return_token_ids": True}
    return fields | {"model": model, "temperature": 0}


def tokens_of(server, model):
    response = server.complete(**body_for(model))
    assert response.json["model"] == model
    return response.json["choices"][0]["token_ids"]


def test_the_requests_model_chooses_an_adapter_and_a_bad_one_fails_alone(tiny_model, tuned, tmp_path):
    (first, first_tokens), (second, second_tokens) = tuned
    with serving(tiny_model, adapters={"a": str(first)}) as server:
        base = tokens_of(server, "tiny")
        assert tokens_of(server, "a") == first_tokens != base
        states = server.set_adapters(bad=tmp_path, a=first, b=second, tiny=second)
        assert states == {"bad": "Failed", "a": "Ready", "b": "Ready", "tiny": "Failed"}
        assert "adapter_config.json" in server.adapters()["bad"]["message"]
        assert [tokens_of(server, name) for name in ("tiny", "a", "b")] == [base, first_tokens, second_tokens]
        cards = [(each.id, each.parent) for each in server.openai.models.list()]
        assert cards == [("tiny", None), ("a", "tiny"), ("b", "tiny")]
        assert server.complete(model="bad").json["error"]["code"] == "model_not_found"

        write_adapter(tmp_path, tiny_model, seed=1)
        assert server.set_adapters(bad=tmp_path, a=second) == {"bad": "Ready", "a": "Ready"}
        assert [tokens_of(server, name) for name in ("bad", "a")] == [first_tokens, second_tokens]
        assert server.complete(model="b").status == 404


def test_a_dropped_adapter_finishes_its_requests_and_then_gives_its_memory_back(tiny_model, tuned):
    (folder, expected), _ = tuned
    with serving(tiny_model) as server:
        pool = server.engine.steps.scheduler.kv.pool
        blocks = pool.limit
        server.set_adapters(a=folder)
        assert pool.limit < blocks
        gate = Gate(server.engine)
        running = server.send("POST", "/v1/completions", body_for("a"))
        gate.allow(3)
        wait_for(lambda: gate.arrivals > 3, "the request to be under way")
        assert (server.set_adapters(), server.complete(model="a").status) == ({}, 404)
        gate.open()
        assert json.load(running.getresponse())["choices"][0]["token_ids"] == expected
        wait_for(lambda: pool.limit == blocks, "the adapter's memory to come back")


def test_a_slow_load_holds_up_nothing_and_can_be_taken_back(tiny_model, tuned, monkeypatch):
    (slow, _), (quick, expected) = tuned
    read, may_go_on = adapters.read_adapter, threading.Event()

    def read_slowly(model, source):
        if source == str(slow):
            may_go_on.wait(60)
        return read(model, source)

    monkeypatch.setattr(adapters, "read_adapter", read_slowly)
    with serving(tiny_model) as server:
        blocks = server.engine.steps.scheduler.kv.pool.limit
        for sources in ({"a": slow, "b": quick}, {"a": quick, "b": quick}):
            wanted = [{"name": name, "model": str(source)} for name, source in sources.items()]
            answer = json.loads(server.call("PUT", "/admin/adapters", wanted, token=ADMIN_TOKEN).text)
            assert answer[0] == wanted[0] | {"state": "Loading", "message": ""}
            wait_for(lambda: server.adapters()["b"]["state"] == "Ready", "the other to load")
            assert (server.complete(model="a").status, tokens_of(server, "b")) == (503, expected)
        may_go_on.set()
        server.set_adapters(a=quick)
        assert tokens_of(server, "a") == expected
        server.set_adapters()
        wait_for(lambda: server.engine.steps.scheduler.kv.pool.limit == blocks, "every adapter to be let go")


@pytest.mark.parametrize(
    "wanted",
    [
        {},
        [{"name": "a"}],
        [{"name": "a", "model": "x"}] * 2,
        [{"name": "a" * 300, "model": "x"}],
        [None] * 300,
    ],
    ids=lambda wanted: str(wanted)[:30],
)
def test_a_wrong_list_changes_nothing(server, tuned, wanted):
    server.set_adapters(kept=tuned[0][0])
    assert server.call("PUT", "/admin/adapters", wanted, token=ADMIN_TOKEN).status == 400
    assert list(server.adapters()) == ["kept"]


def test_a_bad_adapter_among_the_flags_stops_the_start(tiny_model, tmp_path):
    with pytest.raises(SettingError, match=r"--lora-modules bad: .*adapter_config\.json"):
        make_engine(tiny_model, adapters={"bad": str(tmp_path)})
