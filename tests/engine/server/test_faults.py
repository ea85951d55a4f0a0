import json
import time

import openai
import pytest

from testkit.engines.serving import Gate, serving
from testkit.processes import wait_for

LONG = {"prompt": "Hello", "max_tokens": 4000, "ignore_eos": True}


@pytest.mark.parametrize("stream", [True, False])
def test_a_hang_up_frees_everything_whether_running_or_queued(tiny_model, stream):
    with serving(tiny_model, seqs=1) as server:
        gate = Gate(server.engine)
        connections = [server.send("POST", "/v1/completions", LONG | {"stream": stream}) for _ in range(2)]
        gate.allow(3)
        wait_for(lambda: server.load()[:2] == (1, 1), "one to run and one to wait")
        for connection in connections:
            connection.close()
        wait_for(lambda: server.engine.is_idle, "the hang-ups to be noticed")
        gate.open()
        wait_for(lambda: server.load() == (0, 0, 0), "the engine to empty")
        assert server.metric("vllm:generation_tokens_total") <= 4
        assert server.metric("vllm:request_success_total", finished_reason="abort") == 2


def test_a_full_queue_refuses_at_once_and_http_answers_during_a_step(tiny_model):
    with serving(tiny_model, seqs=1, max_waiting=2) as server:
        gate = Gate(server.engine)
        accepted = [server.send("POST", "/v1/completions", LONG | {"max_tokens": 2}) for _ in range(3)]
        wait_for(lambda: server.load()[:2] == (1, 2), "the queue to fill")
        refusal = server.complete()
        assert (refusal.status, refusal.getheader("Retry-After"), refusal.json["error"]["code"]) == (
            503,
            "1",
            "queue_full",
        )
        assert server.metric("setpoint_requests_refused_total") == 1
        assert [server.call("GET", path).status for path in ("/health", "/ready", "/v1/models")] == [200] * 3
        gate.open()
        assert [connection.getresponse().status for connection in accepted] == [200] * 3


def test_priority_orders_the_queue(tiny_model):
    with serving(tiny_model, seqs=1) as server:
        gate, connections = Gate(server.engine), []
        for length, priority in ((2, 0), (3, 5), (4, -5)):
            connections.append(
                server.send("POST", "/v1/completions", LONG | {"max_tokens": length, "priority": priority})
            )
            wait_for(lambda: server.load()[:2] == (1, len(connections) - 1), "it to arrive")
        gate.open()
        assert all(connection.getresponse().status == 200 for connection in connections)
        assert [record.output_tokens for record in server.engine.report({}).requests] == [2, 4, 3]


def test_a_request_that_can_never_fit_is_refused_and_the_next_is_served(tiny_model):
    with serving(tiny_model, max_blocks=8) as server:
        refusal = server.complete(prompt=[5] * 200)
        assert (refusal.status, "at most 128 tokens" in refusal.text) == (400, True)
        assert server.complete().status == 200


def test_a_runner_that_raises_fails_health_and_its_open_requests(tiny_model):
    with serving(tiny_model) as server:
        server.engine.model.decoder.forward = lambda *_: 1 / 0
        with pytest.raises(openai.APIError, match="the step loop failed"):
            list(server.openai.completions.create(model="tiny", prompt="Hi", stream=True))
        assert [server.call("GET", path).status for path in ("/health", "/ready")] == [503, 503]
        assert server.complete().status == 503


def test_a_runner_that_blocks_fails_health_and_its_open_requests(tiny_model, caplog):
    with serving(tiny_model, stall_seconds=0.3) as server:
        gate = Gate(server.engine)
        response = server.complete()
        assert (response.status, "no progress" in response.text) == (500, True)
        assert server.call("GET", "/health").status == 503 and "a step has made no progress" in caplog.text
        gate.open()
        wait_for(lambda: server.call("GET", "/health").status == 200, "it to recover")


def test_a_step_that_is_merely_slow_stays_healthy(tiny_model):
    with serving(tiny_model, stall_seconds=0.5, kernels="reference") as server:
        decoder = server.engine.model.decoder
        forward, health = decoder.forward, []

        def crawl(*arguments):
            for _ in range(30):
                time.sleep(0.04)
                decoder.layers_run += 1
                health.append(server.call("GET", "/health").status)
            return forward(*arguments)

        decoder.forward = crawl
        assert json.loads(server.complete(max_tokens=1).text)["usage"]["completion_tokens"] == 1
        assert set(health) == {200}
