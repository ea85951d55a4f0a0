"""The plugin's adapter routes, on a vLLM that serves a tiny model."""

import json

import pytest

from setpoint_operator.runtimes.plugin import write_plugin
from setpoint_vllm import MIDDLEWARE, SCHEDULER
from testkit.engines.checkpoints import write_adapter, write_checkpoint
from testkit.engines.serving import Http
from testkit.engines.vllm import VLLM, serving_variables
from testkit.processes import ADMIN_TOKEN, running

pytestmark = pytest.mark.timeout(1800)
PROMPT, TOKENS = list(range(10, 210)), 8
TARGETS = {"target_modules": ["q_proj", "v_proj", "down_proj"], "r": 8, "lora_alpha": 64}


def test_adapters_come_and_go_under_a_running_request(tmp_path):
    base = write_checkpoint(tmp_path / "base", hidden_size=128, intermediate_size=128, num_attention_heads=2)
    first, second = tmp_path / "first", tmp_path / "second"
    write_adapter(first, base, seed=1, **TARGETS)
    write_adapter(second, base, seed=2, **TARGETS)
    write_adapter(too_wide := tmp_path / "wide", base, **TARGETS | {"r": 32})
    flags = [
        *(
            f"--middleware={MIDDLEWARE}",
            f"--scheduler-cls={SCHEDULER}",
        ),
        *("--served-model-name=tiny", "--host=127.0.0.1", "--dtype=bfloat16", "--enforce-eager"),
        *("--enable-lora", "--enable-prompt-tokens-details"),
    ]
    env = serving_variables() | {"PYTHONPATH": str(write_plugin(tmp_path))}
    with running("serve", base, *flags, command=[VLLM], env=env) as vllm:
        engine = Http(vllm.url)

        def answer(model):
            fields = {"prompt": PROMPT, "max_tokens": TOKENS, "temperature": 0, "logprobs": 0, "timeout": 900}
            body = engine.openai.completions.create(model=model, extra_body={"ignore_eos": True}, **fields)
            details = body.usage.prompt_tokens_details
            return body.choices[0].logprobs.token_logprobs, details.cached_tokens if details else 0

        states = engine.set_adapters(a=first, b=second, missing=tmp_path, wide=too_wide)
        assert states == {"a": "Ready", "b": "Ready", "missing": "Failed", "wide": "Failed"}
        assert "max_lora_rank" in engine.adapters()["wide"]["message"]
        assert {each.id for each in engine.openai.models.list()} == {"tiny", "a", "b"}
        answers = {name: answer(name)[0] for name in ("tiny", "a", "b")}
        assert len(set(map(tuple, answers.values()))) == 3
        assert answer("a")[1] > 0

        body = {"model": "b", "prompt": PROMPT, "max_tokens": 100, "ignore_eos": True, "stream": True}
        connection = engine.send("POST", "/v1/completions", body)
        connection.sock.settimeout(900)
        stream = connection.getresponse()
        stream.readline()
        assert engine.set_adapters(a=second) == {"a": "Ready"}
        assert (engine.complete(model="b").status, answer("a")[1]) == (404, 0)
        *_, last, done = stream.read().strip().split(b"\n\n")
        assert (json.loads(last[6:])["choices"][0]["finish_reason"], done) == ("length", b"data: [DONE]")
        assert engine.call("GET", "/admin/model", token=ADMIN_TOKEN).json == {"commit": None}
