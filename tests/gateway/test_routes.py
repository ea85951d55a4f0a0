"""What the gateway answers by itself, and the routes of vLLM's that aren't JSON."""

import json

import aiohttp
import pytest
from aiohttp import web

from setpoint_gateway.config import PoolConfig, key_digest, keys_version
from testkit.engines.gateways import ADMIN, fake_server, gateway_for, key_of, tenant

PAGE = {"Origin": "https://app.example.com"}
PREFLIGHT = PAGE | {
    "Access-Control-Request-Method": "POST",
    "Access-Control-Request-Headers": "authorization",
}


async def like_vllm(request):
    if request.path == "/v1/models":
        return web.json_response({"data": [{"id": "chat", "max_model_len": 4096}]})
    if request.path == "/v1/audio/transcriptions":
        form = await request.post()
        return web.json_response({"model": form.getall("model")[-1], "bytes": len(form["file"].file.read())})
    return web.json_response({}, status=200 if request.method == "POST" else 404)


@pytest.fixture
async def shared(tmp_path):
    async with fake_server(like_vllm) as url:
        pools = [
            PoolConfig(name=name, model=name, admin_token=name, engines=[url]) for name in ("chat", "ears")
        ]
        tenants = [tenant("a"), tenant("b", models=["chat"])]
        async with gateway_for(tmp_path, [], ready=2, pools=pools, tenants=tenants) as gateway:
            yield gateway


async def test_with_tenants_metrics_need_the_gateways_own_token(shared, session):
    keys = ({}, key_of("a"), {"Authorization": "Bearer chat"}, ADMIN)
    statuses = [(await session.get(f"{shared.url}/metrics", headers=each)).status for each in keys]
    assert statuses == [401, 401, 401, 200]


async def test_every_answer_has_an_id(shared, session):
    asked = [
        ("POST", "/v1/completions", 401),
        ("GET", "/v1/models", 401),
        ("GET", "/nowhere", 404),
        ("GET", "/", 200),
    ]
    replies = [await session.request(method, shared.url + path) for method, path, _ in asked]
    assert [each.status for each in replies] == [status for *_, status in asked]
    assert len({each.headers["X-Request-Id"] for each in replies}) == len(asked)


async def test_models_are_listed_with_their_context(shared, session):
    cards = (await (await session.get(f"{shared.url}/v1/models", headers=key_of("b"))).json())["data"]
    assert [(each["id"], each["max_model_len"]) for each in cards] == [("chat", 4096)]


@pytest.mark.parametrize(
    ("who", "named", "served"),
    [("a", ["ears"], "ears"), ("b", ["ears"], None), ("b", [], "chat"), ("b", ["chat", "ears"], "chat")],
)
async def test_audio_goes_whole_to_a_model_that_its_tenant_may_use(shared, session, who, named, served):
    form = aiohttp.FormData()
    form.add_field("file", bytes(range(256)) * 1000, filename="a.wav")
    for name in named:
        form.add_field("model", name)
    reply = await session.post(f"{shared.url}/v1/audio/transcriptions", data=form, headers=key_of(who))
    assert await reply.json() == {"model": served, "bytes": 256_000} if served else reply.status == 404


@pytest.mark.parametrize(
    ("origins", "allowed"), [(["*"], "*"), ([PAGE["Origin"]], PAGE["Origin"]), ([], None)]
)
async def test_a_page_on_an_allowed_origin_may_call_it(tmp_path, session, origins, allowed):
    async with (
        fake_server(like_vllm) as url,
        gateway_for(tmp_path, [url], tenants=[tenant("a")], allowed_origins=origins) as gateway,
    ):
        route = f"{gateway.url}/v1/chat/completions"
        preflight = await session.options(route, headers=PREFLIGHT)
        answer = await session.post(route, json={}, headers=PAGE | key_of("a"))
        metrics = await session.get(f"{gateway.url}/metrics", headers=PAGE | ADMIN)
    assert preflight.status == (200 if allowed else 400)
    given = [each.headers.get("Access-Control-Allow-Origin") for each in (preflight, answer, metrics)]
    assert given == [allowed, allowed, None]


async def test_keys_can_be_revoked_with_no_file_and_never_added(shared, session):
    kept = f"{key_digest('sk-a')} {key_digest('sk-new')}"
    assert (await session.put(f"{shared.url}/admin/keys", data=kept, headers=key_of("a"))).status == 401
    reply = await session.put(f"{shared.url}/admin/keys", data=kept, headers=ADMIN)
    assert (await reply.json())["keys"] == keys_version([key_digest("sk-a")])
    replies = [await session.get(f"{shared.url}/v1/models", headers=key_of(who)) for who in ("a", "b", "new")]
    assert [each.status for each in replies] == [200, 401, 401]


async def test_the_log_says_why_a_request_was_refused(tmp_path, session):
    with (path := tmp_path / "log").open("wb") as log:
        async with gateway_for(tmp_path, [], tenants=[tenant("a")], log_to=log.fileno()) as gateway:
            for who in ("a", "wrong"):
                await session.post(f"{gateway.url}/v1/completions", json={}, headers=key_of(who))
    assert [json.loads(line)["reason"] for line in path.read_text().splitlines()] == [
        "no_engine",
        "invalid_api_key",
    ]


async def test_a_shared_gateway_keeps_to_each_models_own_origins(tmp_path, session):
    async with fake_server(like_vllm) as url:
        origins = {"open": ["*"], "closed": ["https://other.example.com"]}
        pools = [
            PoolConfig(name=name, model=name, engines=[url], allowed_origins=each)
            for name, each in origins.items()
        ]
        async with gateway_for(tmp_path, [], ready=2, pools=pools) as gateway:
            replies = [
                await session.post(f"{gateway.url}/v1/completions", json={"model": name}, headers=PAGE)
                for name in origins
            ]
    assert [each.headers.get("Access-Control-Allow-Origin") for each in replies] == ["*", None]
