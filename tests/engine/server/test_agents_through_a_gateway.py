"""A gateway charges for calls and thinking, and times them, as it does text."""

import asyncio
import json
import threading

import pytest

from setpoint_engine.server.sharing.visits import SCHEMA_BYTES_PER_TOKEN
from testkit.engines.agents import FAMILIES, Script, events_of, flat, function, write_agent
from testkit.engines.gateways import gateway_for, tenant
from testkit.engines.serving import Http, serving
from testkit.processes import ADMIN_TOKEN, eventually

CLOCK, ASK = function("clock", zone={"type": "string"}), [{"role": "user", "content": "Time?"}]
BODIES = {
    "/v1/chat/completions": {"messages": ASK, "tools": [CLOCK]},
    "/v1/responses": {"input": ASK, "tools": [flat(CLOCK)]},
}
WISH = "<think>Ask.</think>" + FAMILIES["hermes"].write([("clock", '{"zone": "CET"}')])


@pytest.fixture(scope="module")
def engine(tmp_path_factory):
    with serving(write_agent(tmp_path_factory.mktemp("hermes"), "hermes")) as served:
        served.script = Script(served.engine)
        served.script.wish(WISH)
        yield served


def call(gateway, method, path, body=None, token="sk-a"):
    return asyncio.to_thread(Http(gateway.url).call, method, path, body, token=token)


async def outcomes(gateway, which):
    return (await call(gateway, "GET", "/admin/outcomes", token=ADMIN_TOKEN)).json[which]


async def test_each_api_is_charged_the_engines_own_count_and_tools_are_compiled_once(engine, tmp_path):
    async with gateway_for(tmp_path, [engine.url], tenants=[tenant("a")]) as gateway:
        prompt = (await call(gateway, "POST", "/tokenize", BODIES["/v1/chat/completions"])).json["count"]
        for path, body in BODIES.items():
            for stream in (False, True):
                response = await call(gateway, "POST", path, body | {"stream": stream})
                assert (response.status, "\n:" in response.text) == (200, False)
        assert events_of(response)[-1]["response"]["output"][-1]["name"] == "clock"
        assert (await call(gateway, "GET", "/tokenizer_info")).json["eos_token"] == "</s>"

        output = len(engine.engine.model.tokenizer.encode(WISH, add_special_tokens=False)) + 1
        schemas = json.dumps({"clock": [CLOCK["function"]["parameters"], False]}, separators=",:")
        compiling = len(schemas) // SCHEMA_BYTES_PER_TOKEN
        charged = [
            (each["ending"], each["prompt_tokens"], each["output_tokens"])
            for each in await outcomes(gateway, "ended")
        ]
        assert charged == [("ok", prompt + compiling, output)] + [("ok", prompt, output)] * 3


@pytest.mark.parametrize("path", BODIES)
async def test_a_token_that_shows_nothing_is_the_first_and_is_charged_if_the_client_leaves(
    engine, tmp_path, path, monkeypatch
):
    execute, may_go_on = engine.engine.steps.runner.execute, threading.Event()

    def stall_after_one_token(plan, samplers):
        if plan.decodes:
            may_go_on.wait(60)
        return execute(plan, samplers)

    monkeypatch.setattr(engine.engine.steps.runner, "execute", stall_after_one_token)
    async with gateway_for(tmp_path, [engine.url], tenants=[tenant("a")]) as gateway:
        client = Http(gateway.url)

        def report():
            return client.call("GET", "/admin/outcomes", token=ADMIN_TOKEN).json

        connection = client.send("POST", path, BODIES[path] | {"stream": True}, token="sk-a")
        await eventually(lambda: any(each["first_token"] for each in report()["open"]), "a first token")
        connection.close()
        await eventually(lambda: engine.engine.is_idle, "the engine to hear of the hang-up")
        may_go_on.set()
        (ended,) = await eventually(lambda: report()["ended"], "the bill")
        assert (ended["ending"], ended["output_tokens"]) == ("abandoned", 2)
