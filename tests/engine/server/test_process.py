"""`setpoint serve`, seen from outside its process."""

import json
import re
import signal

import psutil
import pytest

from setpoint_engine.core.memory import MIB
from testkit.engines.checkpoints import write_checkpoint
from testkit.engines.serving import Http
from testkit.processes import running, wait_for


@pytest.mark.slow
def test_sigterm_lets_a_stream_end_whole(tiny_model):
    # Kubernetes sets this variable when a Service is named setpoint.
    with running(
        "serve", tiny_model, "--max-num-seqs", 1, env={"SETPOINT_PORT": "tcp://127.0.0.1:8000"}
    ) as engine:
        http = Http(engine.url)
        stream = http.openai.completions.create(
            model=tiny_model, prompt="Hi", max_tokens=2000, n=2, stream=True, extra_body={"ignore_eos": True}
        )
        next(stream)
        engine.process.send_signal(signal.SIGTERM)
        wait_for(lambda: http.call("GET", "/ready").status == 503, "it to stop being ready", every=0)
        assert http.complete().status == 503
        assert len(list(stream)) == 3999
        assert engine.process.wait(30) == 0
        assert re.search(r"Kernels: cpu \(\w+\), \d+ threads", engine.log)


def test_an_old_engine_that_restarts_in_a_rollout_takes_what_it_can_of_the_new_knobs(tiny_model):
    knobs = {"maxNumSeqs": 64, "maxNumBatchedTokens": 512, "chunkSize": 256, "gpuMemoryUtilization": 0.8}
    capacity = ("--capacity-num-seqs", 8, "--capacity-num-batched-tokens", 128)
    with running("serve", tiny_model, *capacity, env={"SETPOINT_KNOBS": json.dumps(knobs)}) as engine:
        assert list(Http(engine.url).knobs().values()) == [8, 128, 128, 0.8]


@pytest.mark.slow
def test_lowering_the_memory_knob_gives_memory_back(tmp_path):
    # 1 MiB a block, so that a few short prompts fill hundreds.
    model = write_checkpoint(
        tmp_path, num_hidden_layers=8, num_key_value_heads=4, head_dim=256, hidden_size=16
    )
    limit = 1024 * MIB
    with running("serve", model, "--memory-limit", limit) as engine:
        http, process = Http(engine.url), psutil.Process(engine.process.pid)
        prompts = [[3 + index] * 64 for index in range(200)]
        assert http.complete(prompt=prompts, max_tokens=1).status == 200
        assert 0.6 * limit < process.memory_info().rss < 0.9 * limit

        stream = http.openai.completions.create(
            model=str(model), prompt=prompts[0], max_tokens=100, stream=True, extra_body={"ignore_eos": True}
        )
        assert http.set_knobs(gpuMemoryUtilization=0.55).status == 200
        assert len(list(stream)) == 100
        wait_for(lambda: process.memory_info().rss < 0.55 * limit, "the memory to go back")
