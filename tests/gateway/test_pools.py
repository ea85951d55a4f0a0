"""One gateway for several deployments, canaries and adapters: real sockets, and engines that do as told."""

import asyncio
import json
from collections import Counter
from contextlib import AsyncExitStack

import pytest
from aiohttp import web
from openai import AsyncOpenAI, NotFoundError

from setpoint_gateway.config import Canary, GatewayConfig, PoolConfig, Waking
from setpoint_gateway.demand import read_demand
from setpoint_gateway.engines.canary import Split
from testkit.engines.gateways import ADMIN, fake_server, gateway_for, key_of, tenant
from testkit.processes import ADMIN_TOKEN, eventually

TRACEPARENT = "00-0af7651916cd43dd8448eb211c80319c-b7ad6b7169203331-01"


class Engine:
    def __init__(self):
        self.status, self.adapters, self.seen, self.may_answer = 200, {}, [], asyncio.Event()
        self.may_answer.set()

    async def handle(self, request):
        if request.path == "/admin/adapters":
            return web.json_response(
                [{"name": name, "state": state} for name, state in self.adapters.items()]
            )
        if request.method != "POST":
            return web.Response(status=404)
        self.seen.append((await request.json(), request.headers))
        await self.may_answer.wait()
        answer = {"choices": [{"text": self.url}], "usage": {"prompt_tokens": 30, "completion_tokens": 20}}
        if self.status == 404:
            answer = {"error": {"message": "The model `legal` does not exist."}}
        return web.json_response(answer, status=self.status)


@pytest.fixture
async def engines():
    async with AsyncExitStack() as stack:
        made = [Engine() for _ in range(2)]
        for engine in made:
            engine.url = await stack.enter_async_context(fake_server(engine.handle))
        yield made


def pool(name, *engines, **fields):
    return PoolConfig(
        **{"name": name, "model": name, "admin_token": f"token-{name}"} | fields,
        engines=[e.url for e in engines],
    )


async def ask(session, gateway, who=None, headers=None, **body):
    url, headers = f"{gateway.url}/v1/completions", key_of(who) | (headers or {})
    async with session.post(url, json={"prompt": "a secret prompt"} | body, headers=headers) as reply:
        reply.answer = await reply.json()
        return reply


async def test_naming_the_model_mends_no_body_that_was_cut_short_and_breaks_no_empty_one(
    engines, tmp_path, session
):
    chat, code = engines
    async with gateway_for(tmp_path, [], ready=2, pools=[pool("chat", chat), pool("code", code)]) as gateway:
        for body, status in {'{"prompt": "Hi", "max_tokens": 10': 400, "": 400, "{ }": 200}.items():
            async with session.post(f"{gateway.url}/v1/completions?model=chat", data=body) as reply:
                assert reply.status == status
    assert [body for body, _ in chat.seen] == [{"model": "chat"}]


async def test_a_tenant_sees_and_reaches_only_its_models_under_one_quota(engines, tmp_path, session):
    chat, code = engines
    chat.adapters = {"legal": "Ready"}
    asleep = pool("rare", waking=Waking(hold_seconds=60, model="rare"))
    pools = [pool("chat", chat, adapters=["legal"]), pool("code", code, model="org/coder"), asleep]
    tenants = [tenant("all", requests_per_minute=3), tenant("few", models=["code", "legal"])]
    async with gateway_for(tmp_path, [], ready=2, pools=pools, tenants=tenants) as gateway:
        everyone, few = (
            AsyncOpenAI(base_url=f"{gateway.url}/v1", api_key=f"sk-{name}", max_retries=0)
            for name in ("all", "few")
        )
        async with everyone, few:
            assert [each.id async for each in everyone.models.list()] == [
                "chat",
                "legal",
                "org/coder",
                "rare",
            ]
            assert [each.id async for each in few.models.list()] == ["legal", "org/coder"]
            assert (await few.models.retrieve("org/coder")).id == "org/coder"
            with pytest.raises(NotFoundError, match="use legal, org/coder"):
                await few.models.retrieve("chat")
        forbidden, absent = [await ask(session, gateway, "few", model=name) for name in ("chat", "nothing")]
        assert (forbidden.status, forbidden.answer) == (404, absent.answer) and not chat.seen
        served = [
            await ask(session, gateway, "all", model=name)
            for name in ("legal", "org/coder", "chat", "org/coder")
        ]
        assert [each.answer["choices"][0]["text"] for each in served[:3]] == [chat.url, code.url, chat.url]
        assert served[3].status == 429
        assert (chat.seen[0][1]["Authorization"], code.seen[0][1]["Authorization"]) == (
            "Bearer token-chat",
            "Bearer token-code",
        )
        async with session.get(f"{gateway.url}/metrics", headers=ADMIN) as reply:
            assert 'tenant_requests_total{ending="ok",pool="chat",tenant="all"} 2.0' in await reply.text()


async def test_a_body_too_large_to_parse_or_with_no_model_reaches_only_what_was_allowed(
    engines, tmp_path, session
):
    (chat, code), many = engines, [[]] * 20_000
    chat.adapters = {"legal": "Ready"}
    pools, tenants = (
        [pool("chat", chat, adapters=["legal"]), pool("code", code)],
        [tenant("a", models=["legal", "code"]), tenant("b")],
    )
    async with gateway_for(tmp_path, [], ready=2, pools=pools, tenants=tenants) as gateway:
        assert (await ask(session, gateway, "a", prompt=many, inner={"model": "legal"})).status == 200
        assert chat.seen[0][0]["model"] == "legal"
        assert (
            await ask(session, gateway, "a", prompt=many, inner={"model": "code"}, model="chat")
        ).status == 200
        assert [body["model"] for body, _ in code.seen] == ["code"] and len(chat.seen) == 1
        assert [(await ask(session, gateway, who)).status for who in "ab"] == [200, 400]


async def test_leaving_cuts_no_request_and_a_token_opens_only_its_own_outcomes(engines, tmp_path, session):
    async def outcomes(token):
        async with session.get(
            f"{gateway.url}/admin/outcomes", headers={"Authorization": f"Bearer {token}"}
        ) as reply:
            return len((await reply.json())["open"]) if reply.status == 200 else reply.status

    chat, code = engines
    chat.may_answer.clear()
    async with gateway_for(tmp_path, [], ready=2, pools=[pool("chat", chat), pool("code", code)]) as gateway:
        held = asyncio.create_task(ask(session, gateway, model="chat"))
        await eventually(lambda: chat.seen, "the request to start")
        assert [await outcomes(each) for each in ("token-chat", "token-code", "wrong", ADMIN_TOKEN)] == [
            1,
            0,
            401,
            400,
        ]
        gateway.configure(GatewayConfig(pools=[pool("code", code)]))
        assert [(await ask(session, gateway, model=name)).status for name in ("chat", "code")] == [404, 200]
        chat.may_answer.set()
        assert (await held).status == 200


async def test_a_request_waits_for_its_adapter_and_holds_up_no_other(engines, tmp_path, session):
    first, second = engines
    first.adapters, second.adapters = ({"legal": "Loading", "bad": "Failed"} for _ in range(2))
    async with gateway_for(tmp_path, [first.url, second.url], adapters=["legal", "bad"]) as gateway:
        held = asyncio.create_task(ask(session, gateway, model="legal"))
        await eventually(lambda: gateway.dispatcher.queue.length, "it to wait")
        assert (await ask(session, gateway)).status == 200 and not held.done()
        assert (await ask(session, gateway, model="bad")).answer["error"]["code"] == "adapter_not_loaded"
        second.adapters["legal"] = "Ready"
        assert (await held).answer["choices"][0]["text"] == second.url


@pytest.mark.parametrize(
    ("canarys", "stables", "failures"), [(500, 200, 1), (400, 200, 1), (400, 400, 0), (200, 200, 0)]
)
async def test_a_canarys_failure_is_recorded_and_its_client_is_served(
    engines, tmp_path, session, canarys, stables, failures
):
    stable, canary = engines
    stable.status, canary.status = stables, canarys
    async with gateway_for(
        tmp_path, [stable.url], canary=Canary(engines=[canary.url], percent=100)
    ) as gateway:
        await eventually(lambda: gateway.fleet.canaries, "the canary")
        assert (await ask(session, gateway)).status == stables and len(canary.seen) == 1
        lost = [
            (each.engine, each.counted) for each in gateway.outcomes.report().ended if each.ending == "failed"
        ]
        assert lost == [(canary.url, False)] * failures


def test_a_conversation_keeps_to_one_side_on_every_gateway_and_a_common_opening_is_shared_out():
    def takes(split, *texts):
        turns = [
            {"role": ("user", "assistant")[index % 2], "content": text} for index, text in enumerate(texts)
        ]
        body = json.dumps(
            {"messages": [{"role": "system", "content": f"It is {len(turns)} o'clock."}, *turns]}
        )
        return split.takes(read_demand(body.encode(), "tenant").conversation, 10)

    one, other = Split(), Split()
    firsts = [takes(one, f"Question {n}") for n in range(2000)]
    assert (
        firsts == [takes(other, f"Question {n}", "No.", "Why?") for n in range(2000)]
        and 150 < sum(firsts) < 250
    )
    assert 100 < Counter(takes(one, "Hi") for _ in range(2000))[True] < 300


async def test_each_request_is_one_log_line_with_no_text_or_key_and_can_be_found_by_its_clients_id(
    engines, tmp_path, session
):
    engine, path = engines[0], tmp_path / "log"
    with path.open("wb") as log:
        async with gateway_for(
            tmp_path, [engine.url], tenants=[tenant("a")], model="chat", log_to=log.fileno()
        ) as gateway:
            headers = {"X-Request-Id": 'order "7"', "traceparent": TRACEPARENT}
            replies = [
                await ask(session, gateway, who, headers, model="a secret name")
                for who in ("a", "a", "wrong")
            ]
            query, admin = {"id": 'order "7"'}, {"Authorization": f"Bearer {ADMIN_TOKEN}"}
            async with session.get(f"{gateway.url}/admin/requests", params=query, headers=admin) as reply:
                found = (await reply.json())["requests"]
    lines = [json.loads(line) for line in path.read_text().splitlines()]
    assert [(each["status"], each["tenant"], each["model"], each["output_tokens"]) for each in lines] == [
        *[(200, "a", "chat", 20)] * 2,
        (401, None, None, 0),
    ]
    assert 0 <= lines[0]["queue_seconds"] <= lines[0]["first_token_seconds"] <= lines[0]["total_seconds"]
    assert (lines[0]["engine"], lines[0]["trace_id"], lines[0]["client_id"]) == (
        engine.url,
        TRACEPARENT[3:35],
        'order "7"',
    )
    assert "secret" not in path.read_text() and "sk-" not in path.read_text()
    assert (
        replies[0].headers["X-Request-Id"] == 'order "7"' and engine.seen[0][1]["traceparent"] == TRACEPARENT
    )
    ids = [headers["X-Request-Id"] for _, headers in engine.seen]
    assert [each["outcome"]["id"] for each in found] == ids == [each["id"] for each in lines[:2]] and len(
        set(ids)
    ) == 2


@pytest.mark.parametrize("told", ["the gateway", "the engine"])
async def test_a_request_for_an_adapter_that_is_removed_while_it_waits_gets_a_404(
    engines, tmp_path, session, told
):
    engine = engines[0]
    engine.adapters = {"legal": "Loading"}
    async with gateway_for(tmp_path, [engine.url], adapters=["legal"]) as gateway:
        held = asyncio.create_task(ask(session, gateway, model="legal"))
        await eventually(lambda: gateway.dispatcher.queue.length, "it to wait")
        if told == "the engine":
            engine.adapters = {}
        else:
            gateway.config_path.write_text(GatewayConfig(engines=[engine.url]).model_dump_json())
        reply = await asyncio.wait_for(held, 30)
    assert (reply.status, reply.answer["error"]["code"]) == (404, "model_not_found")


async def test_a_request_that_finds_its_adapter_being_replaced_waits_for_it(engines, tmp_path, session):
    engine = engines[0]
    engine.adapters, engine.status = {"legal": "Ready"}, 404
    async with gateway_for(tmp_path, [engine.url], adapters=["legal"]) as gateway:
        engine.may_answer.clear()
        held = asyncio.create_task(ask(session, gateway, model="legal"))
        await eventually(lambda: engine.seen, "it to reach the engine")
        engine.adapters = {"legal": "Loading"}
        engine.may_answer.set()
        await eventually(lambda: gateway.dispatcher.queue.length, "it to wait")
        engine.adapters, engine.status = {"legal": "Ready"}, 200
        assert (await held).status == 200


async def test_a_tenant_whose_only_model_is_an_adapter_need_not_name_it(engines, tmp_path, session):
    chat, code = engines
    chat.adapters = {"legal": "Ready"}
    pools = [pool("chat", chat, adapters=["legal"]), pool("code", code)]
    async with gateway_for(
        tmp_path, [], ready=2, pools=pools, tenants=[tenant("a", models=["legal"])]
    ) as gateway:
        assert (await ask(session, gateway, "a")).status == 200
    assert [body["model"] for body, _ in chat.seen] == ["legal"]
